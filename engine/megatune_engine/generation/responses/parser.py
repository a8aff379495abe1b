"""Splits a reply's tokens into reasoning, answer and tool calls."""

import ast
import bisect
import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

from transformers.utils.chat_parsing.content_parsers import parse_content

from megatune_engine.data.messages import ChatMessage, Tool
from megatune_engine.data.rendering import Renderer, probes
from megatune_engine.generation.parsing import FinishReason, ParsedReply, openai_calls
from megatune_engine.generation.responses.calls import has_no_marker
from megatune_engine.generation.responses.excerpts import Excerpt, LocatingParser
from megatune_engine.generation.responses.template import ResponseTemplate, derive_template

Part = Literal["answer", "reasoning", "calls"]
# The answer, the reasoning, and each call's name and arguments.
_Content = tuple[str, str, list[tuple[str, Any]]]

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PROMPT_TAIL_TOKENS = 256  # far more than a template writes of a reply's opening
_SPELLED = "\ufdd2"  # a noncharacter. Inside a marker, it keeps any delimiter from matching
_BREAK = re.compile(_SPELLED)
_PARSER_ERRORS = (KeyError, RecursionError, TypeError, ValueError)


class ReplyParser:
    """Uses the model's own response template or a derived one, whichever reads more of the probes back.

    `unreadable` has the parts for which the chat template has a form, but which do not come back as written.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        added = self._tokenizer.added_tokens_decoder.items()
        self._marker_ids = {token_id for token_id, token in added if token.content.strip()}
        self.has_reasoning = any(map(renderer.probe_turn, (probes.REASONED_REPLY, probes.REASONED_CALL)))

        own = getattr(self._tokenizer, "response_template", None)
        derived = derive_template(renderer)
        candidates = [own, derived] if own else [derived]
        misread = [(self._misread(template), template) for template in candidates]
        self.unreadable, self._template = min(misread, key=lambda pair: len(pair[0]))
        if "calls" in self.unreadable:
            self._template = _without_calls(self._template)
        self._calls_have_no_marker = has_no_marker(self._template["fields"].get("tool_calls", {}))

    def parse(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        finish_reason: FinishReason | None,
        *,
        tools: list[Tool] | None = None,
        calls: bool = True,
    ) -> ParsedReply:
        """`tokens` lack the stop token. With no `finish_reason` more will come, and only what is certain is given.

        A call that cannot be read stays in the answer as text, and so does every call if `calls` is false.
        With no `tools`, so does a call that is bare JSON, since it may just as well be an answer.
        """
        return self.parse_and_locate(prompt, tokens, finish_reason, tools=tools, calls=calls)[0]

    def parse_and_locate(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        finish_reason: FinishReason | None,
        *,
        tools: list[Tool] | None,
        calls: bool,
    ) -> tuple[ParsedReply, Excerpt]:
        """As `parse`, and also the answer as an excerpt of the reply's `raw` text."""
        prefix, text = self._decode(prompt[-_PROMPT_TAIL_TOKENS:]), self._decode(tokens)
        if finish_reason is None:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character whose bytes are still coming
        if calls and (tools or not self._calls_have_no_marker):
            with contextlib.suppress(*_PARSER_ERRORS):
                return self._split(self._template, prefix, text, finish_reason, tools)
        return self._split(_without_calls(self._template), prefix, text, finish_reason, tools)

    def _decode(self, tokens: Sequence[int]) -> str:
        """A marker such as `</think>` counts only as its own token. One that is spelled out stays text."""

        def decode(count: int) -> str:
            return str(self._tokenizer.decode(list(tokens[:count]), clean_up_tokenization_spaces=False))

        text, pattern = decode(len(tokens)), self._renderer.encoder.added_token_pattern
        counts = [count for count, token in enumerate(tokens, 1) if token in self._marker_ids]
        if len(pattern.findall(text)) <= len(counts):
            return text
        ends = {len(decode(count)) for count in counts}
        return pattern.sub(lambda found: found[0] if found.end() in ends else _SPELLED.join(found[0]), text)

    def _split(
        self,
        template: ResponseTemplate,
        prefix: str,
        text: str,
        finish_reason: FinishReason | None,
        tools: list[Tool] | None,
    ) -> tuple[ParsedReply, Excerpt]:
        form = template["fields"].get("tool_calls", {})
        tag_pattern = form.get("content_args", {}).get("tag_pattern")
        # Only arguments in tags get their types from the tools. In JSON, a value of the wrong type must stay wrong.
        schemas = tools if tag_pattern else None
        parser = LocatingParser(template, prefix, schemas)
        events = [*parser.initial_events, *parser.feed(text)]
        if finish_reason:
            events += parser.finalize()[1]
        elif opened := [n for n, event in enumerate(events) if event["field"] == "tool_calls"]:
            events = events[: opened[0]]  # the call may yet turn out to be text

        def text_of(names: Collection[str]) -> Excerpt:
            special = self._renderer.encoder.special_token_pattern
            regions = _regions(events, names, parser.reply_start)
            joined = Excerpt.joined((region.without_matches(special) for region in regions), "\n")
            fields = [field for name, field in template["fields"].items() if name in names]
            strips = any(field.get("content_args", {}).get("strip", True) for field in fields)
            return _unspelled(joined.stripped() if strips else joined, text)

        if tag_pattern:
            for body in _regions(events, ["tool_calls"], parser.reply_start):
                if re.sub(tag_pattern, "", body.text, flags=re.DOTALL).strip():
                    raise ValueError("the call holds more than arguments")
        values = [e["value"] for e in events if e["type"] == "region_close" and e["field"] == "tool_calls"]
        functions = [_typed(function, schemas) for value in values for function in _functions(value)]
        answer = text_of(["content"])
        reply = ParsedReply(
            text=answer.text,
            reasoning=text_of(_REASONING_FIELDS).text,
            tool_calls=openai_calls(functions),
            raw=text.replace(_SPELLED, ""),
            finish_reason=finish_reason,
        )
        return reply, answer

    def _misread(self, template: ResponseTemplate) -> set[Part]:
        """The parts that `template` gets wrong, when each probe is rendered as in training and then parsed."""
        misread: set[Part] = set()
        for message in probes.REPLIES:
            if turn := self._renderer.probe_turn(message):
                try:
                    reply, _ = self._split(template, turn.prompt, turn.reply, "stop", probes.TOOLS)
                except (*_PARSER_ERRORS, AttributeError):  # a model's own template may be any JSON
                    reply = ParsedReply(text="")
                if _content_of(reply) not in _readings(message):
                    misread |= {"calls"} if "tool_calls" in message else {"answer", "reasoning"}
        return misread


def _regions(events: list[dict[str, Any]], names: Collection[str], reply_start: int) -> list[Excerpt]:
    """The text of each stretch of the reply that belongs to one of the named fields."""
    regions: list[list[Excerpt]] = []
    for event in events:
        if event["field"] in names and event["type"] == "region_open":
            regions.append([])
        elif event["field"] in names and event["type"] == "region_chunk":
            start = event["start"] - reply_start
            regions[-1].append(Excerpt(event["text"], range(start, start + len(event["text"]))))
    return [Excerpt.joined(chunks) for chunks in regions]


def _unspelled(part: Excerpt, reply: str) -> Excerpt:
    """A part of `reply`, with the text and the offsets that it would have if no marker had been broken up."""
    breaks = [found.start() for found in _BREAK.finditer(reply)]
    part = part.without_matches(_BREAK)
    if not breaks:
        return part
    return Excerpt(part.text, [offset - bisect.bisect(breaks, offset) for offset in part.offsets])


def _content_of(reply: ParsedReply) -> _Content:
    functions = [call["function"] for call in reply.tool_calls]
    return reply.text, reply.reasoning, [(each["name"], json.loads(each["arguments"])) for each in functions]


def _readings(message: ChatMessage) -> list[_Content]:
    """The right ways to parse `message`. Some templates write the text beside a call as they write reasoning."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(each["name"], each["arguments"]) for each in functions]
    text, reasoning = message["content"], message.get("reasoning_content", "")
    readings = [(text, reasoning, calls)]
    if calls and not reasoning:
        readings.append(("", text, calls))
    return readings


def _without_calls(template: ResponseTemplate) -> ResponseTemplate:
    fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
    return template | {"fields": fields}


def _functions(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """The name and arguments of each call in one value of the `tool_calls` field."""
    match value:
        case [_, *_]:
            return [function for item in value for function in _functions(item)]
        case {"python": str(source)}:
            listed = source if source.startswith("[") else "[" + source.replace("\n", ",") + "]"
            return _functions(parse_content(listed, "python-call-list", {}))
        case {"function": dict(function)}:
            return _functions(function)
        case {"name": str(name), "arguments": dict(arguments)}:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return [(name, json.loads(text.replace(_SPELLED, "")))]
    raise ValueError("not a tool call")


def _typed(function: tuple[str, dict[str, Any]], tools: list[Tool] | None) -> tuple[str, dict[str, Any]]:
    """Some templates print a list or an object as Python does, which transformers leaves as a string."""
    name, arguments = function
    for tool in tools or ():
        match tool:
            case {"function": {"name": named, "parameters": {"properties": dict(schemas)}}} if named == name:
                for key, schema in schemas.items():
                    if isinstance(schema, dict) and schema.get("type") in ("array", "object"):
                        with contextlib.suppress(*_PARSER_ERRORS, MemoryError, SyntaxError):
                            value = ast.literal_eval(arguments[key])
                            arguments[key] = json.loads(json.dumps(value, allow_nan=False))
    return name, arguments
