"""A job as a user writes it down: the API's request, flattened, with paths in place of file ids."""

import difflib
import re
from dataclasses import dataclass, field, fields
from functools import partial
from importlib.util import decode_source
from pathlib import Path
from types import UnionType
from typing import Any

from megatune_cli.client import without_nulls
from megatune_cli.errors import InputError
from megatune_cli.local_models import model_in, with_models
from megatune_cli.paths import expanded
from megatune_cli.yaml_reader import read_mapping
from megatune_engine.catalog import DEFAULT_METHOD

SUFFIXES = (".yaml", ".yml")
_JINJA = re.compile(r"{[{%]")
# The type of each key that is not text, and what an error calls it.
_SHAPES: dict[str, tuple[type | UnionType, str]] = {
    **dict.fromkeys(("seed", "priority"), (int, "a whole number")),
    **dict.fromkeys(("validation_split", "repeat"), (int | float, "a number")),
    **dict.fromkeys(("training_files", "new_tokens", "integrations"), (list, "a list")),
    **dict.fromkeys(("hyperparameters", "grader", "columns", "metadata"), (dict, "a mapping")),
}


@dataclass(frozen=True)
class TrainingData:
    file: str  # a file, a pattern, a folder or an hf:// address
    repeat: float | None = None
    columns: dict[str, str] | None = None


@dataclass(kw_only=True)
class JobFile:
    """Only keys and types are checked here. The service checks the values."""

    model: str | None = None
    training_files: list[TrainingData] = field(default_factory=list)
    validation_file: str | None = None
    validation_split: float | None = None
    encoding: str | None = None
    chat_template: str | None = None
    new_tokens: list[str] | None = None
    method: str = DEFAULT_METHOD
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    grader: dict[str, Any] | None = None
    environment: str | None = None  # Python source, which a job file gives by its path
    teacher: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] | None = None
    suffix: str | None = None
    seed: int | None = None
    priority: int | None = None
    integrations: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "JobFile":
        """Paths in the file are relative to its own folder."""
        known = ["training_file", *(entry.name for entry in fields(cls))]
        given = _checked(str(path), read_mapping(path), known)
        if "training_file" in given and "training_files" in given:
            raise InputError(f"{path}: give training_file or training_files, not both.")
        entries = given.pop("training_files", [])
        if "training_file" in given:
            entries = [given.pop("training_file")]
        training_files = [_training_data(path, index, entry) for index, entry in enumerate(entries)]

        job, folder = cls(**given, training_files=training_files), path.parent
        job.model = job.model and model_in(folder, job.model)
        job.teacher = job.teacher and model_in(folder, job.teacher)
        job.environment = job.environment and read_environment(folder / expanded(job.environment))
        job.grader = job.grader and with_models(job.grader, partial(model_in, folder))
        job.validation_file = job.validation_file and _source_in(folder, job.validation_file)
        if job.chat_template and not _JINJA.search(job.chat_template):
            job.chat_template = read_template(folder / expanded(job.chat_template))
        return job

    def request(self) -> dict[str, Any]:
        """All of the API's request but its files."""
        environment = None if self.environment is None else {"source": self.environment}
        extras = {"grader": self.grader, "environment": environment, "teacher": self.teacher}
        details: dict[str, Any] = {"hyperparameters": self.hyperparameters}
        details |= {key: value for key, value in extras.items() if value}
        body = {
            "model": self.model,
            "validation_split": self.validation_split,
            "chat_template": self.chat_template,
            "new_tokens": self.new_tokens,
            "method": {"type": self.method, self.method: details},
            "columns": self.columns or None,
            "metadata": self.metadata,
            "suffix": self.suffix,
            "seed": self.seed,
            "priority": self.priority,
            "integrations": self.integrations or None,
        }
        return without_nulls(body)


def read_grader(path: Path) -> dict[str, Any]:
    return with_models(read_mapping(path), partial(model_in, path.parent))


def read_environment(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())  # as Python reads a module
    except (SyntaxError, UnicodeDecodeError):
        raise InputError(f"{path} is not UTF-8 text, and does not declare its encoding.") from None


def read_template(path: Path) -> str:
    """As transformers reads one: any line ending becomes a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as a chat template must be.") from None


def _training_data(path: Path, index: int, entry: Any) -> TrainingData:
    place = f"{path}: training_files[{index}]"
    entry = {"file": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        raise InputError(f"{place} must be text or a mapping, not {entry!r}.")
    given = _checked(place, entry, [each.name for each in fields(TrainingData)])
    if not given.get("file"):
        raise InputError(f"{place} names no file.")
    return TrainingData(_source_in(path.parent, given.pop("file")), **given)


def _source_in(folder: Path, source: str) -> str:
    return source if "://" in source else str(folder / expanded(source))


def _checked(place: str, mapping: dict[str, Any], known: list[str]) -> dict[str, Any]:
    """`mapping` without its nulls. Refuses a key that is not `known`, and a value of the wrong type."""
    given = without_nulls(mapping)
    for key, value in given.items():
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
            raise InputError(f"{place}: unknown key {key}. {hint}")
        kind, name = _SHAPES.get(key, (str, "text"))
        if not isinstance(value, kind):
            raise InputError(f"{place}: {key} must be {name}, not {value!r}.")
    return given
