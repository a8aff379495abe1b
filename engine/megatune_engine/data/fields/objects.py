"""Takes a file's objects and lists apart. Readers remove each field that they use, so the rest can be reported."""

from contextlib import suppress
from typing import Any

from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.findings import excerpt
from megatune_engine.data.json_values import decode_embedded, kind_of
from megatune_engine.errors import DataError

Fields = dict[str, Any]


def normalized(value: Any) -> Fields:
    """A copy of an object, with normalized names and without its nulls. Any other value gives an empty one."""
    if not isinstance(value, dict):
        return {}
    return {normalize_name(key): item for key, item in value.items() if item is not None}


def named(value: Any, what: str) -> Fields:
    """As `normalized`, for a value that must be an object with one value for each name."""
    if not isinstance(value, dict):
        raise DataError(f"{what} must be an object, not {kind_of(value)}")
    fields = normalized(value)
    if len(fields) < len(value):
        for key, item in value.items():
            if item is not None and fields[normalize_name(key)] != item:
                raise DataError(f"{what} spells the field {excerpt(key)} in two ways, with different values")
    return fields


def listed(value: Any, what: str) -> list[Any]:
    """A list, a lone object, or either one as a JSON string."""
    if isinstance(value, str):
        value = decode_embedded(value, what) if value.strip() else None
    if not isinstance(value, list | dict | None):
        raise DataError(f"{what} must be a list, not {kind_of(value)}")
    return [value] if isinstance(value, dict) else value or []


def decoded(value: Any) -> Any:
    """The list or object that a table's cell holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(DataError):
            return decode_embedded(value, "the cell")
    return value


def take(fields: Fields, *names: str) -> Any:
    """Remove and return the first of these fields that is present, or None."""
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})
