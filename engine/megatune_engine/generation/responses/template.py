"""Derives a response template from how a chat template renders probes. No model family is named."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from megatune_engine.data.rendering import Renderer, probes
from megatune_engine.data.rendering.turns import Turn
from megatune_engine.generation.responses.calls import Field, call_field, header_pattern
from megatune_engine.generation.responses.delimiters import SPACE, TAG, pattern_for

ResponseTemplate = dict[str, Any]

_TEXT = {"repeats": True, "content_args": {"strip": False}}


def derive_template(renderer: Renderer) -> ResponseTemplate:
    """It has a field for reasoning and one for calls only where the chat template has a form for them."""
    fields: dict[str, Field] = {}
    opener, closer = _reasoning_delimiters(renderer)
    if opener:
        fields["reasoning_content"] = _reasoning_field(opener, closer)

    def without_reasoning(turn: Turn | None) -> str:
        if turn is None or not fields.get("reasoning_content"):
            return turn.reply if turn else ""
        opened = opener if turn.prompt.rstrip().endswith(opener) else ""
        block = f"{pattern_for(opener)}.*?{pattern_for(closer)}"
        return re.sub(block, "", opened + turn.reply, count=1, flags=re.DOTALL)

    def render_calls(*arguments: dict[str, Any]) -> str:
        return without_reasoning(renderer.probe_turn(probes.calling(*arguments)))

    plain = renderer.probe_turn(probes.REPLY)
    answer_opening = without_reasoning(plain).partition(probes.ANSWER)[0]
    if calls := call_field(render_calls, plain.prompt if plain else "", answer_opening):
        fields["tool_calls"] = calls
        if header_pattern(opener):  # a header that names a function opens a call, whatever its kind
            call = calls["open_pattern"].replace("(?P<name>", "(?:")
            fields["reasoning_content"]["open_pattern"] = (
                f"(?!{call})" + fields["reasoning_content"]["open_pattern"]
            )

    replies = [without_reasoning(renderer.probe_turn(message)) for message in probes.REPLIES]
    framing = list(_framing(replies, calls))
    if header := header_pattern(answer_opening):
        last = re.escape(TAG.findall(answer_opening)[-1])
        start, rest = header
        framing += [start + rest, rf"{start}(?:(?!{last}).){{0,100}}\Z"]  # whole, or cut off
    # The answer is all that no other field takes. Its "close" only skips text, after which it goes on.
    fields["content"] = {"close_pattern": "|".join(framing) or "(?!)", **_TEXT}
    # Of the prompt, the parser is to see only a block of reasoning that it leaves open.
    left_open = rf"{re.escape(opener)}\s*\Z|" if "reasoning_content" in fields else ""
    return {"start_anchor_pattern": rf"\A.*?(?={left_open}\Z)", "fields": fields}


def _reasoning_delimiters(renderer: Renderer) -> tuple[str, str]:
    """The texts that open and close reasoning, or empty ones. Some templates write reasoning only before a call."""
    turn = renderer.probe_turn(probes.REASONED_REPLY) or renderer.probe_turn(probes.REASONED_CALL)
    if turn is None:
        return "", ""
    before, _, after = turn.reply.partition(probes.REASONING)
    opener = before.strip() or "".join(TAG.findall(turn.prompt)[-1:])
    after = after.partition(probes.ANSWER)[0].strip()
    first_tag = TAG.match(after)
    closer = first_tag[0] if first_tag else after
    return (opener, closer) if opener and closer else ("", "")


def _reasoning_field(opener: str, closer: str) -> Field:
    opens, closes = pattern_for(opener), pattern_for(closer)
    if header := header_pattern(opener):  # a reply's header may have more fields than the probe's
        kind = opener.removesuffix(TAG.findall(opener)[-1])
        _, rest = header
        opens = pattern_for(kind) + rest
    else:  # a tag. Once the answer has begun, it is only text about that tag
        opens = rf"(?<=\A|{closes})(?:{opens})+"  # a model may repeat what its prompt has opened
    return {"open_pattern": opens, "close_pattern": closes, **_TEXT}


def _framing(replies: Iterable[str], calls: Field | None) -> Iterator[str]:
    """Patterns for what belongs to no part, such as a tag around the answer or around a list of calls."""
    parts = probes.ANSWER
    if calls:
        parts += rf"|{calls['open_pattern']}.*?(?:{calls.get('close_pattern', '(?!)')}|\Z)"
    tagged: set[str] = set()
    for reply in replies:
        if calls or probes.FUNCTION not in reply:
            pieces = re.sub(parts, "\0", reply, flags=re.DOTALL).split("\0")
            tagged |= {piece.strip() for piece in pieces if TAG.search(piece)}
    yield from map(pattern_for, sorted(tagged, key=lambda piece: (-len(piece), piece)))

    # Ordinary text could be part of an answer, so it is skipped only at the very start or end.
    start, _, end = next(iter(replies)).partition(probes.ANSWER)
    if start and not TAG.search(start):
        yield rf"\A{pattern_for(start)}" if start.strip() else r"\A\s+"
    if end and not TAG.search(end):
        yield rf"{pattern_for(end)}\Z" if end.strip() else rf"\s{SPACE}\Z"
