"""Checks of users' data and graders, as they run in a fork. Nothing here touches the database or imports torch."""

from collections.abc import Collection
from typing import Any, NamedTuple

from megatune_engine.data.findings import blame_file
from megatune_engine.data.formats import check_syntax
from megatune_engine.data.layouts import check_layout
from megatune_engine.errors import DataError, EngineError
from megatune_engine.graders import check_grader_size, parse_grader
from megatune_engine.spec import DataFile, Method


class GraderOutline(NamedTuple):
    name: str
    judge_names: set[str]
    classifier_names: set[str]
    sample_fields: set[str]


def check_grader(config: dict[str, Any], allow_python: bool) -> GraderOutline:
    check_grader_size(config)
    grader = parse_grader(config, allow_python=allow_python)
    return GraderOutline(grader.name, grader.judge_names, grader.classifier_names, grader.sample_fields)


def syntax_problem(file: DataFile) -> str | None:
    try:
        check_syntax(file)
    except DataError as error:
        return str(error)
    return None


def check_layouts(
    files: dict[str, tuple[DataFile, dict[str, str]]], method: Method, grader: dict[str, Any] | None
) -> None:
    """That each file, with its columns, has a layout which the method can use, and what the grader reads."""
    wanted = parse_grader(grader, allow_python=True).item_fields if grader else set()
    for param, (file, columns) in files.items():
        try:
            fields = check_layout(file, method, columns)
        except EngineError as error:
            blame_file(error, file, param)
            raise
        if missing := wanted - fields - {"messages"}:  # the engine gives every item its `messages`
            raise DataError(
                f"The grader reads {_items(missing)}, which not every row of {file.name} has. "
                f"Every row has {_items(fields) or 'no field in common'}.",
                param=param,
            )


def _items(fields: Collection[str]) -> str:
    return ", ".join(f"item.{name}" for name in sorted(fields))
