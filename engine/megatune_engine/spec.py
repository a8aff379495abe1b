"""What to train: the whole input of a job, as plain data."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args

from megatune_engine.catalog import DEFAULT_METHOD, METHODS, OWN_HYPERPARAMETERS
from megatune_engine.errors import ConfigError
from megatune_engine.rules import FRACTION, NOT_NEGATIVE, POSITIVE, Rule, between, one_of

if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[tuple(METHODS)]
Schedule = Literal["cosine", "linear", "constant"]
StateLayout = Literal["full", "lean", "compact"]
BasePrecision = Literal["auto", "bf16", "fp8", "nf4"]
_Class = TypeVar("_Class", bound=type)

MAX_FILES, MAX_REPEAT = 1024, 1000
MAX_TEMPLATE_CHARS, MAX_SOURCE_CHARS = 100_000, 1_000_000
MAX_NEW_TOKENS, MAX_TOKEN_CHARS = 65_536, 100


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int = 16
    alpha: float | None = None  # twice the rank
    dropout: float = 0.0
    target_modules: tuple[str, ...] | None = None  # every linear module of every layer
    # Tokens whose rows train too. By default, the untrained ones that the data needs.
    train_tokens: tuple[str, ...] | None = None
    merge: bool = False  # the final checkpoint is a whole model, not an adapter
    base_precision: BasePrecision = "auto"  # of the frozen weights. `auto` keeps them as they are stored
    experts: bool = False  # routed experts are adapted too

    def __post_init__(self) -> None:
        between(1, 4096).require(self, "rank", prefix="lora.")
        POSITIVE.require(self, "alpha", prefix="lora.")
        Rule("at least 0 and below 1", lambda p: 0 <= p < 1).require(self, "dropout", prefix="lora.")
        Rule("a list of at least one name", bool).require(self, "target_modules", prefix="lora.")
        one_of(*get_args(BasePrecision)).require(self, "base_precision", prefix="lora.")
        if self.experts and self.dropout:
            raise ConfigError(
                "peft cannot load an adapter of experts that has dropout. Leave out lora.dropout or lora.experts.",
                param="lora.dropout",
            )


def _with_own_hyperparameters(cls: _Class) -> _Class:
    for name, settings in OWN_HYPERPARAMETERS.items():
        cls.__annotations__[name] = type(next(iter(settings.values())).default) | None
        setattr(cls, name, None)
    return cls


@dataclass(frozen=True, kw_only=True)
@_with_own_hyperparameters
class Hyperparameters:
    """`None` means `auto`, except that no `lora` is a full fine-tune.

    It also has a field for each hyperparameter that a method describes as its own, such as `beta`.
    """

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
    keep_best: bool | None = None  # save the model at each best validation so far
    early_stopping_patience: int | None = None  # end after this many validations with no new best
    lora: Lora | None = None
    optimizer_state: StateLayout | None = None

    def __post_init__(self) -> None:
        between(1).require(
            self, "n_epochs", "max_steps", "batch_size", "eval_interval", "checkpoint_interval"
        )
        between(1).require(self, "early_stopping_patience")
        between(2).require(self, "max_seq_len")
        between(0).require(self, "eval_samples")
        POSITIVE.require(self, "learning_rate_multiplier")
        NOT_NEGATIVE.require(self, "weight_decay", "max_grad_norm")
        between(0, 1).require(self, "warmup_ratio")
        FRACTION.require(self, "learning_rate")
        one_of(*get_args(Schedule)).require(self, "lr_schedule")
        one_of(*get_args(StateLayout)).require(self, "optimizer_state")
        for name, settings in OWN_HYPERPARAMETERS.items():  # the method is not known yet, so any will do
            value, rules = getattr(self, name), [setting.rule for setting in settings.values()]
            if value is not None and not any(rule.holds(value) for rule in rules):
                rules[-1].require(self, name)
        if self.learning_rate is not None and self.learning_rate_multiplier is not None:
            raise ConfigError(
                "learning_rate_multiplier scales the automatic rate: give it or learning_rate, not both.",
                param="learning_rate_multiplier",
            )
        if self.early_stopping_patience and self.keep_best is False:
            raise ConfigError(
                "early_stopping_patience keeps the best model, so keep_best cannot be false.",
                param="keep_best",
            )

    def check_for(self, method: Method) -> None:
        """Refuse settings that `method` would ignore or cannot use."""
        for name, settings in OWN_HYPERPARAMETERS.items():
            if method in settings:
                settings[method].rule.require(self, name)
            elif getattr(self, name) is not None:
                *others, last = settings
                methods = f"{', '.join(others)} and {last}" if others else last
                raise ConfigError(f"{name} applies to {methods}, not to {method}.", param=name)

    def only_for(self, method: Method) -> Self:
        unused: dict[str, Any] = {
            name: None for name, own in OWN_HYPERPARAMETERS.items() if method not in own
        }
        return replace(self, **unused)


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """`location` is a Hugging Face id or a folder. An `adapter` folder goes on top of that model."""

    location: str
    revision: str | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False
    name: str | None = None  # what users call it, where that is not its location
    adapter_name: str | None = None  # what users call the adapter
    hub_adapter: "ModelSource | None" = None  # in place of `adapter`: one on Hugging Face, by id and revision

    def __str__(self) -> str:
        return self.name or self.location


@dataclass(frozen=True, kw_only=True)
class JudgeServer:
    """An OpenAI-compatible server that a model grader may ask."""

    base_url: str  # up to and with /v1
    model: str  # as that server names it
    api_key_env: str | None = None  # the environment variable that holds its key


@dataclass(frozen=True)
class Environment:
    """What answers a rollout's tool calls."""

    source: str  # Python, which defines `call(name, arguments, item, state)`


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # as the user knows it: errors cite it, and its extension hints at the format
    encoding: str | None = None  # of its text. None has it detected


@dataclass(frozen=True)
class TrainingFile:
    """One of several files that a job trains on."""

    file: DataFile
    repeat: float = 1  # how often an epoch reads it. A fraction takes that share of its rows
    columns: dict[str, str] | None = None  # in place of the job's


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    model: ModelSource
    training_file: DataFile | None = None
    training_files: tuple[TrainingFile, ...] = ()  # in place of `training_file`
    validation_file: DataFile | None = None
    validation_split: float | None = None  # the share of rows held out, in place of `validation_file`
    chat_template: str | None = None  # Jinja text, in place of the model's
    new_tokens: tuple[str, ...] = ()  # added to the model's vocabulary
    method: Method = DEFAULT_METHOD
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    columns: dict[str, str] = field(default_factory=dict)
    grader: dict[str, Any] | None = None  # in its wire form
    grader_models: dict[str, ModelSource] = field(default_factory=dict)  # by the names that `grader` uses
    judges: dict[str, JudgeServer] = field(default_factory=dict)  # likewise, for models on other servers
    environment: Environment | None = None
    allow_python_graders: bool = False  # and environments
    teacher: ModelSource | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        one_of(*METHODS).require(self, "method")
        self.hyperparameters.check_for(self.method)
        if (self.grader is None) == METHODS[self.method].takes_grader:
            graded = " or ".join(name for name, method in METHODS.items() if method.takes_grader)
            raise ConfigError(f"A {graded} job needs a grader, and no other job takes one.", param="grader")
        if (self.teacher is None) == METHODS[self.method].takes_teacher:
            taught = " or ".join(name for name, method in METHODS.items() if method.takes_teacher)
            raise ConfigError(f"A {taught} job needs a teacher, and no other job takes one.", param="teacher")
        self._check_environment()
        self._check_data()
        if self.chat_template is not None:
            _require_text(self.chat_template, "chat_template", MAX_TEMPLATE_CHARS)
        self._check_new_tokens()

    def _check_environment(self) -> None:
        turns = vars(self.hyperparameters)["max_turns"]
        if self.environment is None:
            if (turns or 1) > 1:
                raise ConfigError(
                    "max_turns above 1 needs an environment, to answer tool calls.", param="max_turns"
                )
            return
        if not METHODS[self.method].takes_grader:
            raise ConfigError(
                f"A {self.method} job has no rollouts, and so no environment.", param="environment"
            )
        _require_text(self.environment.source, "environment.source", MAX_SOURCE_CHARS)
        if turns == 1:
            raise ConfigError(
                "With max_turns at 1, no tool's result would be read. Raise it, or leave out the environment.",
                param="max_turns",
            )

    def _check_data(self) -> None:
        if (self.training_file is None) == (not self.training_files):
            raise ConfigError("Give either training_file or training_files.", param="training_file")
        _require_few(self.training_files, "training_files", MAX_FILES)
        repeats = Rule(f"above 0 and at most {MAX_REPEAT}", lambda repeat: 0 < repeat <= MAX_REPEAT)
        for index, entry in enumerate(self.training_files):
            repeats.require(entry, "repeat", prefix=f"training_files[{index}].")
        Rule("above 0 and below 1", lambda share: 0 < share < 1).require(self, "validation_split")
        if self.validation_file and self.validation_split:
            raise ConfigError("Give validation_file or validation_split, not both.", param="validation_split")
        for name in ("early_stopping_patience", "keep_best"):
            if getattr(self.hyperparameters, name) and not (self.validation_file or self.validation_split):
                raise ConfigError(f"{name} needs a validation_file or a validation_split.", param=name)

    def _check_new_tokens(self) -> None:
        _require_few(self.new_tokens, "new_tokens", MAX_NEW_TOKENS)
        for index, token in enumerate(self.new_tokens):
            _require_text(token, f"new_tokens[{index}]", MAX_TOKEN_CHARS)
        for token, count in Counter(self.new_tokens).items():
            if count > 1:
                raise ConfigError(
                    f"new_tokens holds {token!r} {count} times. Give it once.", param="new_tokens"
                )


def _require_few(entries: tuple[object, ...], param: str, most: int) -> None:
    if len(entries) > most:
        raise ConfigError(f"{param} has {len(entries):,} entries, and the limit is {most:,}.", param=param)


def _require_text(text: str, param: str, most: int) -> None:
    if not text.strip():
        raise ConfigError(f"{param} is empty or only white space.", param=param)
    if len(text) > most:
        raise ConfigError(f"{param} has {len(text):,} characters, and the limit is {most:,}.", param=param)
    if found := re.search("[\0\ud800-\udfff]", text):
        raise ConfigError(f"{param} holds {found.group()!r}, which is not a character of text.", param=param)
