"""The flags that describe a training job, for `train`, `preview` and `plan`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from megatune_cli import job_file
from megatune_cli.client import without_nulls
from megatune_cli.errors import InputError
from megatune_cli.job_file import JobFile, TrainingData
from megatune_cli.options import COLUMN_HELP, ENCODING_HELP, METHOD_HELP, Priority, pairs
from megatune_cli.yaml_reader import parse_yaml
from megatune_engine.catalog import OWN_HYPERPARAMETERS
from megatune_engine.spec import Method

_FILES_HELP = "Training data: files, patterns, folders or hf://datasets/ addresses. Or one .yaml job file."
_MODEL_HELP = (
    "The model to start from: a Hugging Face id, a local model, a ./folder, an ft: name or a job's id."
)
_SET_HELP = (
    "Set any hyperparameter, as in lora.alpha=32. Repeatable. "
    f"Some methods have their own: {', '.join(OWN_HYPERPARAMETERS)}."
)


def _data(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Data", **details)


def _setting(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Training (automatic unless given)", **details)


@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    """The method and its hyperparameters, which are all that `plan` needs."""

    method: Annotated[Method | None, _setting(metavar="NAME", help=METHOD_HELP)] = None
    epochs: Annotated[int | None, _setting(help="Passes over the data.")] = None
    max_steps: Annotated[int | None, _setting(help="Optimizer steps; overrides --epochs.")] = None
    batch_size: Annotated[int | None, _setting(help="Examples in each optimizer step.")] = None
    learning_rate: Annotated[float | None, _setting(help="Peak learning rate.")] = None
    max_seq_len: Annotated[int | None, _setting(help="Longest sequence, in tokens.")] = None
    lora_rank: Annotated[
        int | None, _setting(help="Train a LoRA adapter of this rank, not every weight.")
    ] = None
    settings: Annotated[list[str] | None, _setting("--set", metavar="KEY=VALUE", help=_SET_HELP)] = None

    def hyperparameters(self, base: dict[str, Any]) -> dict[str, Any]:
        """`base`, with what the flags say on top."""
        given = without_nulls(self._named())
        for key, text in pairs("--set", self.settings).items():
            given[key] = parse_yaml(text, place=f"--set {key}")

        merged = dict(base)
        for key, value in given.items():
            outer, _, inner = key.partition(".")
            if inner:  # such as lora.rank, which keeps lora's other settings
                group = merged.get(outer)
                value = (group if isinstance(group, dict) else {}) | {inner: value}
            merged[outer] = value
        return merged

    def _named(self) -> dict[str, Any]:
        return {
            "n_epochs": self.epochs,
            "max_steps": self.max_steps,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "max_seq_len": self.max_seq_len,
            "lora.rank": self.lora_rank,
        }


@dataclass(frozen=True, kw_only=True)
class JobFlags(TrainingFlags):
    files: Annotated[list[str], Argument(metavar="FILE", help=_FILES_HELP)]
    model: Annotated[str | None, Option("--model", "-m", help=_MODEL_HELP)] = None
    validation: Annotated[str | None, _data(metavar="FILE", help="Data to validate on.")] = None
    validation_split: Annotated[
        float | None, _data(metavar="SHARE", help="Validate on this share of the training rows, such as 0.1.")
    ] = None
    encoding: Annotated[str | None, _data(metavar="NAME", help=ENCODING_HELP)] = None
    columns: Annotated[list[str] | None, _data("--column", metavar="PART=FIELD", help=COLUMN_HELP)] = None
    chat_template: Annotated[
        Path | None, _data(metavar="FILE", help="A Jinja chat template to use in place of the model's.")
    ] = None
    new_tokens: Annotated[
        list[str] | None,
        _data("--new-token", metavar="TOKEN", help="Add a token to the vocabulary. Repeatable."),
    ] = None
    grader: Annotated[
        Path | None, _data(metavar="FILE", help="For reinforcement: the grader, as YAML or JSON.")
    ] = None
    environment: Annotated[
        Path | None, _data(metavar="FILE", help="For reinforcement: Python that answers the tool calls.")
    ] = None
    teacher: Annotated[str | None, _data(metavar="MODEL", help="For distillation: the teacher.")] = None
    keep_best: Annotated[
        bool, _setting("--keep-best", help="Save a checkpoint whenever a validation is the best so far.")
    ] = False
    early_stopping_patience: Annotated[
        int | None, _setting(help="Stop after this many validations with no new best.")
    ] = None
    seed: Annotated[int | None, _setting(help="Seeds shuffling, dropout and sampling.")] = None
    suffix: Annotated[str | None, Option(help="A word to put in the new model's name.")] = None
    priority: Priority = None
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Report to Weights & Biases.")] = None
    mlflow: Annotated[str | None, Option(metavar="EXPERIMENT", help="Report to MLflow.")] = None

    def job(self) -> JobFile:
        """The job that FILE and the flags describe together. Flags win."""
        job = self._from_files()
        job.model = self.model or job.model
        job.method = self.method or job.method
        if self.validation or self.validation_split is not None:
            job.validation_file, job.validation_split = self.validation, self.validation_split
        job.encoding = self.encoding or job.encoding
        if self.chat_template:
            job.chat_template = job_file.read_template(self.chat_template)
        job.new_tokens = self.new_tokens or job.new_tokens
        job.hyperparameters = self.hyperparameters(job.hyperparameters)
        if self.grader:
            job.grader = job_file.read_grader(self.grader)
        if self.environment:
            job.environment = job_file.read_environment(self.environment)
        job.teacher = self.teacher or job.teacher
        job.columns |= pairs("--column", self.columns)
        job.suffix = self.suffix or job.suffix
        job.seed = job.seed if self.seed is None else self.seed
        job.priority = job.priority if self.priority is None else self.priority
        job.integrations = self._integrations(job.integrations)

        if job.model is None:
            raise InputError("Name the model to train, as in --model HuggingFaceTB/SmolLM2-135M-Instruct.")
        if not job.training_files:
            raise InputError(f"{self.files[0]} names no training_file.")
        if job.validation_file and job.validation_split is not None:
            raise InputError("Give a validation file or a validation split, not both.")
        return job

    def _named(self) -> dict[str, Any]:
        stopping = {
            "keep_best": self.keep_best or None,
            "early_stopping_patience": self.early_stopping_patience,
        }
        return super()._named() | stopping

    def _from_files(self) -> JobFile:
        job_files = [file for file in self.files if file.lower().endswith(job_file.SUFFIXES)]
        if job_files and len(self.files) > 1:
            raise InputError(
                f"{job_files[0]} describes the whole job. List the data under its training_files."
            )
        if job_files:
            return JobFile.read(Path(job_files[0]))
        return JobFile(training_files=[TrainingData(file) for file in self.files])

    def _integrations(self, base: list[Any]) -> list[Any]:
        """`base`, where a flag takes the place of any entry for its tracker."""
        given: list[dict[str, Any]] = []
        if self.wandb is not None:
            given.append({"type": "wandb", "wandb": {"project": self.wandb}})
        if self.mlflow is not None:
            given.append({"type": "mlflow", "mlflow": {"experiment": self.mlflow}})
        replaced = [entry["type"] for entry in given]
        kept = [entry for entry in base if not (isinstance(entry, dict) and entry.get("type") in replaced)]
        return kept + given


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of its first parameter, a dataclass. Typer cannot do this itself."""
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
