"""The one token that ends a reply, learned from what the template writes after one."""

import os
from dataclasses import dataclass

from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.encoder import Encoder
from megatune_engine.data.rendering.probes import between
from megatune_engine.data.rendering.template import ChatTemplate
from megatune_engine.errors import ModelError


@dataclass(frozen=True)
class EndToken:
    token: str
    written: bool = True  # false where the template leaves it out, and training must add it
    trailer: str = ""  # what the template writes after it, which carries no loss

    @property
    def suffix(self) -> str:
        """How a rendered reply ends."""
        return (self.token if self.written else "") + self.trailer


def reply_ending(template: ChatTemplate, encoder: Encoder, eos_token: str | None) -> EndToken:
    exchange = [probes.USER, probes.REPLY]
    at_end = between(template.render(exchange), probes.ANSWER)
    before_next = between(template.probe([*exchange, probes.NEXT_USER]), probes.ANSWER, probes.FOLLOW_UP)
    markers = list(encoder.marker_pattern.finditer(at_end))
    if markers:
        # A marker that follows only the last reply closes the conversation, not the turn.
        shared = len(os.path.commonprefix([at_end, before_next]))  # noqa: RUF071
        closing = [marker for marker in markers if marker.end() <= shared]
        opens_reply = at_end == between(template.render([probes.USER], prompting=True), probes.QUESTION)
        last = closing[-1] if closing and not opens_reply else markers[0]
        return EndToken(last.group(), trailer=at_end[last.end() :])
    if opener := encoder.marker_pattern.match(before_next, len(at_end)):
        return EndToken(opener.group(), written=False)  # such a model stops by opening the next turn
    if eos_token is None:
        raise ModelError(
            "Neither the chat template nor the tokenizer has an end token, so replies could never stop.",
            param="model",
        )
    return EndToken(eos_token, written=False, trailer=at_end[len(at_end.rstrip()) :])


def call_ending(template: ChatTemplate, encoder: Encoder, reply: EndToken) -> EndToken:
    """Some models stop for a tool's result with a token of its own."""
    exchange = [probes.USER, probes.CALL]
    text = template.probe(exchange, probes.TOOLS)
    if probes.ARGUMENT not in text or (reply.written and text.endswith(reply.suffix)):
        return reply
    at_end = between(text, probes.ARGUMENT)
    if reply.written:
        markers = list(encoder.marker_pattern.finditer(at_end))
        if markers and not (trailer := at_end[markers[-1].end() :]).strip():
            return EndToken(markers[-1].group(), trailer=trailer)
        return EndToken(reply.token, written=False)
    before_result = between(template.probe([*exchange, probes.TOOL_RESULT], probes.TOOLS), probes.ARGUMENT)
    opener = encoder.marker_pattern.match(before_result, len(at_end))
    return EndToken(opener.group(), written=False) if opener else reply
