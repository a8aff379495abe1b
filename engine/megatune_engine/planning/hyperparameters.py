"""What `auto` becomes, and the learning rate at each step."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from megatune_engine.catalog import METHODS
from megatune_engine.errors import ConfigError
from megatune_engine.rules import LARGEST_COUNT
from megatune_engine.spec import Hyperparameters, Lora, Method, Schedule, StateLayout

_LONGEST_AUTO_ROW = 32_768


@dataclass(frozen=True, kw_only=True)
class ResolvedHyperparameters:
    """`Hyperparameters` with no `auto` left, but for what only the planner can decide."""

    n_epochs: int
    max_steps: int
    batch_size: int
    max_seq_len: int = _LONGEST_AUTO_ROW
    learning_rate: float
    lr_schedule: Schedule
    warmup_ratio: float
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    eval_interval: int
    eval_samples: int
    checkpoint_interval: int | None = None  # None goes by the clock
    resumable: bool = True
    keep_best: bool | None = None
    early_stopping_patience: int | None = None
    lora: Lora | None = None
    optimizer_state: StateLayout | None = None  # None is the planner's choice
    own: dict[str, Any]  # those that the method describes

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last has a rate of zero."""
        warmup = math.ceil(self.warmup_ratio * self.max_steps)
        if step <= warmup:
            return self.learning_rate * step / warmup
        done = (step - 1 - warmup) / (self.max_steps - warmup)
        shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * shares[self.lr_schedule]

    def as_hyperparameters(self) -> Hyperparameters:
        """The `Hyperparameters` that resolve to exactly these."""
        shared = {name: value for name, value in vars(self).items() if name != "own"}
        return Hyperparameters(**shared, **self.own)


def auto_max_seq_len(asked: Hyperparameters, config: Any) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if asked.max_seq_len and asked.max_seq_len > context:
        raise ConfigError(
            f"max_seq_len is {asked.max_seq_len}, but this model has only {context} positions.",
            param="max_seq_len",
        )
    return asked.max_seq_len or int(min(context, _LONGEST_AUTO_ROW))


def resolve(
    asked: Hyperparameters, method: Method, *, examples: int, parameters: int
) -> ResolvedHyperparameters:
    defaults = METHODS[method]
    given = {name: value for name, value in vars(asked).items() if value is not None}
    own = {
        name: given.pop(name, setting.default_for(asked))
        for name, setting in defaults.hyperparameters.items()
        if setting.rule.applies_to(asked)
    }
    batch_size = asked.batch_size or min(defaults.max_batch_size, _auto_batch_size(examples))
    steps_an_epoch = math.ceil(examples / batch_size)
    epochs = asked.n_epochs or min(defaults.max_epochs, _auto_epochs(examples))
    max_steps = asked.max_steps or steps_an_epoch * epochs
    if max_steps > LARGEST_COUNT:
        raise ConfigError(
            f"{epochs:,} epochs of {steps_an_epoch:,} steps are more than the {LARGEST_COUNT:,} steps that a job can "
            "have. Lower n_epochs.",
            param="n_epochs",
        )
    multiplier = given.pop("learning_rate_multiplier", 1)
    given.pop("n_epochs", None)  # max_steps overrules it
    automatic = ResolvedHyperparameters(
        n_epochs=math.ceil(max_steps / steps_an_epoch),
        max_steps=max_steps,
        batch_size=batch_size,
        learning_rate=min(1.0, multiplier * _scaled_rate(defaults.learning_rate, parameters, asked.lora)),
        lr_schedule=defaults.lr_schedule,
        warmup_ratio=0.0 if "constant" in (asked.lr_schedule, defaults.lr_schedule) else 0.05,
        eval_interval=min(500, max(10, math.ceil(max_steps / 10))),
        eval_samples=defaults.eval_samples,
        keep_best=True if asked.early_stopping_patience else None,
        own=own,
    )
    return dataclasses.replace(automatic, **given)


def _auto_batch_size(examples: int) -> int:
    """The largest power of two that leaves an epoch 100 steps. Larger steps hide more of the streaming."""
    return min(examples, max(4, 2 ** int(math.log2(max(1, examples / 100)))))


def _auto_epochs(examples: int) -> int:
    if examples > 50_000:
        return 1
    return 3 if examples <= 10_000 else 2


def _scaled_rate(rate_at_7b: float, parameters: int, lora: Lora | None) -> float:
    """Smaller models take larger steps, and adapters about ten times a 7B model's, whatever the size."""
    factor = 10 if lora else min(10, max(0.5, math.sqrt(7e9 / parameters)))
    return float(f"{rate_at_7b * factor:.1g}")
