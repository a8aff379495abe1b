"""One row of a file, whatever the format."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    place: str  # "line 12", or "row 12" where the format has no lines
    fields: dict[str, Any]
    continues: bool = False  # a passage of running text that the next record carries on
