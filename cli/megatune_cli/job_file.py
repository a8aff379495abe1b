"""A job as a user writes it down: the API's request, flattened, with paths in place of file ids."""

import difflib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from megatune_cli.errors import InputError
from megatune_engine.catalog import DEFAULT_METHOD

SUFFIXES = (".yaml", ".yml")


@dataclass(kw_only=True)
class JobFile:
    """Only the shape is checked here. The service judges the values, and names the one at fault."""

    model: str | None = None
    training_file: Path | None = None
    validation_file: Path | None = None
    encoding: str | None = None
    method: str = DEFAULT_METHOD
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    grader: dict[str, Any] | None = None
    columns: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] | None = None
    suffix: str | None = None
    seed: int | None = None

    @classmethod
    def read(cls, path: Path) -> "JobFile":
        """Paths in the file are relative to its own folder."""
        given = {key: value for key, value in read_mapping(path).items() if value is not None}
        for key, value in given.items():
            _check_shape(path, key, value)
        for key in given.keys() & {"training_file", "validation_file"}:
            given[key] = path.parent / Path(given[key]).expanduser()
        return cls(**given)

    def request(self, training_id: str, validation_id: str | None) -> dict[str, Any]:
        details = {"hyperparameters": self.hyperparameters} | ({"grader": self.grader} if self.grader else {})
        body = {
            "model": self.model,
            "training_file": training_id,
            "validation_file": validation_id,
            "method": {"type": self.method, self.method: details},
            "columns": self.columns or None,
            "metadata": self.metadata,
            "suffix": self.suffix,
            "seed": self.seed,
        }
        return {key: value for key, value in body.items() if value is not None}


def read_mapping(path: Path) -> dict[str, Any]:
    value = parse_yaml(path.read_bytes(), place=str(path))
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return value


def parse_yaml(text: str | bytes, *, place: str) -> Any:
    try:
        value = _load(text)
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


def _load(text: str | bytes) -> Any:
    """YAML is not quite a superset of JSON, whose tabs and surrogate pairs it misreads."""
    with suppress(ValueError):
        return json.loads(text)
    return yaml.load(text, _Loader)


def _check_shape(path: Path, key: str, value: Any) -> None:
    known = [entry.name for entry in fields(JobFile)]
    if key not in known:
        close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
        raise InputError(f"{path}: unknown key {key}. {hint}")
    kind, name = _SHAPES.get(key, (str, "text"))
    if not isinstance(value, kind):
        raise InputError(f"{path}: {key} must be {name}, not {value!r}.")


_SHAPES: dict[str, tuple[type, str]] = {
    "seed": (int, "a whole number"),
    **dict.fromkeys(("hyperparameters", "grader", "columns", "metadata"), (dict, "a mapping")),
}


class _Loader(yaml.SafeLoader):
    """Reads scalars as JSON does. In YAML 1.1, `1e-4` is text, `no` is false and `2026-01-01` is a date."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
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
