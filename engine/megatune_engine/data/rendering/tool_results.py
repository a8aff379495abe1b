"""What a chat template writes between a reply that calls tools and the next reply.

A rollout keeps the tokens that were sampled, so its conversation is never rendered again. To get the text around its
tool results, they are rendered after a placeholder reply, and all up to the end of that reply is cut off.
"""

from typing import Any

from megatune_engine.data.messages import ChatMessage, link_tool_results
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.encoder import Encoder
from megatune_engine.data.rendering.spelling import Speller
from megatune_engine.data.rendering.template import ChatTemplate
from megatune_engine.data.rendering.turns import Turns
from megatune_engine.errors import DataError


class ToolResults:
    def __init__(self, template: ChatTemplate, turns: Turns, encoder: Encoder, tokenizer: Any) -> None:
        self._template, self._turns, self._encoder = template, turns, encoder
        added = tokenizer.added_tokens_decoder.items()
        self._added = {token_id: token.content for token_id, token in added}
        # A tool's result must not be able to end its turn, or to speak as another role.
        markers = [token.content for _, token in added if token.special or token.content in template.source]
        self._speller = Speller(encoder, markers)

    def check(self) -> None:
        """Raises DataError if the template cannot carry a result."""
        if probes.RESULT not in self._text([(probes.FUNCTION, probes.RESULT)], stop=""):
            raise DataError("this model's chat template drops tool results")

    def tokens(self, results: list[tuple[str, str]], stop_token: int) -> list[int]:
        """The tokens between a reply's `stop_token` and the next reply. Each result is (function name, text)."""
        with_breaks = self._speller.with_breaks
        stop = self._added.get(stop_token, "")
        rendered = self._text([(with_breaks(name), with_breaks(text)) for name, text in results], stop)
        draft = self._speller.draft(rendered, prefix=stop or self._encoder.mid_text_prefix)
        (row,) = self._encoder.rows([draft])
        return list(row.tokens.tolist())

    def _text(self, results: list[tuple[str, str]], stop: str) -> str:
        """All that follows the reply's own `stop`."""
        tools = probes.TOOLS if self._template.shows_calls else None
        answers = [{"role": "tool", "name": name, "content": text} for name, text in results]
        messages = link_tool_results([probes.USER, self._stand_in([name for name, _ in results]), *answers])
        turn = self._turns.turn(messages[:1], messages[1], tools, thinking=False)
        next_prompt = self._template.render(messages, tools, add_generation_prompt=True)
        _, _, rest = next_prompt.partition(probes.ARGUMENT)
        closing, ending = probes.between(turn.reply, probes.ARGUMENT), turn.ending
        if not rest.startswith(closing):
            raise DataError("this model's chat template writes a tool call differently once it has a result")
        rest = rest.removeprefix(closing)
        if stop and rest.startswith(stop):
            return rest.removeprefix(stop)
        # The model chose another stop token. It replaces the template's, unless that one opens the next turn.
        return rest.removeprefix(ending.token) if ending.written else rest

    def _stand_in(self, names: list[str]) -> ChatMessage:
        """A reply with a known text near its end. A template with no form for calls gets it as an answer."""
        if not self._template.shows_calls:
            return {**probes.REPLY, "content": probes.ARGUMENT}
        values = [*[probes.ANSWER] * (len(names) - 1), probes.ARGUMENT]
        functions = [
            {"name": name, "arguments": {probes.KEY: value}}
            for name, value in zip(names, values, strict=True)
        ]
        return {**probes.CALL, "tool_calls": [{"type": "function", "function": each} for each in functions]}
