"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from megatune_cli import job_file
from megatune_cli.errors import InputError
from megatune_cli.job_file import JobFile
from megatune_engine.catalog import METHODS, OWN_HYPERPARAMETERS
from megatune_engine.spec import Method

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
_SET_HELP = f"Any hyperparameter: lora.alpha=32. Some methods add {', '.join(OWN_HYPERPARAMETERS)}."


def _data(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Data", **details)


def _setting(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Training (automatic unless given)", **details)


@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    method: Annotated[Method | None, _setting(metavar="NAME", help=f"One of {', '.join(METHODS)}.")] = None
    epochs: Annotated[int | None, _setting(help="Passes over the data.")] = None
    max_steps: Annotated[int | None, _setting(help="Optimizer steps; overrides --epochs.")] = None
    batch_size: Annotated[int | None, _setting(help="Rows, pairs or prompts a step.")] = None
    learning_rate: Annotated[float | None, _setting(help="Peak learning rate.")] = None
    max_seq_len: Annotated[int | None, _setting(help="Longest row, in tokens.")] = None
    lora_rank: Annotated[int | None, _setting(help="Train a LoRA adapter, not every weight.")] = None
    settings: Annotated[list[str] | None, _setting("--set", metavar="KEY=VALUE", help=_SET_HELP)] = None

    def hyperparameters(self, base: dict[str, Any]) -> dict[str, Any]:
        """`base`, with what the flags say on top."""
        named = {
            "n_epochs": self.epochs,
            "max_steps": self.max_steps,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "max_seq_len": self.max_seq_len,
            "lora.rank": self.lora_rank,
        }
        given = {key: value for key, value in named.items() if value is not None}
        for key, text in _pairs("--set", self.settings).items():
            given[key] = job_file.parse_yaml(text, place=f"--set {key}")

        merged = dict(base)
        for key, value in given.items():
            outer, _, inner = key.partition(".")
            group = merged.get(outer)
            merged[outer] = (group if isinstance(group, dict) else {}) | {inner: value} if inner else value
        return merged


@dataclass(frozen=True, kw_only=True)
class JobFlags(TrainingFlags):
    file: Annotated[Path, Argument(metavar="FILE", help="Training data, or a job file ending in .yaml.")]
    model: Annotated[
        str | None, Option("--model", "-m", help="A Hugging Face id, a local model's name or an ft: name.")
    ] = None
    validation: Annotated[Path | None, _data(metavar="FILE", help="Held-out data.")] = None
    encoding: Annotated[str | None, _data(metavar="NAME", help="The files' text encoding: cp1250.")] = None
    columns: Annotated[
        list[str] | None, _data("--column", metavar="ROLE=NAME", help="Name a field: prompt=text.")
    ] = None
    grader: Annotated[Path | None, _data(metavar="FILE", help="The grader, as YAML or JSON.")] = None
    seed: Annotated[int | None, _setting(help="Seeds shuffling, dropout and sampling.")] = None
    suffix: Annotated[str | None, Option(help="A word to put in the new model's name.")] = None

    def job(self) -> JobFile:
        """The job that FILE and the flags describe together. Flags win."""
        is_job_file = self.file.suffix.lower() in job_file.SUFFIXES
        job = JobFile.read(self.file) if is_job_file else JobFile(training_file=self.file)
        job.model = self.model or job.model
        job.method = self.method or job.method
        job.validation_file = self.validation or job.validation_file
        job.encoding = self.encoding or job.encoding
        job.hyperparameters = self.hyperparameters(job.hyperparameters)
        job.grader = job_file.read_mapping(self.grader) if self.grader else job.grader
        job.columns |= _pairs("--column", self.columns)
        job.suffix = self.suffix or job.suffix
        job.seed = job.seed if self.seed is None else self.seed

        if job.model is None:
            raise InputError("Name the model to train, as in --model HuggingFaceTB/SmolLM2-135M-Instruct.")
        if job.training_file is None:
            raise InputError(f"{self.file} names no training_file.")
        for path in filter(None, (job.training_file, job.validation_file)):
            if not path.is_file():
                raise InputError(f"There is no file at {path}.")
        return job


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's first parameter, a dataclass, into one flag a field. Typer has no such groups."""
    group, *own = inspect.signature(command).parameters.values()
    names = [entry.name for entry in fields(group.annotation)]

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        command(group.annotation(**{name: values.pop(name) for name in names}), **values)

    parameters = [*inspect.signature(group.annotation).parameters.values(), *own]
    spread.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} takes a name, an equals sign and a value, not {text!r}.")
        pairs[key] = value
    return pairs
