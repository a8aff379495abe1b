"""Reads a grader's JSON, with errors that name the field."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from megatune_engine.errors import ConfigError

Parsed = TypeVar("Parsed")


class Fields:
    """One JSON object of the configuration, which knows its own path. A null counts as absent."""

    def __init__(self, values: Any, path: str) -> None:
        if not isinstance(values, dict):
            raise ConfigError(f"{path} must be an object.", param=path)
        self.values: dict[str, Any] = {str(key): value for key, value in values.items() if value is not None}
        self.path = path

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, complaint: str) -> ConfigError:
        return ConfigError(f"{self.path}.{key} {complaint}.", param=f"{self.path}.{key}")

    def refuse_others(self, *known: str) -> None:
        for key in self.values:
            if key not in known:
                raise self.error(key, f"is not a field here. The fields are {', '.join(known)}")

    def nested(self, key: str) -> "Fields":
        return Fields(self.values.get(key), f"{self.path}.{key}")

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "is required" if value is None else "must be a string")
        return value

    def choice(self, key: str, choices: Collection[str]) -> str:
        if (value := self.text(key)) not in choices:
            raise self.error(key, f"{value!r} is not supported here. Use one of {', '.join(choices)}")
        return value

    def parsed(self, key: str, parse: Callable[[str], Parsed], default: str | None = None) -> Parsed:
        try:
            return parse(self.text(key, default))
        except ValueError as error:
            raise self.error(key, f"is not valid: {error}") from None

    def entries(self, key: str) -> list[Any]:
        value = self.values.get(key)
        if not (isinstance(value, list) and value):
            raise self.error(key, "is required" if value is None else "must be a list of one or more entries")
        return value

    def number(self, key: str, low: float, high: float, *, whole: bool = False) -> Any:
        """None if it is absent."""
        if (value := self.values.get(key)) is None:
            return None
        is_number = type(value) is int or (type(value) is float and not whole)
        if not (is_number and low <= value <= high):
            kind = "a whole number" if whole else "a number"
            raise self.error(key, f"must be {kind} from {low:,} to {high:,}")
        return value
