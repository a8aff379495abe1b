"""Tool definitions, from OpenAI's, Bedrock's and Gemini's forms into OpenAI's current one."""

from collections.abc import Iterator
from typing import Any

from megatune_engine.data.fields.objects import Fields, decoded, listed, named, normalized
from megatune_engine.data.findings import excerpt
from megatune_engine.data.messages.form import Tool
from megatune_engine.errors import DataError

_SCHEMA_FIELDS = {"parameters", "parameters_json_schema", "input_schema"}
_NESTED_SCHEMAS = {"items", "anyOf", "any_of"}


def read_tools(value: Any) -> list[Tool] | None:
    """A list of tools or Bedrock's `toolConfig`, also as a JSON string."""
    functions = [function for entry in listed(value, "tools") for function in _functions(entry)]
    return [{"type": "function", "function": function} for function in functions] or None


def function_name(function: Fields, what: str) -> str:
    name = function.get("name")
    if not isinstance(name, str) or not name:
        raise DataError(f"{what} has no function name")
    return name


def _functions(entry: Any) -> Iterator[Fields]:
    fields = named(entry, "a tool")
    if "name" in fields or "function" in fields:
        function = named(fields.get("function", fields), "the function of a tool")
        function_name(function, "a tool")
        yield {key: item for key, item in function.items() if key != "type"}
        return
    if not fields:
        raise DataError("a tool has no function name")
    for kind, value in fields.items():
        if kind == "tools":
            for tool in listed(value, "tools"):
                yield from _functions(tool)
        elif kind in ("tool_spec", "function_declarations"):
            yield from map(_declared, listed(value, kind))
        elif kind not in ("tool_choice", "cache_point"):  # these change no text
            raise DataError(
                f"a tool has {excerpt(kind)} and no function name. Only functions can be trained, and not a "
                "provider's built-in tools"
            )


def _declared(declaration: Any) -> Fields:
    """Bedrock's `toolSpec`, or one of Gemini's `functionDeclarations`."""
    function = {}
    for key, value in named(declaration, "a tool").items():
        if key == "input_schema":
            value = decoded(normalized(value).get("json", value))
        if key in _SCHEMA_FIELDS:
            key, value = "parameters", _with_json_types(value)
        function[key] = value
    function_name(function, "a tool")
    return function


def _with_json_types(schema: Any) -> Any:
    """Gemini writes "OBJECT" and "STRING", and chat templates know only JSON Schema's lower case."""
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            changed[key] = value.lower()
        elif key == "properties" and isinstance(value, dict):
            changed[key] = {name: _with_json_types(item) for name, item in value.items()}
        elif key in _NESTED_SCHEMAS:
            changed[key] = _with_json_types(value)
    return changed
