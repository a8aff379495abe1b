"""What to train: the whole input of a job, as plain data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from megatune_engine.errors import ConfigError

Method = Literal["supervised", "dpo", "reinforcement", "reward_model"]
Schedule = Literal["cosine", "linear", "constant"]
StateLayout = Literal["full", "lean", "compact"]


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int = 16
    alpha: float | None = None  # twice the rank
    dropout: float = 0.0
    target_modules: tuple[str, ...] | None = None  # every linear module of every layer
    merge: bool = False  # the final checkpoint is a whole model, not an adapter

    def __post_init__(self) -> None:
        _require(self, _between(1, 4096), "rank", prefix="lora.")
        _require(self, _POSITIVE, "alpha", prefix="lora.")
        _require(self, _Rule("at least 0 and below 1", lambda p: 0 <= p < 1), "dropout", prefix="lora.")
        _require(self, _Rule("a list of at least one name", bool), "target_modules", prefix="lora.")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """`None` means `auto`, except that no `lora` is a full fine-tune."""

    n_epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    max_seq_len: int | None = None
    learning_rate: float | None = None
    learning_rate_multiplier: float | None = None
    lr_schedule: Schedule | None = None
    warmup_ratio: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float | None = None  # 0 turns clipping off
    eval_interval: int | None = None
    eval_samples: int | None = None  # validation prompts that get a generated reply
    checkpoint_interval: int | None = None
    resumable: bool = True
    lora: Lora | None = None
    optimizer_state: StateLayout | None = None
    beta: float | None = None
    group_size: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        _require(self, _COUNT, "n_epochs", "max_steps", "batch_size", "max_new_tokens")
        _require(self, _COUNT, "eval_interval", "checkpoint_interval")
        _require(self, _between(2, _LARGEST_COUNT), "max_seq_len", "group_size")
        _require(self, _between(0, _LARGEST_COUNT), "eval_samples")
        _require(self, _POSITIVE, "learning_rate_multiplier", "temperature")
        _require(self, _NOT_NEGATIVE, "weight_decay", "max_grad_norm", "beta")
        _require(self, _between(0, 1), "warmup_ratio")
        _require(self, _Rule("above 0 and at most 1", lambda x: 0 < x <= 1), "learning_rate", "top_p")
        _require(self, _one_of(get_args(Schedule)), "lr_schedule")
        _require(self, _one_of(get_args(StateLayout)), "optimizer_state")
        if self.learning_rate is not None and self.learning_rate_multiplier is not None:
            raise ConfigError(
                "learning_rate_multiplier scales the automatic rate: give it or learning_rate, not both.",
                param="learning_rate_multiplier",
            )

    def check_for(self, method: Method) -> None:
        """Refuse settings that `method` would ignore or cannot use."""
        for name, methods in _ONLY_FOR.items():
            if getattr(self, name) is not None and method not in methods:
                raise ConfigError(f"{name} applies to {' and '.join(methods)}, not to {method}.", param=name)
        if method == "dpo":
            _require(self, _POSITIVE, "beta")

    def only_for(self, method: Method) -> Self:
        unused: dict[str, Any] = {name: None for name, methods in _ONLY_FOR.items() if method not in methods}
        return replace(self, **unused)


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """`location` is a Hugging Face id or a folder. An `adapter` folder goes on top of that model."""

    location: str
    revision: str | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False
    name: str | None = None  # what users call it, where that is not its location

    def __str__(self) -> str:
        return self.name or self.location


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # as the user knows it: errors cite it, and its extension hints at the format


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    model: ModelSource
    training_file: DataFile
    validation_file: DataFile | None = None
    method: Method = "supervised"
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    columns: dict[str, str] = field(default_factory=dict)
    grader: dict[str, Any] | None = None  # in its wire form
    grader_models: dict[str, ModelSource] = field(default_factory=dict)  # by the names that `grader` uses
    allow_python_graders: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        self.hyperparameters.check_for(self.method)
        if (self.grader is None) == (self.method == "reinforcement"):
            raise ConfigError(
                "A reinforcement job needs a grader, and no other job takes one.", param="grader"
            )


@dataclass(frozen=True)
class _Rule:
    wanted: str
    holds: Callable[[Any], bool]


def _between(low: int, high: int) -> _Rule:
    return _Rule(f"between {low} and {high}", lambda value: low <= value <= high)


def _one_of(choices: tuple[str, ...]) -> _Rule:
    return _Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _require(settings: object, rule: _Rule, *names: str, prefix: str = "") -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not rule.holds(value):
            raise ConfigError(f"{prefix}{name} must be {rule.wanted}, not {value!r}.", param=prefix + name)


_LARGEST_COUNT = 2**31 - 1
_COUNT = _between(1, _LARGEST_COUNT)
_POSITIVE = _Rule("above 0", lambda value: 0 < value < math.inf)
_NOT_NEGATIVE = _Rule("0 or more", lambda value: 0 <= value < math.inf)
_ONLY_FOR: dict[str, tuple[Method, ...]] = {
    "beta": ("dpo", "reinforcement"),
    "group_size": ("reinforcement",),
    "max_new_tokens": ("reinforcement",),
    "temperature": ("reinforcement",),
    "top_p": ("reinforcement",),
}
