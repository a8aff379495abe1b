"""The JSON and the tool calls in a reply's text. It imports no torch."""

import json
import re
from typing import Any, NoReturn

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"


def parse_json(text: str) -> Any:
    """The value of a reply that is JSON and nothing else, with or without a code fence; otherwise None."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None


def parse_tool_calls(text: str) -> list[dict[str, Any]]:
    """Calls in `<tool_call>` tags, or a reply that is one JSON call or a list of them, in OpenAI's shape."""
    tagged = [piece.partition(_CLOSE_CALL)[0] for piece in text.split(_OPEN_CALL)[1:]]
    calls: list[dict[str, Any]] = []
    for value in map(parse_json, tagged or [text]):
        for candidate in value if isinstance(value, list) else [value]:
            match candidate:
                case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                    arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": f"call_{len(calls)}", "type": "function", "function": function})
    return calls


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
