"""What the one training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from megatune_engine.data.batching import batched_by_size
from megatune_engine.data.examples import Example, Row
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Reporter
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.objectives import Objective
from megatune_engine.system.machine import Machine

# Scoring runs in passes of this many tokens. A pass holds one hidden state a token and streams all the weights once,
# so this bounds its memory and still makes the streaming a small part of its time.
TOKENS_A_PASS = 65_536


@dataclass(frozen=True)
class TrainingBatch:
    """What one step trains on. With no rows, the step changes no weight."""

    rows: Sequence[Row]
    objective: Objective
    metrics: Callable[[Tensor], dict[str, float]] = lambda scores: {}  # the method's own curves


class Algorithm(ABC):
    """Each method's file has one subclass, beside its `DESCRIPTION`."""

    def __init__(
        self, job: PreparedJob, engine: Engine, report: Reporter, attachments: dict[str, Path]
    ) -> None:
        self.job, self.engine, self.report, self.attachments = job, engine, report, attachments
        self.own = job.hyperparameters.own
        self.setup()

    def setup(self) -> None:  # noqa: B027
        """Called while the engine holds the weights that the job starts from, even if it is being resumed.

        `attachments` are the files that the checkpoint kept. The method may add its own, under `job.scratch`.
        """

    @classmethod  # noqa: B027
    def check(cls, job: PreparedJob) -> None:
        """Refuse a job that would fail later. The API runs this too, so it runs no user code and calls no judge."""

    @classmethod  # noqa: B027
    def preflight(cls, job: PreparedJob, report: Reporter) -> None:
        """Try what `check` may not, such as the user's code. It runs on the worker, before any weights download."""

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        """Tell the planner what this method needs beyond training on the examples' own rows."""
        return workload

    @classmethod
    def plan_precomputing(cls, job: PreparedJob, machine: Machine) -> float:
        """The seconds that `precompute` should take. Raises CapacityError if it would not fit."""
        return 0

    @classmethod  # noqa: B027
    def precompute(
        cls, job: PreparedJob, machine: Machine, device: str, report: Reporter, attachments: dict[str, Path]
    ) -> None:
        """Called before the job's own weights load, for work that needs the machine to itself."""

    @abstractmethod
    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        """`examples` index the training set."""

    @abstractmethod
    def validate(self, step: int) -> dict[str, float]:
        """Curves on the validation set, which the job has."""

    def record_samples(self, step: int) -> None:  # noqa: B027
        """Report a few replies. It is called before the first step and after the last."""

    def rows_of(self, examples: Sequence[int]) -> list[Row]:
        return rows_in(self.job.training[index] for index in examples)

    def score_in_passes(self, examples: Iterable[Example]) -> Iterator[tuple[list[Row], Tensor]]:
        """The rows and scores of any number of examples, in order."""
        return ((rows, self.engine.score(rows)) for rows in passes(examples))


def passes(examples: Iterable[Example]) -> Iterator[list[Row]]:
    """Rows for one forward pass at a time. No example straddles two passes."""
    for batch in batched_by_size(examples, lambda example: sum(map(len, example.rows)), TOKENS_A_PASS):
        yield rows_in(batch)


def rows_in(examples: Iterable[Example]) -> list[Row]:
    return [row for example in examples for row in example.rows]
