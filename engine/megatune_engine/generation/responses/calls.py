"""Derives the `tool_calls` field of a response template from how a chat template writes a call.

Templates write the arguments in one of four syntaxes, and differ without end in what they put around them. So each
function below looks for one syntax in the probe, and the text around it becomes the field's delimiters.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megatune_engine.data.rendering.probes import ARGUMENT, FUNCTION, KEY, between
from megatune_engine.generation.responses.delimiters import (
    SPACE,
    TAG,
    common_prefix,
    common_suffix,
    pattern_for,
)

Field = dict[str, Any]
Render = Callable[..., str]
"""Takes the arguments of each call, and gives the reply without its reasoning; empty if it is refused."""

_ARGUMENTS = {KEY: ARGUMENT}
_SECOND_KEY, _SECOND_ARGUMENT, _NUMBER = "qz7other", "qz7second", 7171


@dataclass(frozen=True)
class _Syntax:
    body: str  # the part of the probe that the content parser reads
    field: Field
    holds_all_calls: bool = False


def call_field(render: Render, prompt: str, answer_opening: str) -> Field | None:
    """`prompt` and `answer_opening` are what stands before a plain answer. None if the syntax is not known."""
    one = render(_ARGUMENTS)
    syntax = _json(one) or _python(one) or _bare_keys(one) or _tagged_values(one, render)
    if syntax is None:
        return None
    opening, _, closing = one.partition(syntax.body)
    twice = render(_ARGUMENTS, _ARGUMENTS).split(syntax.body)
    if len(twice) == 3 and not syntax.holds_all_calls:
        # What does not stand between two calls belongs to the list of calls.
        closing = common_prefix(closing, twice[1])
        opening = common_suffix(opening, twice[1][len(closing) :])
    before_name, name, after_name = opening.partition(FUNCTION)
    if name and TAG.search(after_name) and prompt.endswith(before_name):
        opening = name + after_name  # the prompt has already written the start of the first call

    if not opening.strip():  # the reply is the call and nothing else
        return {"open_pattern": rf"\A{SPACE}(?={re.escape(syntax.body[0])})", "repeats": True, **syntax.field}
    opens = _in_header(opening, answer_opening) or pattern_for(opening, capture_name=True)
    field = {"open_pattern": opens, "repeats": True, **syntax.field}
    if not closing.strip():  # a call runs up to the next one, or to the end
        return field | {"close_pattern": f"(?={pattern_for(opening)})"}
    # The transform reads the group `closed`, so a call that is never closed fails to parse.
    transform = field["transform"] | {"closed": "{closed}"}
    return field | {"close_pattern": f"(?P<closed>{pattern_for(closing)})", "transform": transform}


def has_no_marker(calls: Field) -> bool:
    """Whether a call has no delimiter, and so looks like any other reply in JSON."""
    return calls.get("open_pattern", "").startswith(r"\A")


def header_pattern(answer_opening: str) -> tuple[str, str] | None:
    """For an opening such as `<|channel|>final<|message|>`, patterns for the start and the rest of any such header."""
    if len(tags := TAG.findall(answer_opening)) < 2:
        return None
    first, last = re.escape(tags[0]), re.escape(tags[-1])
    return SPACE + first, f"(?:(?!{last}).){{0,100}}{last}{SPACE}"


def _in_header(opening: str, answer_opening: str) -> str | None:
    """The pattern for a call that is named in a header. gpt-oss orders a header's fields unlike its own template."""
    header = header_pattern(answer_opening)
    if header is None or FUNCTION not in opening or not opening.endswith(TAG.findall(answer_opening)[-1]):
        return None
    start, rest = header
    recipient = pattern_for(opening.partition(FUNCTION)[0] + FUNCTION, capture_name=True)
    return rf"(?:{start}\w*)?{recipient}{rest}"


def _call(name: str = "{name}", arguments: str = "{content}") -> dict[str, Any]:
    return {"function": {"name": name, "arguments": arguments}}


def _json(text: str) -> _Syntax | None:
    """The arguments as JSON, alone or inside an object that also has the name, or a list of such objects."""
    for start in re.finditer(r"[\[{]", text):
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            body, is_list = text[start.start() : end], isinstance(value, list)
            if value == _ARGUMENTS:
                return _Syntax(body, {"content": "json", "transform": _call()})
            call, root = (value[0], ()) if is_list and value else (value, ("content",))
            # Unless each is there exactly once, this raises ValueError, and the next piece of JSON is tried.
            (name,) = _paths(call, FUNCTION, root)
            (arguments,) = _paths(call, _ARGUMENTS, root)
            field = {"content": "json", "transform": _call(name, arguments), "transform_each": is_list}
            return _Syntax(body, field, holds_all_calls=is_list)
    return None


def _paths(value: Any, wanted: Any, path: tuple[str, ...]) -> Iterator[str]:
    """Each place of `wanted` in `value`, as a transform's placeholder."""
    if value == wanted:
        yield "{" + ".".join(path) + "}"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, wanted, (*path, key))


def _python(text: str) -> _Syntax | None:
    """`[name(key="value"), ...]`, or one such call a line. transformers reads only the first, so it stays text."""
    calls = re.search(rf"\[?{FUNCTION}\({KEY}=.{ARGUMENT}.\)\]?", text)
    field = {"transform": {"python": "{content}"}}
    return _Syntax(calls[0], field, holds_all_calls=True) if calls else None


def _bare_keys(text: str) -> _Syntax | None:
    """JSON with no quotes around its keys, and with quotes of the template's own around its strings."""
    found = re.search(rf"\{{\s*{KEY}\s*:\s*(\S+?){ARGUMENT}(\S+?)\s*\}}", text)
    if found is None:
        return None
    dialect = {"unquoted_keys": True, "string_delims": [list(found.groups())]}
    return _Syntax(found[0], {"content": "json", "content_args": dialect, "transform": _call()})


def _tagged_values(text: str, render: Render) -> _Syntax | None:
    """Each argument in tags of its own, such as `<parameter=key>value</parameter>`."""
    two_arguments = render({**_ARGUMENTS, _SECOND_KEY: _SECOND_ARGUMENT})
    if not re.search(f"{KEY}.*{ARGUMENT}.*{_SECOND_KEY}", two_arguments, re.DOTALL):
        return None
    gap = between(two_arguments, ARGUMENT, _SECOND_KEY)
    key_opening = common_suffix(text.partition(KEY)[0], gap)
    value_closing = gap.removesuffix(key_opening)
    before_string = between(text, KEY, ARGUMENT)
    before_number = between(render({KEY: _NUMBER}), KEY, str(_NUMBER))
    if not (key_opening.strip() and value_closing.strip()):
        return None

    # A value's own white space is kept: only what the template itself puts around it is taken off.
    kinds = "|".join(re.escape(kind.rstrip()) for kind in (before_string, before_number))
    space_before = before_string.removeprefix(before_string.rstrip())
    space_after = value_closing.removesuffix(value_closing.lstrip())
    inside = f"(?:(?!{re.escape(key_opening.strip())}).)*?"  # or a value that is never closed would take in the next
    value = f"(?:{re.escape(space_before)})?(?P<value>{inside})(?:{re.escape(space_after)})?"
    key = rf"{pattern_for(key_opening)}(?P<key>[^<>\n]+?)"
    options: dict[str, Any] = {
        "tag_pattern": f"{key}(?P<kind>{kinds}){value}{re.escape(value_closing.strip())}"
    }
    if before_number != before_string:  # the tag says which values are JSON. Otherwise the tool's schema does
        options["value_parser_by"] = {"group": "kind", "parsers": {before_number.rstrip(): {"name": "json"}}}
    body = key_opening + KEY + before_string + ARGUMENT + value_closing
    return _Syntax(body, {"content": "xml-inline", "content_args": options, "transform": _call()})
