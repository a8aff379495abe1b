"""The sizes of a step's micro-batches, chunks of logits and groups of experts: the few that are worth timing."""

import math
from collections.abc import Iterator
from dataclasses import replace

from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Workload
from megatune_engine.streaming.plan import StepPlan

_SMALLEST_MICRO_BATCH, _DECENT_MICRO_BATCH, _LARGEST_MICRO_BATCH = 512, 4096, 65_536
_WORK_THAT_HIDES_LAUNCHING = 1e12  # a layer's active parameters times a micro-batch's tokens
_LARGEST_WITH_GROUPS = 16_384  # a group sees the whole step anyway
_GROUP_PARAMETERS_A_TOKEN = 2**16  # of a micro-batch, so that the two shrink together
_LARGEST_GROUP = 2**29  # parameters
# Compiling takes about a minute, and saves about half of each step. This much work takes an H100 90 s without it.
_FLOPS_WORTH_COMPILING = 2e16
_SHARE_FOR_A_LARGE_MICRO_BATCH, _SHARE_FOR_ROUTED_TOKENS = 0.6, 0.5


def step_shapes(memory: TrainingMemory, workload: Workload, budget: int) -> list[StepPlan]:
    """The candidates that fit in `budget`. If none does, the one that needs the least."""

    def needs(step: StepPlan) -> int:
        return sum(memory.transient_bytes(step, workload).values())

    def peak(step: StepPlan) -> int:
        return max(needs(step), memory.check_bytes(step))

    def fits(step: StepPlan) -> bool:
        return peak(step) <= budget

    def leaves_room(step: StepPlan) -> bool:
        """A micro-batch above the decent size must leave part of the budget for activations and the cache."""
        is_decent = max(step.micro_batch_tokens, 2 * step.head_chunk_tokens) <= _DECENT_MICRO_BATCH
        return fits(step) and (is_decent or needs(step) <= _SHARE_FOR_A_LARGE_MICRO_BATCH * budget)

    layer = memory.layer
    # Enough tokens that summing gradients costs 1% of a layer, and that its kernels outlast their launch.
    wanted = max(16_384 * layer.parameters, _WORK_THAT_HIDES_LAUNCHING) / layer.active_parameters
    whole = list(_halving(memory, workload, _power_of_two(min(wanted, _LARGEST_MICRO_BATCH))))
    if memory.sparsest.expert_count:  # each expert sees few tokens, so a larger micro-batch gains more
        grouped = list(_with_groups(memory, workload, budget))
        searches = [filter(leaves_room, whole), filter(fits, whole), filter(fits, grouped)]
    else:  # halving the chunks of logits costs less speed than halving the micro-batch, so it comes first
        grouped = []
        searches = [filter(leaves_room, (each for step in whole for each in _and_half_the_logits(step)))]
    found = [next(search, None) for search in searches]
    if fitting := list(dict.fromkeys(filter(None, found))):
        return fitting
    # Compiled layers need less memory, so a job that is too short to gain from compiling may still fit that way.
    compiled_steps = [replace(step, compiled=workload.can_compile) for step in whole + grouped]
    return [next(filter(fits, compiled_steps), None) or min(reversed(compiled_steps), key=peak)]


def leaner_shapes(memory: TrainingMemory, step: StepPlan) -> list[StepPlan]:
    """`step` with less workspace, for a step that gains more from cached units than it loses to smaller products."""
    if memory.sparsest.expert_count or step.tile_tokens:
        return []
    least = max(_DECENT_MICRO_BATCH, _WORK_THAT_HIDES_LAUNCHING / memory.layer.active_parameters)
    shapes = [step]
    while (tokens := shapes[-1].micro_batch_tokens // 2) >= _power_of_two(least):
        chunk = min(tokens // 2, step.head_chunk_tokens)
        shapes.append(replace(step, micro_batch_tokens=tokens, head_chunk_tokens=chunk))
    return [each for shape in shapes for each in _and_half_the_logits(shape) if each != step]


def _and_half_the_logits(step: StepPlan) -> Iterator[StepPlan]:
    yield step
    if (half := step.head_chunk_tokens // 2) >= _DECENT_MICRO_BATCH // 2:
        yield replace(step, head_chunk_tokens=half)


def _power_of_two(near: float) -> int:
    return 2 ** round(math.log2(near))


def _halving(memory: TrainingMemory, workload: Workload, tokens: int) -> Iterator[StepPlan]:
    """Plans with micro-batches of `tokens`, then half as many, and so on. Each also comes tiled, if rows are longer."""
    layers = len(memory.units.layers)
    flops = 6 * memory.layer.active_parameters * layers * workload.tokens_per_step * workload.steps
    tokens = max(tokens, _SMALLEST_MICRO_BATCH)
    while tokens >= _SMALLEST_MICRO_BATCH:
        step = StepPlan(
            micro_batch_tokens=min(tokens, max(workload.tokens_per_step, _SMALLEST_MICRO_BATCH)),
            head_chunk_tokens=min(tokens // 2, 8192),
            compiled=workload.can_compile and flops >= _FLOPS_WORTH_COMPILING,
        )
        yield step
        if workload.longest_row > tokens and memory.can_tile:
            yield replace(step, tile_tokens=tokens)
        tokens //= 2


def _with_groups(memory: TrainingMemory, workload: Workload, budget: int) -> Iterator[StepPlan]:
    """As `_halving`, with experts that travel in groups."""
    count, an_expert = memory.sparsest.expert_count, memory.sparsest.expert_group([0]).parameters
    # Tiles would split the layer's call to its experts.
    for step in (each for each in _halving(memory, workload, _LARGEST_WITH_GROUPS) if not each.tile_tokens):
        tokens = 2 * step.head_chunk_tokens  # what the micro-batch would be in a large step
        most = min(_LARGEST_GROUP, _GROUP_PARAMETERS_A_TOKEN * tokens) // an_expert
        # Equal groups share one compiled graph.
        size = max(size for size in range(1, max(1, min(most, count)) + 1) if count % size == 0)
        routed = workload.tokens_per_step
        if memory.has_adapter:  # see `Step`: the gradients of whole experts cannot wait for another trip
            room = _SHARE_FOR_ROUTED_TOKENS * budget if tokens > _SMALLEST_MICRO_BATCH else 0
            trips = math.ceil(memory.routed_bytes(routed) / max(room, memory.routed_bytes(tokens)))
            routed = math.ceil(routed / trips)
        yield replace(step, expert_group=size, routed_tokens=routed)
