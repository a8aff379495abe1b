"""How long a planned job takes on a machine, and warnings about work that would mostly wait."""

import dataclasses
import math
from typing import NamedTuple

from megatune_engine.errors import CapacityError
from megatune_engine.generation.inference_memory import InferenceMemory
from megatune_engine.generation.placement import USABLE_SHARE, Placement, place_on_cpu, place_on_gpu
from megatune_engine.planning.plan import Plan
from megatune_engine.planning.step_time import StepTime
from megatune_engine.planning.training_memory import TrainingMemory
from megatune_engine.planning.workload import Generation, Workload
from megatune_engine.store.units import Unit
from megatune_engine.system.cards import TYPICAL_CPU, card_of_size
from megatune_engine.system.machine import Machine
from megatune_engine.system.wording import duration, gigabytes

_SECONDS_A_LAYER = 3e-4  # of one generated token, apart from reading weights
_SECONDS_TO_START, _SECONDS_TO_COMPILE = 10, 50
_LOADED_BYTES, _SAVED_BYTES = 1e9, 5e8  # per second
# Work gets a warning if it takes this many times as long as its computation, and waits this many seconds in all.
_SLOWDOWN, _NOTICEABLE_SECONDS = 3, 600


class _GenerationTime(NamedTuple):
    seconds: float
    fetching_seconds: float
    streamed_layers: int
    fetched_bytes: int  # for each token


class JobTime:
    def __init__(self, memory: TrainingMemory, workload: Workload, machine: Machine, plan: Plan) -> None:
        self._memory, self._machine, self._plan = memory, machine, plan
        self._workload = dataclasses.replace(workload, tokens_per_step=workload.typical_tokens)
        card = card_of_size(machine.gpu_bytes) if machine.has_gpu else None
        self._rates = machine.rates or (card.rates if card else TYPICAL_CPU)
        self.assumed_card = card.name if card and not machine.rates else None
        self._step = StepTime(memory, self._workload, machine.cores, self._rates, on_disk=plan.state_on_disk)
        self._rollouts, self._samples = map(self._generating, (workload.rollouts, workload.sample_replies))

    @property
    def step_seconds(self) -> float:
        scoring = self._step.scoring_seconds(self._plan.step) if self._workload.scores_each_step else 0
        return self._step.seconds(self._plan.step) + scoring + self._rollouts.seconds

    @property
    def total_seconds(self) -> float:
        """From loading the weights to the last checkpoint. A download comes on top."""
        workload, plan = self._workload, self._plan
        starting = (
            _SECONDS_TO_START
            + _SECONDS_TO_COMPILE * plan.step.compiled
            + self._memory.file_bytes / _LOADED_BYTES
        )
        scoring = self._step.scoring_seconds(plan.step) * workload.scored_tokens / workload.tokens_per_step
        saving = plan.disk.get("model", 0) / _SAVED_BYTES
        return starting + workload.steps * self.step_seconds + scoring + 2 * self._samples.seconds + saving

    def warnings(self) -> list[str]:
        found, steps, plan = [], self._workload.steps, self._plan
        if _mostly_waits(self._rollouts.seconds, self._rollouts.fetching_seconds, steps):
            found.append(
                f"Rollouts will be slow: {self._streaming(self._rollouts)}, and a step's take about "
                f"{duration(self._rollouts.seconds)}. Lower max_new_tokens, or use a GPU that holds the model."
            )
        if _mostly_waits(self._samples.seconds, self._samples.fetching_seconds, 2):
            found.append(
                f"Sample replies will take about {duration(self._samples.seconds)}, before training and again after "
                f"it: {self._streaming(self._samples)}. Set eval_samples to 0 to leave them out."
            )
        seconds, computing = self._step.seconds(plan.step), self._step.computing_seconds(plan.step)
        if _mostly_waits(seconds, seconds - computing, steps):
            cause = (
                "its optimizer state, which is on disk" if plan.state_on_disk else "weights and their update"
            )
            found.append(
                f"A step of {self._workload.tokens_per_step:,} tokens will take about {duration(seconds)}, of which "
                f"{1 - computing / seconds:.0%} is waiting for {cause}. A larger batch_size would cost little more."
            )
        return found

    def _streaming(self, time: _GenerationTime) -> str:
        return (
            f"{time.streamed_layers} of {len(self._memory.units.layers)} layers do not fit on the GPU, so each token "
            f"waits for {gigabytes(time.fetched_bytes)} of weights"
        )

    def _generating(self, work: Generation | None) -> _GenerationTime:
        """As if every reply ran to its limit."""
        units, rates = self._memory.units, self._rates
        if work is None or (placed := self._place(work)) is None:
            return _GenerationTime(0, 0, 0, 0)
        placement, wanted, cache_bytes = placed
        batches = math.ceil(wanted / placement.working_bytes)

        def used(unit: Unit) -> float:
            """The share of its weights that a batch reads."""
            if not unit.expert_count:
                return 1.0
            chosen = 1 - (1 - self._memory.top_k / unit.expert_count) ** (work.replies / batches)
            return chosen + (1 - chosen) * unit.without_experts.parameters / unit.parameters

        streamed = [units.layers[index] for index in placement.streamed_layers]
        fetched = sum(used(unit) * unit.bytes for unit in streamed)
        read = (
            sum(used(unit) * unit.decoded_bytes for unit in (*units.layers, units.head))
            + cache_bytes / batches
        )
        on_demand = placement.on_demand(units)
        for index in placement.fed_layers:
            layer = units.layers[index]
            read += 1.5 * (used(layer) if index in on_demand else 1) * layer.unpacked_bytes
        computing = _SECONDS_A_LAYER * len(units.layers) + read / rates.memory_bytes
        tokens = work.prompts * work.prompt_length + work.replies * work.reply_length
        products = 2 * self._memory.layer.active_parameters * len(units.layers) * tokens / rates.flops
        passes = batches * work.reply_length
        loading = units.bytes / rates.bus_bytes if self._machine.has_gpu else 0
        fetching = passes * fetched / rates.bus_bytes
        seconds = loading + products + max(passes * computing, fetching)
        return _GenerationTime(seconds, max(0, fetching - passes * computing), len(streamed), int(fetched))

    def _place(self, work: Generation) -> tuple[Placement, int, int] | None:
        """The placement, the bytes to run all of `work` at once, and its cache's. None if no reply fits."""
        units = self._memory.units
        memory = InferenceMemory.of(self._memory.config, units.dtype.itemsize)
        layers = range(len(units.layers))
        wanted = memory.generating(**dataclasses.asdict(work))
        least = memory.generating(**dataclasses.asdict(work) | {"prompts": 1, "replies": 1})
        cache_bytes = memory.cache(work.replies, work.prompt_length + work.reply_length)
        if not self._machine.has_gpu:
            return place_on_cpu(units, layers, least), wanted, cache_bytes
        try:
            budget = int(self._machine.gpu_bytes * USABLE_SHARE)
            placement = place_on_gpu(
                units, layers, least=least, wanted=wanted, budget=budget, replies=work.replies
            )
            return placement, wanted, cache_bytes
        except CapacityError:
            return None


def _mostly_waits(seconds: float, waiting: float, times: int) -> bool:
    return seconds > _SLOWDOWN * (seconds - waiting) and waiting * times > _NOTICEABLE_SECONDS
