"""What is wrong with a file, or worth knowing about it, gathered so that the user hears of it all at once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from megatune_engine.errors import DataError, EngineError
from megatune_engine.spec import DataFile

Note = Callable[[str], None]
"""Records a remark on the row at hand. Rows with the same remark become one warning."""

_MAX_ERRORS = 10
_PLACES_SHOWN = 3
_MAX_UNREAD_FIELDS = 10
_MAX_WARNINGS = 12  # about several files, and as many about their rows


class Fault(NamedTuple):
    place: str | None
    cause: str
    fatal: bool = False  # the rest of the file cannot be read


class Findings:
    """The errors and warnings of one file. A `place` is where in it, such as "line 12"."""

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name
        self.faults: list[Fault] = []
        self.file_warnings: list[str] = []
        self.remark_counts: Counter[str] = Counter()
        self._remark_places: defaultdict[str, list[str]] = defaultdict(list)
        self._unread_fields: set[str] = set()

    def add(self, fault: Fault) -> None:
        self.faults.append(fault)
        if fault.fatal:
            self._raise()
        if len(self.faults) >= _MAX_ERRORS:
            self._raise(f"Checking stopped after {_MAX_ERRORS} errors.")

    def error(self, place: str, cause: str) -> None:
        """Record a fault. Reading goes on until there are enough to show."""
        self.add(Fault(place, cause))

    def fail(self, place: str | None, cause: str) -> NoReturn:
        """Record a fault that makes the rest of the file unreadable."""
        self.faults.append(Fault(place, cause, fatal=True))
        self._raise()

    def raise_errors(self) -> None:
        if self.faults:
            self._raise()

    def warn(self, text: str) -> None:
        self.file_warnings.append(text)

    def note(self, place: str, remark: str) -> None:
        """Record a remark on a row. It counts once for that row, however often it is made."""
        places = self._remark_places[remark]
        if place in places[-1:]:
            return
        self.remark_counts[remark] += 1
        self._remark_places[remark] = [*places[:_PLACES_SHOWN], place]  # the first few, and the latest

    def note_unread(self, place: str, field: str) -> None:
        """A field of a message that nothing reads. The first few names get a warning each."""
        if len(self._unread_fields) < _MAX_UNREAD_FIELDS:
            self._unread_fields.add(field)
        what = f"the field {excerpt(field)}" if field in self._unread_fields else "further fields"
        self.note(place, f"training does not use {what} of a message")

    def places_of(self, remark: str) -> list[str]:
        """The first few rows that have this remark."""
        return self._remark_places[remark][:_PLACES_SHOWN]

    def warnings(self) -> tuple[str, ...]:
        of_rows = [
            _counted(remark, count, self.places_of(remark)) for remark, count in self.remark_counts.items()
        ]
        return tuple(f"{self.file_name}: {text}" for text in (*self.file_warnings, *of_rows))

    def _raise(self, *closing: str) -> NoReturn:
        places_by_cause: defaultdict[str, list[str]] = defaultdict(list)
        for fault in self.faults:
            places_by_cause[fault.cause].extend([fault.place] if fault.place else [])
        lines = [
            f"{', '.join([self.file_name, *places])}: {cause.removesuffix('.')}."
            for cause, places in places_by_cause.items()
        ]
        # A cause may quote the file, and must still be storable as text.
        message = "\n".join([*lines, *closing]).replace("\0", "\\0")
        raise DataError(message.encode(errors="backslashreplace").decode()) from None


class RowNotes:
    """The `Note` of one row, which also takes the fields of its messages that were not read."""

    def __init__(self, findings: Findings, place: str) -> None:
        self._findings = findings
        self._place = place

    def __call__(self, remark: str) -> None:
        self._findings.note(self._place, remark)

    def unread(self, field: str) -> None:
        self._findings.note_unread(self._place, field)


def blame_file(error: EngineError, file: DataFile, param: str | None) -> None:
    """Point an error from reading `file` at `param`, the job's field that names the file.

    Each of `training_files` may have its own `columns`, so an error about those names the file too.
    """
    if error.param == "columns" and param and param.startswith("training_files"):
        error.args, error.param = (f"{file.name}: {error}",), param
    elif isinstance(error, DataError):
        error.param = error.param or param


def warnings_of(files: Sequence[Findings]) -> tuple[str, ...]:
    """The warnings about several files. One that holds for a thousand shards is given once."""
    if len(files) == 1:
        return files[0].warnings()
    with_text, with_remark = defaultdict(list), defaultdict(list)
    for file in files:
        for text in file.file_warnings:
            with_text[text].append(file)
        for remark in file.remark_counts:
            with_remark[remark].append(file)
    about_files = [f"{_file_names(group)}: {text}" for text, group in with_text.items()]
    about_rows = [
        f"{_file_names(group)}: {_counted_over_files(remark, group)}" for remark, group in with_remark.items()
    ]
    return (*_first_few(about_files, "files"), *_first_few(about_rows, "rows"))


def _counted_over_files(remark: str, files: Sequence[Findings]) -> str:
    places = [
        f"{file.file_name} {place}" if len(files) > 1 else place
        for file in files
        for place in file.places_of(remark)
    ]
    return _counted(remark, sum(file.remark_counts[remark] for file in files), places)


def _file_names(files: Sequence[Findings]) -> str:
    if len(files) <= 2:
        return " and ".join(file.file_name for file in files)
    return f"{files[0].file_name} and {len(files) - 1:,} more files"


def _first_few(warnings: list[str], subject: str) -> list[str]:
    if (hidden := len(warnings) - _MAX_WARNINGS) <= 1:
        return warnings
    more = (
        f"{hidden:,} more warnings about {subject} are not shown. Preview a file alone to see all of its own."
    )
    return [*warnings[:_MAX_WARNINGS], more]


def _counted(remark: str, count: int, places: list[str]) -> str:
    more = " and on" if count > _PLACES_SHOWN else ""
    return f"{remark}: {count:,} {'row' if count == 1 else 'rows'}, at {', '.join(places[:_PLACES_SHOWN])}{more}."


def excerpt(value: object, length: int = 60) -> str:
    """Quote a value from the file, briefly."""
    text = repr(value[: length + 1] if isinstance(value, str) else value)
    return text if len(text) <= length else f"{text[:length]}..."
