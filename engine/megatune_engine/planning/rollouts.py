"""What a method that samples its own rows needs of a machine, beyond training on them."""

import dataclasses
import math
from collections.abc import Sequence

from megatune_engine.generation.inference_memory import CPU_WORKING_BYTES, InferenceMemory
from megatune_engine.generation.placement import USABLE_SHARE, Placement, weight_bytes
from megatune_engine.planning.workload import Generation, PlanningInputs, Workload
from megatune_engine.store.units import Units, group_into_units


def with_rollouts(
    workload: Workload,
    inputs: PlanningInputs,
    graders: Sequence[Units],
    *,
    group_size: int,
    max_new_tokens: int,
    max_turns: int,
) -> Workload:
    """Add the sampled replies to `workload`, which counts the prompts alone.

    Generation and `graders` take turns with training on the GPU, so the plan holds only the least that they can run in.

    A step is sized as if each turn's tool results were as long as a reply, but one row may reach `max_seq_len`.
    """
    settings, units = inputs.hyperparameters, group_into_units(inputs.skeleton)
    prompt, limit = workload.longest_row, max(settings.max_seq_len, workload.longest_row)
    added = (2 * max_turns - 1) * max_new_tokens
    after_prompt = min(added, limit - prompt)
    sampled = math.ceil(after_prompt * max_turns / (2 * max_turns - 1))
    tokens = workload.tokens_per_step + settings.batch_size * added
    # The last turn reads all that came before it.
    last_prompt, last_reply = (prompt, sampled) if max_turns == 1 else (limit - 1, 1)
    memory = InferenceMemory.of(inputs.skeleton.model.config, units.dtype.itemsize)
    one_reply = memory.generating(prompts=1, prompt_length=last_prompt, replies=1, reply_length=last_reply)
    on_gpu = max([_streaming_bytes(units) + one_reply, *map(_streaming_bytes, graders)])
    typical_prompt = min(workload.typical_row, prompt)
    rollouts = Generation(
        prompts=settings.batch_size,
        prompt_length=typical_prompt,
        replies=settings.batch_size * group_size,
        reply_length=sampled,
    )
    # The CPU is the one device that computes in fp32, and its cache is in host memory.
    on_host = max(one_reply, CPU_WORKING_BYTES) if units.dtype.itemsize == 4 else 0
    return dataclasses.replace(
        workload,
        tokens_per_step=group_size * min(tokens, settings.batch_size * (prompt + after_prompt)),
        longest_row=last_prompt + last_reply,
        host_extras=workload.host_extras | {"generation": on_host},
        gpu_between_steps=math.ceil(on_gpu / USABLE_SHARE),
        mean_tokens=group_size * (workload.typical_tokens + settings.batch_size * after_prompt),
        mean_row=typical_prompt + after_prompt,
        trained_share=sampled / (typical_prompt + after_prompt),
        scored_tokens=0,
        rollouts=rollouts,
        sample_replies=None,
    )


def _streaming_bytes(units: Units) -> int:
    return weight_bytes(units, Placement(streamed_layers=tuple(range(len(units.layers)))))
