"""Checks of users' data, as they run in a fork. Nothing here touches the database or imports torch."""

from collections.abc import Collection
from typing import Any

from megatune_engine.data.formats import check_syntax
from megatune_engine.data.layouts import check_layout
from megatune_engine.errors import DataError, EngineError
from megatune_engine.graders import parse_grader
from megatune_engine.spec import DataFile, Method


def syntax_problem(file: DataFile) -> str | None:
    try:
        check_syntax(file)
    except DataError as error:
        return str(error)
    return None


def check_layouts(
    files: dict[str, DataFile], method: Method, columns: dict[str, str], grader: dict[str, Any] | None
) -> None:
    """That each file has a layout which the method can use, and the fields that the grader reads."""
    wanted = parse_grader(grader, allow_python=True).item_fields if grader else set()
    for param, file in files.items():
        try:
            fields = check_layout(file, method, columns)
        except EngineError as error:
            error.param = error.param or param
            raise
        if missing := wanted - fields - {"messages"}:  # the engine gives every item its `messages`
            raise DataError(
                f"The grader reads {_items(missing)}, which not every row of {file.name} has. "
                f"Every row has {_items(fields) or 'no field in common'}.",
                param=param,
            )


def _items(fields: Collection[str]) -> str:
    return ", ".join(f"item.{name}" for name in sorted(fields))
