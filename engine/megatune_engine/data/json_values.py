"""Decodes JSON for training: numbers keep their spelling, and what `json` would silently lose is an error."""

import json
import math
import re
from typing import Any, Self

from megatune_engine.data.findings import excerpt
from megatune_engine.data.limits import MAX_NESTING, TOO_DEEP
from megatune_engine.errors import DataError

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class WrittenFloat(float):
    """Remembers its spelling, so that an answer of 1.50 is trained as written."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def decode_value(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Bad syntax raises JSONDecodeError; the rest, DataError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise DataError(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise DataError("a number has too many digits. Put it in quotes") from None
    brackets = text.count("{", start, end) + text.count("[", start, end)
    if brackets > MAX_NESTING and nests_deeper(value, MAX_NESTING):
        raise DataError(TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text, start, end):
        _check_characters(value)
    return value, end


def decode_embedded(text: str, what: str) -> Any:
    """JSON inside a string, as table cells and tool arguments hold it."""
    text = text.strip()
    try:
        value, end = decode_value(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise DataError(f"{what} is not valid JSON: {describe(error)}") from None
    return value


def as_text(value: Any) -> str:
    """Any value as the text to train on."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.spelling
    return json.dumps(value, ensure_ascii=False)


def describe(error: json.JSONDecodeError) -> str:
    fault = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
    near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"{fault}, at {near!r}" if near else f"{fault}, but the text ends"


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return kinds.get(type(value), "a number")


def nests_deeper(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value and fields[name] is not value:
                raise DataError(f"the key {excerpt(name)} appears twice in one object, with different values")
    return fields


def _constant(name: str) -> float | None:
    """Python and pandas write NaN for a missing value."""
    return {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}[name]


def _check_characters(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        code = ord(error.object[error.start])
        raise DataError(f"\\u{code:04x} is half of a character, as when an emoji is cut in two") from None


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=WrittenFloat, parse_constant=_constant, strict=False
)
