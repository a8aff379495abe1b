"""What is wrong with a file, or worth knowing about it, gathered so that the user hears of it all at once."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NoReturn

from megatune_engine.errors import DataError

Note = Callable[[str], None]
"""Records a remark on the row at hand. Rows with the same remark become one warning."""

_MAX_ERRORS = 10
_PLACES_SHOWN = 3


class Findings:
    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._errors: defaultdict[str, list[str]] = defaultdict(list)
        self._warnings: list[str] = []
        self._remark_counts: Counter[str] = Counter()
        self._remark_places: defaultdict[str, list[str]] = defaultdict(list)

    def error(self, place: str, cause: str) -> None:
        """Record a fault. Reading goes on until there are enough to show."""
        self._errors[cause].append(place)
        if sum(map(len, self._errors.values())) >= _MAX_ERRORS:
            self._raise(f"Checking stopped after {_MAX_ERRORS} errors.")

    def fail(self, place: str | None, cause: str) -> NoReturn:
        """Record a fault that makes the rest of the file unreadable."""
        self._errors[cause].extend([place] if place else [])
        self._raise()

    def raise_errors(self) -> None:
        if self._errors:
            self._raise()

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def note(self, place: str, remark: str) -> None:
        places = self._remark_places[remark]
        if place in places[-1:]:
            return
        self._remark_counts[remark] += 1
        self._remark_places[remark] = [*places[:_PLACES_SHOWN], place]  # the first few, and the latest

    def warnings(self) -> tuple[str, ...]:
        counted = []
        for remark, count in self._remark_counts.items():
            places = ", ".join(self._remark_places[remark][:_PLACES_SHOWN])
            more = " and on" if count > _PLACES_SHOWN else ""
            counted.append(f"{remark}: {count:,} {'row' if count == 1 else 'rows'}, at {places}{more}.")
        return tuple(f"{self._file_name}: {text}" for text in (*self._warnings, *counted))

    def _raise(self, *closing: str) -> NoReturn:
        lines = [
            f"{', '.join([self._file_name, *places])}: {cause.removesuffix('.')}."
            for cause, places in self._errors.items()
        ]
        # A cause may quote the file, and must still be storable as text.
        message = "\n".join([*lines, *closing]).replace("\0", "\\0")
        raise DataError(message.encode(errors="backslashreplace").decode()) from None


def excerpt(value: object, length: int = 60) -> str:
    """Quote a value from the file, briefly."""
    text = repr(value[: length + 1] if isinstance(value, str) else value)
    return text if len(text) <= length else f"{text[:length]}..."
