"""What a job asks of a machine, apart from its model."""

from dataclasses import dataclass, field

from megatune_engine.spec import StateLayout


@dataclass(frozen=True, kw_only=True)
class Workload:
    tokens_per_step: int
    longest_row: int
    steps: int
    layout: StateLayout | None = None  # None is the planner's choice
    resumable: bool = True
    merge: bool = False
    # What a method holds besides the model, by name.
    host_extras: dict[str, int] = field(default_factory=dict)
    # The least that a method needs of the GPU between steps, which then caches nothing.
    gpu_between_steps: int = 0
