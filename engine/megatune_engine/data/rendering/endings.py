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
    """The added token that closes a reply, or else the one that opens the next turn, or else `eos_token`."""
    exchange = [probes.USER, probes.REPLY]
    at_end = between(template.render(exchange), probes.ANSWER)
    before_next = between(template.probe([*exchange, probes.NEXT_USER]), probes.ANSWER, probes.FOLLOW_UP)
    added_tokens = list(encoder.added_token_pattern.finditer(at_end))
    if added_tokens:
        # A token that follows only the last reply closes the conversation, not the turn.
        shared = len(os.path.commonprefix([at_end, before_next]))  # noqa: RUF071
        closing = [added_token for added_token in added_tokens if added_token.end() <= shared]
        prompt = template.render([probes.USER], add_generation_prompt=True)
        opens_reply = at_end == between(prompt, probes.QUESTION)
        last = closing[-1] if closing and not opens_reply else added_tokens[0]
        return EndToken(last.group(), trailer=at_end[last.end() :])
    if opener := encoder.added_token_pattern.match(before_next, len(at_end)):
        return EndToken(opener.group(), written=False)  # such a model stops by opening the next turn
    if eos_token is None:
        raise ModelError(
            "Neither the chat template nor the tokenizer has an end token, so replies could never stop.",
            param="model",
        )
    return EndToken(eos_token, written=False, trailer=at_end[len(at_end.rstrip()) :])


def call_ending(template: ChatTemplate, encoder: Encoder, reply: EndToken) -> EndToken:
    """The token that ends a reply with tool calls. Some models have a separate one, such as gpt-oss's `<|call|>`."""
    exchange = [probes.USER, probes.CALL]
    text = template.probe(exchange, probes.TOOLS)
    if probes.ARGUMENT not in text or (reply.written and text.endswith(reply.suffix)):
        return reply
    at_end = between(text, probes.ARGUMENT)
    if reply.written:
        added_tokens = list(encoder.added_token_pattern.finditer(at_end))
        if added_tokens and not (trailer := at_end[added_tokens[-1].end() :]).strip():
            return EndToken(added_tokens[-1].group(), trailer=trailer)
        return EndToken(reply.token, written=False)
    before_result = between(template.probe([*exchange, probes.TOOL_RESULT], probes.TOOLS), probes.ARGUMENT)
    opener = encoder.added_token_pattern.match(before_result, len(at_end))
    return EndToken(opener.group(), written=False) if opener else reply
