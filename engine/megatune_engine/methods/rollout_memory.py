"""What reinforcement needs of a machine beyond supervised training, for the planner."""

import dataclasses

from megatune_engine.generation.inference_memory import InferenceMemory
from megatune_engine.generation.loan import CPU_WORKING_BYTES
from megatune_engine.graders.classifier import classifier_bytes
from megatune_engine.methods.base import PlanningInputs
from megatune_engine.planning.workload import Workload
from megatune_engine.store.units import group_into_units


def with_rollouts(workload: Workload, needs: PlanningInputs) -> Workload:
    """`workload` counts the prompts alone. Generation takes turns with training, so only its least counts."""
    settings, units = needs.hyperparameters, group_into_units(needs.skeleton)
    longest_row = min(
        workload.longest_row + settings.max_new_tokens, max(settings.max_seq_len, workload.longest_row)
    )
    tokens = workload.tokens_per_step + settings.batch_size * settings.max_new_tokens
    one_reply = InferenceMemory.of(needs.skeleton.model.config, units.dtype.itemsize).generating(
        prompts=1,
        prompt_length=workload.longest_row,
        replies=1,
        reply_length=longest_row - workload.longest_row,
    )
    resident = sum(unit.bytes for unit in {units.root, units.embedding, units.head})
    trained = sum(block.bytes for unit in units.in_order for block in unit.trained_blocks)
    extras = {
        "reference weights": trained if settings.beta else 0,
        "reward models": sum(classifier_bytes(source, units.dtype) for source in needs.grader_models),
        # The CPU is the one device that computes in fp32, and its cache is in host memory.
        "generation": max(one_reply, CPU_WORKING_BYTES) if units.dtype.itemsize == 4 else 0,
    }
    return dataclasses.replace(
        workload,
        tokens_per_step=settings.group_size * min(tokens, settings.batch_size * longest_row),
        longest_row=longest_row,
        host_extras=workload.host_extras | extras,
        gpu_between_steps=resident + 2 * max(unit.bytes for unit in units.layers) + one_reply,
    )
