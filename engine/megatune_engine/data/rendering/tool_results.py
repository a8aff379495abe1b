"""What a chat template writes between a reply that calls tools and the next reply.

A rollout keeps the very tokens that were sampled, so its conversation is never rendered again. Only this stretch is,
behind a stand-in for the reply.
"""

import re
from typing import Any

from megatune_engine.data.messages import ChatMessage, link_tool_results
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.encoder import Encoder, TextPiece
from megatune_engine.data.rendering.template import ChatTemplate
from megatune_engine.data.rendering.turns import Turns
from megatune_engine.errors import DataError

_CUT = "\ufdd0"  # a noncharacter. It marks where a marker's text is cut in two, so that it stays text


class ToolResults:
    def __init__(self, template: ChatTemplate, turns: Turns, encoder: Encoder, tokenizer: Any) -> None:
        self._template, self._turns, self._encoder = template, turns, encoder
        added = tokenizer.added_tokens_decoder.items()
        self._added = {token_id: token.content for token_id, token in added}
        self._markers = {
            token.content for _, token in added if token.special or token.content in template.source
        }

    def check(self) -> None:
        """Raises DataError if the template cannot carry a result."""
        if probes.RESULT not in self._text([(probes.FUNCTION, probes.RESULT)], stop=""):
            raise DataError("this model's chat template drops tool results")

    def tokens(self, results: list[tuple[str, str]], stop_token: int) -> list[int]:
        """They follow the `stop_token` that ended a reply. `results` has each call's function and what it gave."""
        spelled = [(self._spelled_out(name), self._spelled_out(text)) for name, text in results]
        stop, mid_text = self._added.get(stop_token, ""), self._encoder.mid_text_prefix
        first, *others = self._text(spelled, stop).split(_CUT)
        pieces = [TextPiece(first, trained=False, prefix=stop or mid_text)]
        pieces += [TextPiece(other, trained=False, prefix=mid_text) for other in others]
        (row,) = self._encoder.rows([pieces])
        return list(row.tokens.tolist())

    def _text(self, results: list[tuple[str, str]], stop: str) -> str:
        """All that follows the reply's own `stop`."""
        tools = probes.TOOLS if self._template.shows_calls else None
        answers = [{"role": "tool", "name": name, "content": text} for name, text in results]
        messages = link_tool_results([probes.USER, self._stand_in([name for name, _ in results]), *answers])
        turn = self._turns.turn(messages[:1], messages[1], tools, thinking=False)
        rest = self._template.render(messages, tools, add_generation_prompt=True).partition(probes.ARGUMENT)[
            2
        ]
        closing, ending = probes.between(turn.reply, probes.ARGUMENT), turn.ending
        if not rest.startswith(closing):
            raise DataError("this model's chat template writes a tool call otherwise once it has a result")
        rest = rest.removeprefix(closing)
        if stop and rest.startswith(stop):
            return rest.removeprefix(stop)
        # Another stop token stands for the template's, unless that one opens the next turn.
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

    def _spelled_out(self, text: str) -> str:
        """A tool must not be able to end its turn, or to speak as another."""

        def cut(found: re.Match[str]) -> str:
            return found[0][0] + _CUT + found[0][1:] if found[0] in self._markers else found[0]

        return self._encoder.added_token_pattern.sub(cut, text)
