"""Reads the YAML or JSON of job files, graders and `--set` values, as the plain data that a request can hold."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from megatune_cli.display.console import note
from megatune_cli.errors import InputError


def read_mapping(path: Path) -> dict[str, Any]:
    value = parse_yaml(path.read_bytes(), place=str(path))
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return value


def parse_yaml(text: str | bytes, *, place: str) -> Any:
    """`place` names the file or the flag in error messages."""
    try:
        value = _load(text, place)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{place}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{place} is not YAML: {error}") from None
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise InputError(
            f"{place} may hold only what JSON can: text, finite numbers, lists and mappings."
        ) from None
    return value


def _load(text: str | bytes, place: str) -> Any:
    """JSON is tried first, because PyYAML misreads its tabs and surrogate pairs."""
    with suppress(ValueError):
        return json.loads(text, object_pairs_hook=partial(_json_object, place))
    return yaml.load(text, _Loader)


def _json_object(place: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key is only a warning here, since JSON allows one."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            note(f"{place}: {key} is given twice. Its last value is used.", "yellow")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """Reads scalars as JSON does. In YAML 1.1, `1e-4` is text, `no` is false and `2026-01-01` is a date."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:  # PyYAML would silently keep the last value
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"null|~|",
    "bool": r"true|false|True|False",
    "int": r"-?(0|[1-9][0-9]*)",
    "float": r"-?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), None)
