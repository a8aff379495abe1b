"""A job made ready to train: its model found, its data tokenized, every `auto` resolved. No weights yet."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatune_engine.data.dataset import Dataset
from megatune_engine.data.order import examples_at
from megatune_engine.data.rendering import Renderer
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.planning.hyperparameters import ResolvedHyperparameters
from megatune_engine.planning.lora_warnings import lora_warnings
from megatune_engine.spec import JobSpec


@dataclass(frozen=True)
class PreparedJob:
    spec: JobSpec
    hyperparameters: ResolvedHyperparameters
    files: ModelFiles
    skeleton: Skeleton
    renderer: Renderer
    training: Dataset
    validation: Dataset | None
    scratch: Path
    input_warnings: tuple[str, ...] = ()  # about its data, its own template and its new tokens

    @property
    def warnings(self) -> list[str]:
        return [
            *self.files.tokenizer_warnings(self.renderer.tokenizer),
            *self.input_warnings,
            *lora_warnings(self.skeleton),
        ]

    @property
    def longest_row(self) -> int:
        """In tokens, of the training and the validation data."""
        return max(each.summary.longest_row for each in (self.training, self.validation) if each)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.training) / self.hyperparameters.batch_size)

    def examples_at(self, step: int) -> list[int]:
        return examples_at(step, len(self.training), self.hyperparameters.batch_size, self.spec.seed)

    def first_epoch(self) -> Iterator[list[int]]:
        """Each step's examples. A job that ends within this epoch never reads the others."""
        steps = min(self.hyperparameters.max_steps, self.steps_per_epoch)
        return map(self.examples_at, range(1, steps + 1))
