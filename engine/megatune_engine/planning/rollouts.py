"""What a method that samples its own rows needs of a machine, beyond training on them."""

import dataclasses
import math

from megatune_engine.generation.inference_memory import CPU_WORKING_BYTES, InferenceMemory
from megatune_engine.generation.placement import USABLE_SHARE, Placement, weight_bytes
from megatune_engine.planning.workload import Generation, PlanningInputs, Workload
from megatune_engine.store.units import group_into_units


def with_rollouts(
    workload: Workload, inputs: PlanningInputs, *, group_size: int, max_new_tokens: int
) -> Workload:
    """`workload` counts the prompts alone. Generation takes turns with training, so only its least counts."""
    settings, units = inputs.hyperparameters, group_into_units(inputs.skeleton)
    longest_row = min(workload.longest_row + max_new_tokens, max(settings.max_seq_len, workload.longest_row))
    tokens = workload.tokens_per_step + settings.batch_size * max_new_tokens
    memory = InferenceMemory.of(inputs.skeleton.model.config, units.dtype.itemsize)
    prompt, reply = workload.longest_row, longest_row - workload.longest_row
    one_reply = memory.generating(prompts=1, prompt_length=prompt, replies=1, reply_length=reply)
    weights = weight_bytes(units, Placement(streamed_layers=tuple(range(len(units.layers)))))
    typical_prompt = min(workload.typical_row, prompt)
    rollouts = Generation(
        prompts=settings.batch_size,
        prompt_length=typical_prompt,
        replies=settings.batch_size * group_size,
        reply_length=reply,
    )
    # The CPU is the one device that computes in fp32, and its cache is in host memory.
    on_host = max(one_reply, CPU_WORKING_BYTES) if units.dtype.itemsize == 4 else 0
    return dataclasses.replace(
        workload,
        tokens_per_step=group_size * min(tokens, settings.batch_size * longest_row),
        longest_row=longest_row,
        host_extras=workload.host_extras | {"generation": on_host},
        gpu_between_steps=math.ceil((weights + one_reply) / USABLE_SHARE),
        mean_tokens=group_size * (workload.typical_tokens + settings.batch_size * reply),
        mean_row=typical_prompt + reply,
        trained_share=reply / (typical_prompt + reply),
        scored_tokens=0,
        rollouts=rollouts,
        sample_replies=None,
    )
