"""MegaTune beside DeepSpeed ZeRO-3 and plain resident PyTorch, on one card: `python -m benchmarks.peers`.

The peers need `pip install deepspeed liger-kernel`. The model has the 7B shape's layers, as many as ZeRO-3 fits
into 128 GiB of RAM. All trainers keep fp32 weights and moments, clip, and take the same rows.
`--tiny` tries it on a CPU.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from benchmarks.record import Figures, Results, in_fresh_process
from benchmarks.rig import DEVICE, Rig, even_rows, time_steps
from benchmarks.speed import LARGE_STEP, SMALL_STEP
from megatune_engine.data.examples import Row
from megatune_engine.models.skeleton import build_skeleton
from testkit.shapes import shape

Step = Callable[[Sequence[Row]], None]
BySize = dict[int, Figures]

_LAYERS, _WARM_UP, _TIMED = 12, 2, 3
_RESIDENT_ROWS = 4  # in a micro-batch
_ADAMW = {"lr": 1e-5, "weight_decay": 0.0}


def megatune(config: PreTrainedConfig, sizes: Sequence[int], cache: bool) -> BySize:
    rig = Rig(config, compiled=DEVICE.type == "cuda")
    return {size: rig.measure_even(size, warm_up=_WARM_UP, timed=_TIMED, cache=cache) for size in sizes}


def zero_3(config: PreTrainedConfig, sizes: Sequence[int]) -> BySize:
    """A step is one micro-batch, since ZeRO-3 moves every weight and gradient again for each."""
    import deepspeed

    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    offload = {"device": "cpu", "pin_memory": DEVICE.type == "cuda"}
    a_layer = 3 * config.hidden_size * config.intermediate_size
    settings = {
        "train_micro_batch_size_per_gpu": 1,  # only counts samples
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": _ADAMW},
        "zero_optimization": {
            "stage": 3,
            "offload_param": offload,
            "offload_optimizer": offload,
            "overlap_comm": True,
            "reduce_bucket_size": a_layer,
            "stage3_prefetch_bucket_size": 2 * a_layer,
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        deepspeed.init_distributed(
            init_method=f"file://{folder}/group", rank=0, world_size=1, auto_mpi_discovery=False
        )
        model = _tuned_model(config, torch.bfloat16, checkpointing=True)
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]

        def step(rows: Sequence[Row]) -> None:
            engine.backward(_loss(engine, rows))
            engine.step()

        return _measure(step, config, sizes)


def resident(config: PreTrainedConfig, sizes: Sequence[int], checkpointing: bool) -> BySize:
    model = _tuned_model(config, torch.float32, checkpointing)
    adamw = torch.optim.AdamW(model.parameters(), fused=True, **_ADAMW)

    def step(rows: Sequence[Row]) -> None:
        for start in range(0, len(rows), _RESIDENT_ROWS):
            batch = rows[start : start + _RESIDENT_ROWS]
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = _loss(model, batch) * len(batch) / len(rows)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()

    try:
        return _measure(step, config, sizes)
    except torch.OutOfMemoryError:
        return {size: {"failed": "It does not fit on the GPU."} for size in sizes}


def _tuned_model(config: PreTrainedConfig, dtype: torch.dtype, checkpointing: bool) -> PreTrainedModel:
    if DEVICE.type == "cuda":
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2()
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model


def _loss(model: torch.nn.Module, rows: Sequence[Row]) -> torch.Tensor:
    tokens = torch.from_numpy(np.stack([row.tokens for row in rows])).to(DEVICE, torch.long)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _measure(step: Step, config: PreTrainedConfig, sizes: Sequence[int]) -> BySize:
    def whole_step(rows: Sequence[Row]) -> None:
        step(rows)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    skeleton, seeds = build_skeleton(config, torch.bfloat16), range(_WARM_UP + _TIMED)
    return {
        size: time_steps(whole_step, skeleton, [even_rows(config, size, seed=n) for n in seeds], _WARM_UP)
        for size in sizes
    }


TRAINERS: dict[str, Callable[[PreTrainedConfig, Sequence[int]], BySize]] = {
    "zero-3": zero_3,
    "megatune": partial(megatune, cache=True),
    "megatune-uncached": partial(megatune, cache=False),
    "resident": partial(resident, checkpointing=False),
    "resident-checkpointing": partial(resident, checkpointing=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    config, sizes = (
        (shape("tiny"), [32, 64]) if options.tiny else (shape("7b", _LAYERS), [SMALL_STEP, LARGE_STEP])
    )
    results = Results(
        "peers" + "-tiny" * options.tiny, ("torch", "transformers", "deepspeed", "liger-kernel")
    )
    for name in options.only:
        for size, figures in in_fresh_process(TRAINERS[name], config, sizes).items():
            results.add(f"{name}, {size:,} tokens", figures)


if __name__ == "__main__":
    main()
