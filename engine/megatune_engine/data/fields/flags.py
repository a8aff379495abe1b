"""True and false, as JSON, programs and spreadsheets write them."""

from contextlib import suppress
from typing import Any

# Spreadsheets write a boolean cell in their user's language.
_TRUE_WORDS = ["true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda", "igaz", "истина"]
_FALSE_WORDS = ["false", "falsch", "faux", "falso", "onwaar", "fałsz", "hamis", "ложь"]
_BOOLEANS = {**dict.fromkeys(_TRUE_WORDS, True), **dict.fromkeys(_FALSE_WORDS, False)}
_FLAGS = {**_BOOLEANS, "yes": True, "y": True, "t": True, "no": False, "n": False, "f": False}
_BITS: dict[float | None, bool] = {1: True, 0: False}


def as_boolean(value: Any) -> bool | None:
    """True or false, also as the text of a table's cell. None for anything else, 0 and 1 included."""
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().casefold())
    return value if isinstance(value, bool) else None


def as_number(value: Any) -> float | None:
    """A number, also as the text of a table's cell, where it may have a decimal comma."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value.replace(",", "."))
    return value if isinstance(value, int | float) else None


def as_bit(value: Any) -> bool | None:
    """Whether the number, or its text, is 1 or 0. None for anything else."""
    return _BITS.get(as_number(value))


def as_flag(value: Any) -> bool | None:
    """True or false, yes or no, 1 or 0. None for anything else."""
    if isinstance(value, str) and (word := value.strip().casefold()) in _FLAGS:
        return _FLAGS[word]
    return as_bit(value)
