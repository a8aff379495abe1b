"""One assistant turn as the model meets it at inference: the prompt that it is given, and what it must write.

The reply is what the template adds to the prompt. Nothing is found by searching for markers, which a message
may itself contain.
"""

import re
from typing import NamedTuple

from megatune_engine.data.messages import ChatMessage, Tool
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.encoder import Encoder
from megatune_engine.data.rendering.endings import EndToken, call_ending, reply_ending
from megatune_engine.data.rendering.template import ChatTemplate, check_calls_shown
from megatune_engine.errors import DataError

_THINK = "<think>"
_END_THINK = "\n</think>\n\n"
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


class Turn(NamedTuple):
    prompt: str
    reply: str  # without its end token
    ending: EndToken


class Turns:
    def __init__(self, template: ChatTemplate, encoder: Encoder, eos_token: str | None) -> None:
        self._template = template
        self.reply_ending = reply_ending(template, encoder, eos_token)
        self.call_ending = call_ending(template, encoder, self.reply_ending)
        self._uses_think_tags = "think>" in template.source
        reasoned = template.probe([probes.USER, probes.REASONED_REPLY], thinking=True)
        self._writes_reasoning = probes.REASONING in reasoned
        self._end_think = _END_THINK
        if self._writes_reasoning:
            self._end_think = probes.between(reasoned, probes.REASONING, probes.ANSWER)
        # What the model itself writes before an answer, such as a space.
        prompt = template.render([probes.USER], add_generation_prompt=True)
        prompt_end = probes.between(prompt, probes.QUESTION)
        opening = probes.between(template.render([probes.USER, probes.REPLY]), probes.QUESTION, probes.ANSWER)
        self._lead = opening.removeprefix(prompt_end) if opening.startswith(prompt_end) else ""

    def has_reasoning(self, message: ChatMessage) -> bool:
        return "reasoning_content" in self._with_reasoning_apart(message)

    def turn(
        self, history: list[ChatMessage], message: ChatMessage, tools: list[Tool] | None, thinking: bool
    ) -> Turn:
        message = self._with_reasoning_apart(message)
        reasoning = message.get("reasoning_content", "")
        prompt = self._template.render(history, tools, add_generation_prompt=True, thinking=thinking)
        whole = self._template.render([*history, message], tools, thinking=thinking)
        # Some templates write reasoning only before a tool call.
        beside_call = "tool_calls" in message and reasoning.strip() in whole[len(prompt) :]
        if whole.startswith(prompt) and (not reasoning or self._writes_reasoning or beside_call):
            reply = whole[len(prompt) :]
        else:
            reply = self._render_separately(prompt, history, message, tools, thinking)
        _check_whole(reply, message)
        endings = (self.call_ending, self.reply_ending) if "tool_calls" in message else (self.reply_ending,)
        for ending in endings:
            if reply.endswith(ending.suffix):
                return Turn(prompt, reply.removesuffix(ending.suffix), ending)
        return Turn(prompt, reply, EndToken(endings[0].token, written=False))

    def _with_reasoning_apart(self, message: ChatMessage) -> ChatMessage:
        """Moves a leading think block to `reasoning_content`, since each template cuts one out in its own way."""
        inline = self._uses_think_tags and _INLINE_REASONING.match(message["content"])
        if not inline or "reasoning_content" in message:
            return message
        reasoning = inline[1].strip()
        return {**message, "content": inline[2], **({"reasoning_content": reasoning} if reasoning else {})}

    def _render_separately(
        self,
        prompt: str,
        history: list[ChatMessage],
        message: ChatMessage,
        tools: list[Tool] | None,
        thinking: bool,
    ) -> str:
        """The reply, for a template whose rendering does not start with `prompt`, or lacks the reasoning."""
        marked = self._template.render([*history, probes.REPLY], tools, thinking=thinking)
        opening = marked.rpartition(probes.ANSWER)[0]
        if not prompt.rstrip().endswith(_THINK):
            opening = opening.removesuffix(self._lead)
        answer = {key: value for key, value in message.items() if key != "reasoning_content"}
        whole = self._template.render([*history, answer], tools, thinking=thinking)
        reasoning = message.get("reasoning_content", "")
        if whole.startswith(opening):
            reply = whole[len(opening) :]
            if prompt.rstrip().endswith(_THINK):
                return reasoning + self._end_think + reply
            if reasoning and self._uses_think_tags and prompt == opening:
                return f"{_THINK}\n{reasoning}{_END_THINK}{reply}"
            if not reasoning:
                return reply
        if reasoning:
            raise _dropped_reasoning()
        check_calls_shown(whole[len(opening) :], message)
        raise DataError(
            "this model's chat template renders the reply so that it cannot be told from its prompt"
        )


def _check_whole(reply: str, message: ChatMessage) -> None:
    check_calls_shown(reply, message)
    if message.get("reasoning_content", "").strip() not in reply:
        raise _dropped_reasoning()
    if message["content"].strip() not in reply:
        what = "text beside a tool call" if "tool_calls" in message else "some of a reply's text"
        raise DataError(f"this model's chat template drops {what}. Remove it, or use another model")


def _dropped_reasoning() -> DataError:
    return DataError(
        "this model's chat template drops reasoning. Move it into the reply's content, remove it, or use a "
        "reasoning model"
    )
