"""What to change in a job that does not fit. Nothing is suggested without planning the changed job first."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatune_engine.errors import CapacityError, ConfigError
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.planning.plan import Plan, Shortfall, missing_bytes, needs_in_words
from megatune_engine.planning.planner import Planner
from megatune_engine.spec import Lora
from megatune_engine.system.machine import Machine
from megatune_engine.system.streams import compute_dtype
from megatune_engine.training.prepare import skeleton_for
from megatune_engine.training.sizing import Sizing

_SHORTEST_ROW = 256

# Hyperparameters, by the names that a job gives them. `lora` is `True` for its defaults.
Changes = dict[str, Any]


class Advice(NamedTuple):
    options: list[Changes]  # each makes the job fit
    # If there are none: the changes that ask for the least, and what is still too small with them.
    least: Changes
    shortfalls: list[Shortfall]


def plan_or_advise(sizing: Sizing, machine: Machine) -> tuple[Planner, Plan]:
    planner = sizing.planner(machine)
    try:
        return planner, planner.plan()
    except CapacityError as refusal:
        advisor = Advisor(sizing, machine)
        raise CapacityError(f"{refusal} {advisor.put_in_words(advisor.advise())}") from None


@dataclass(frozen=True, eq=False)
class Advisor:
    """A *remedy* is one thing to give up, as a list of ever stronger changes: `batch_size` 16, then 8, then 4."""

    sizing: Sizing
    machine: Machine

    def advise(self) -> Advice:
        """Every single change that would do. Failing that, the mildest combination."""
        smaller_weights = list(self._smaller_weights())
        remedies = [remedy for remedy in self._remedies(smaller_weights) if remedy]
        # A remedy's last change needs the least memory, so if that does not fit, none does. Smaller weights are the
        # exception, since decoding packed weights takes GPU memory. All of those must be tried.
        singles = []
        for remedy in remedies:
            is_worth_trying = remedy is smaller_weights or self._fits(remedy[-1])
            if is_worth_trying and (mildest := next(filter(self._fits, remedy), None)):
                singles.append(mildest)
        if singles:
            return Advice(singles, {}, [])

        # Every other remedy at its strongest, beside each choice of weights.
        strongest = [
            [weights if remedy is smaller_weights else remedy[-1] for remedy in remedies]
            for weights in ({}, *smaller_weights)
        ]
        for changes in reversed(strongest):
            if self._fits(_joined(changes)):
                return Advice([self._softened(changes, remedies)], {}, [])
        return self._least(min(strongest, key=lambda each: missing_bytes(self._shortfalls(_joined(each)))))

    def _softened(self, changes: list[Changes], remedies: list[list[Changes]]) -> Changes:
        """`changes` fit, and have an entry for each remedy. Each becomes the mildest that fits, costliest first."""
        changes = list(changes)
        for index in reversed(range(len(remedies))):
            others = _joined(changes[:index] + changes[index + 1 :])
            changes[index] = next(change for change in ({}, *remedies[index]) if self._fits(others | change))
        return _joined(changes)

    def put_in_words(self, advice: Advice) -> str:
        if advice.options:
            return f"Try {'; or '.join(map(self._describe, advice.options))}."
        changes = f", with {self._describe(advice.least)}," if advice.least else ""
        needs = needs_in_words(advice.shortfalls)
        return f"It needs a larger machine: at the least{changes} it takes {needs}."

    def _least(self, changes: list[Changes]) -> Advice:
        """For a job that fits under no changes. Those that do not reduce its shortfalls are left out."""
        shortfalls = self._shortfalls(_joined(changes))
        for change in reversed(changes):
            others = [each for each in changes if each is not change]
            if self._shortfalls(_joined(others)) == shortfalls:
                changes = others
        return Advice([], _joined(changes), shortfalls)

    def _shortfalls(self, changes: Changes) -> list[Shortfall]:
        return self._changed(changes).planner(self.machine).least_needs()[1]

    def _remedies(self, smaller_weights: list[Changes]) -> Iterator[list[Changes]]:
        """Those that cost the user least come first. One that does not apply to the job is empty."""
        settings, skeleton = self.sizing.inputs.hyperparameters, self.sizing.inputs.skeleton
        yield [{"optimizer_state": "auto"}] if settings.optimizer_state else []
        yield [{"resumable": False}] if settings.resumable else []
        yield [{"lora.merge": False}] if settings.lora and settings.lora.merge else []
        yield [{"batch_size": size} for size in _powers_of_two_below(self._batch_size, 1)]
        can_drop_experts = settings.lora and settings.lora.experts and not skeleton.adapter
        yield [{"lora.experts": False}] if can_drop_experts else []
        yield smaller_weights
        shortest = max(_SHORTEST_ROW, self.sizing.data.long_prompt + 1)  # or else rows would be dropped
        yield [{"max_seq_len": size} for size in _powers_of_two_below(self.sizing.data.longest_row, shortest)]

    def _smaller_weights(self) -> Iterator[Changes]:
        """LoRA if the job has none, and then each base precision that makes the weights smaller still."""
        skeleton = self.sizing.inputs.skeleton
        first: Changes = {} if skeleton.lora else {"lora": True}
        try:
            size = self._weight_bytes(first)
        except ConfigError:  # LoRA cannot adapt this model
            return
        yield from [first] if first else []
        precisions = ["bf16", "auto", "fp8", "nf4"]
        for precision in precisions[precisions.index((skeleton.lora or Lora()).base_precision) + 1 :]:
            changes = first | {"lora.base_precision": precision}
            if (smaller := self._weight_bytes(changes)) < size:
                size = smaller
                yield changes

    def _weight_bytes(self, changes: Changes) -> int:
        specs = self._changed(changes).inputs.skeleton.tensors.values()
        return sum(spec.stored_shape.numel() * spec.stored_dtype.itemsize for spec in specs)

    @property
    def _batch_size(self) -> int:
        if tokens := self.sizing.tokens_per_step:
            return math.ceil(tokens / self.sizing.data.longest_example)
        return self.sizing.inputs.hyperparameters.batch_size

    def _fits(self, changes: Changes) -> bool:
        return self._changed(changes).planner(self.machine).fitting_plan() is not None

    def _changed(self, changes: Changes) -> Sizing:
        sizing, skeleton = self.sizing, self.sizing.inputs.skeleton
        of_lora = {
            name.removeprefix("lora."): value for name, value in changes.items() if name.startswith("lora.")
        }
        own: Changes = {
            name: None if value == "auto" else value for name, value in changes.items() if "lora" not in name
        }
        if of_lora or "lora" in changes:
            own["lora"] = lora = dataclasses.replace(skeleton.lora or self._new_lora, **of_lora)
            if not skeleton.lora or lora.experts != skeleton.lora.experts:
                skeleton = self._rebuilt
            assert skeleton.lora
            if lora.base_precision != skeleton.lora.base_precision:
                repacked = dataclasses.replace(skeleton.lora, base_precision=lora.base_precision)
                skeleton = with_packing(dataclasses.replace(skeleton, lora=repacked))
        if "batch_size" in changes or "max_seq_len" in changes:
            own = {"batch_size": self._batch_size} | own
            data = sizing.data.cut_to(changes.get("max_seq_len", sizing.data.longest_row))
            sizing = dataclasses.replace(sizing, data=data, tokens_per_step=None)
        settings = dataclasses.replace(sizing.inputs.hyperparameters, **own)
        inputs = dataclasses.replace(sizing.inputs, skeleton=skeleton, hyperparameters=settings)
        return dataclasses.replace(sizing, inputs=inputs)

    @property
    def _new_lora(self) -> Lora:
        adapter = self.sizing.inputs.skeleton.adapter
        return Lora(rank=adapter.lora.rank) if adapter else Lora()

    @functools.cached_property
    def _rebuilt(self) -> Skeleton:
        """The skeleton with a new adapter if the job has none, and otherwise with its adapter less the experts."""
        sizing, skeleton = self.sizing, self.sizing.inputs.skeleton
        lora = dataclasses.replace(skeleton.lora, experts=False) if skeleton.lora else self._new_lora
        dtype = compute_dtype(on_gpu=self.machine.has_gpu)
        return skeleton_for(sizing.files, sizing.method, lora, dtype, skeleton.token_ids)

    def _describe(self, changes: Changes) -> str:
        step = {name: value for name, value in changes.items() if name in ("batch_size", "max_seq_len")}
        others = {name: value for name, value in changes.items() if name not in step}
        parts = [name if value is True else f"{name} {json.dumps(value)}" for name, value in others.items()]
        if step:
            settings = " and ".join(f"{name} {value}" for name, value in step.items())
            parts.append(f"{settings} ({self._changed(step).workload.tokens_per_step} tokens a step)")
        return " and ".join(parts) if len(parts) < 3 else f"{', '.join(parts[:-1])}, and {parts[-1]}"


def _joined(changes: Sequence[Changes]) -> Changes:
    return {name: value for each in changes for name, value in each.items()}


def _powers_of_two_below(limit: int, least: int) -> list[int]:
    return [2**power for power in reversed(range((limit - 1).bit_length())) if 2**power >= least]
