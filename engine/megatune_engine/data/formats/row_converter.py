"""Decoded rows as JSON would hold them, measured against the limits on a row and on the file."""

import math
from typing import Any

from megatune_engine.data.limits import MAX_NESTING, MAX_ROW_CHARS, ROW_TOO_LONG, TOO_DEEP
from megatune_engine.errors import DataError

_VALUE_CHARS = 3  # what any value counts for beside its text, as a digit and a separator do in JSON


class RowConverter:
    """One for each file. `limit` is on its unpacked size: as declared, as decoded bytes, and as characters."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._decoded_bytes = 0
        self._file_chars = 0
        self._row_chars = 0

    def check_declared(self, values: int, unpacked_bytes: int) -> None:
        """Refuses a file at once by the sizes in its metadata. Those may be false, so the rows are counted too."""
        self._check_total(max(_VALUE_CHARS * values, unpacked_bytes))

    def count_decoded(self, batch_bytes: int) -> None:
        self._decoded_bytes += batch_bytes
        self._check_total(self._decoded_bytes)

    def convert(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._row_chars = 0
        self._count(_VALUE_CHARS * len(fields) + sum(map(len, fields)))
        row = {name: self._json_value(value, depth=2) for name, value in fields.items()}
        self._file_chars += self._row_chars
        self._check_total(self._file_chars)
        return row

    def _check_total(self, total: int) -> None:
        if total > self._limit:
            raise DataError(f"the file unpacks to more than the limit of {self._limit:,} bytes")

    def _json_value(self, value: Any, depth: int) -> Any:
        """A struct has the keys of all rows, with null for those that this row lacked. They are left out."""
        if isinstance(value, dict):
            present = {str(key): item for key, item in value.items() if item is not None}
            self._count(_VALUE_CHARS * len(value) + sum(map(len, present)), depth)
            return {key: self._json_value(item, depth + 1) for key, item in present.items()}
        if isinstance(value, list):
            self._count(_VALUE_CHARS * len(value), depth)
            return [self._json_value(item, depth + 1) for item in value]
        if not (value is None or isinstance(value, str | bytes | int | float)):
            value = str(value)
        if isinstance(value, str | bytes):
            self._count(len(value))
        if isinstance(value, float) and math.isnan(value):
            return None
        return _text_in(value) if isinstance(value, bytes) else value

    def _count(self, characters: int, depth: int = 0) -> None:
        self._row_chars += characters
        if self._row_chars > MAX_ROW_CHARS:
            raise DataError(ROW_TOO_LONG)
        if depth > MAX_NESTING:
            raise DataError(TOO_DEEP)


def _text_in(value: bytes) -> str | None:
    """Some writers store text as bytes. Other bytes, such as an image, cannot be trained on."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None
