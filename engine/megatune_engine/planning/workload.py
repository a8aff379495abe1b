"""What a job asks of a machine, apart from its model."""

from collections.abc import Collection
from dataclasses import dataclass, field

from megatune_engine.models.skeleton import Skeleton
from megatune_engine.planning.hyperparameters import ResolvedHyperparameters
from megatune_engine.spec import ModelSource, StateLayout


@dataclass(frozen=True)
class PlanningInputs:
    """What is known of a job when it is planned, which `megatune plan` does without any data."""

    skeleton: Skeleton
    hyperparameters: ResolvedHyperparameters
    grader_models: Collection[ModelSource] = ()


@dataclass(frozen=True, kw_only=True)
class Generation:
    prompts: int
    prompt_length: int
    replies: int  # in all
    reply_length: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    tokens_per_step: int  # of a heavy step
    longest_row: int
    steps: int
    layout: StateLayout | None = None  # None is the planner's choice
    resumable: bool = True
    merge: bool = False
    can_compile: bool = True
    # What a method holds besides the model, by name.
    host_extras: dict[str, int] = field(default_factory=dict)
    step_extras: dict[str, int] = field(default_factory=dict)  # on the device, throughout a step
    # The least that a method needs of the GPU between steps, which then caches nothing.
    gpu_between_steps: int = 0
    download_bytes: int = 0  # that will land on the disk of the checkpoints
    attachment_bytes: int = 0  # that a method keeps on that disk, and again in each resumable checkpoint
    # The rest bear only on how long the job takes.
    mean_tokens: int | None = None  # of a step
    mean_row: int | None = None
    trained_share: float = 1.0  # of the tokens
    scored_tokens: int = 0  # that go forward only, in the whole job
    scores_each_step: bool = False  # each step has one more forward pass, such as a reference model's
    rollouts: Generation | None = None  # for each step
    sample_replies: Generation | None = None  # before training and after it

    @property
    def typical_tokens(self) -> int:
        return self.mean_tokens or self.tokens_per_step

    @property
    def typical_row(self) -> int:
        return self.mean_row or self.longest_row
