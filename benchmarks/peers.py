"""MegaTune beside DeepSpeed ZeRO-3, RoundPipe and resident PyTorch, on one card: `python -m benchmarks.peers`.

The peers need `pip install deepspeed roundpipe liger-kernel`. The model has the 7B shape's layers, as many as ZeRO-3
fits into 128 GiB of RAM. All trainers keep fp32 weights and moments and take the same rows, and all but RoundPipe clip.
`--tiny` tries it quickly, and on a CPU too, except for RoundPipe.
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
from benchmarks.rig import DEVICE, ROW, Rig, even_rows, time_steps, wait_for_gpu
from benchmarks.speed import LARGE_STEP, SMALL_STEP
from megatune_engine.data.examples import Row
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.system.machine import Machine
from testkit.shapes import shape

Step = Callable[[Sequence[Row]], None]
Runs = dict[str, Figures]
Trainer = Callable[[str, PreTrainedConfig, Sequence[int]], Runs]

_LAYERS, _WARM_UP, _TIMED = 12, 2, 3
_MICRO_BATCH_ROWS = 8
_ROOM_FOR_RESIDENT_ROWS = 100 * 10**9  # a smaller card takes half as many
_SMALL_CARD = 24 * 10**9
_ADAMW = {"lr": 1e-5, "weight_decay": 0.0}


def megatune(name: str, config: PreTrainedConfig, sizes: Sequence[int]) -> Runs:
    rig = Rig(config, compiled=DEVICE.type == "cuda")
    return {
        _title(card, size): rig.measure_even(size, warm_up=_WARM_UP, timed=_TIMED, gpu_bytes=gpu_bytes)
        for card, gpu_bytes in ((name, None), (f"{name} in 24 GB", _SMALL_CARD))
        for size in sizes
    }


def zero_3(name: str, config: PreTrainedConfig, sizes: Sequence[int]) -> Runs:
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
            wait_for_gpu()

        return _measure(name, step, config, sizes)


def round_pipe(name: str, config: PreTrainedConfig, sizes: Sequence[int]) -> Runs:
    """By default it hides its update behind the next step, which therefore runs on weights that are one step stale."""
    from benchmarks.roundpipe_trainer import RoundPipeTrainer

    trainer = RoundPipeTrainer(_tuned_model(config, torch.bfloat16, checkpointing=False).cpu(), _ADAMW)
    torch.cuda.empty_cache()

    def step(rows: Sequence[Row], stale: bool) -> None:
        micro_batches = max(2, len(rows) // _MICRO_BATCH_ROWS)  # it needs two to overlap its transfers
        trainer.step(_tokens(rows), micro_batches=micro_batches, stale=stale)

    runs = _measure(name, partial(step, stale=False), config, sizes)
    return runs | _measure(f"{name} with stale weights", partial(step, stale=True), config, sizes)


def resident(name: str, config: PreTrainedConfig, sizes: Sequence[int], checkpointing: bool) -> Runs:
    is_roomy = Machine.detect().gpu_bytes > _ROOM_FOR_RESIDENT_ROWS
    at_once = _MICRO_BATCH_ROWS if is_roomy else _MICRO_BATCH_ROWS // 2
    model = _tuned_model(config, torch.float32, checkpointing)
    adamw = torch.optim.AdamW(model.parameters(), fused=True, **_ADAMW)

    def step(rows: Sequence[Row]) -> None:
        for start in range(0, len(rows), at_once):
            batch = rows[start : start + at_once]
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = _loss(model, batch) * len(batch) / len(rows)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        wait_for_gpu()

    try:
        return _measure(name, step, config, sizes)
    except torch.OutOfMemoryError:
        return {_title(name, size): {"failed": "It does not fit on the GPU."} for size in sizes}


def _tuned_model(config: PreTrainedConfig, dtype: torch.dtype, checkpointing: bool) -> PreTrainedModel:
    if DEVICE.type == "cuda":
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2()
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    return model


def _tokens(rows: Sequence[Row]) -> torch.Tensor:
    return torch.from_numpy(np.stack([row.tokens for row in rows])).long()


def _loss(model: torch.nn.Module, rows: Sequence[Row]) -> torch.Tensor:
    tokens = _tokens(rows).to(DEVICE)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _measure(name: str, step: Step, config: PreTrainedConfig, sizes: Sequence[int]) -> Runs:
    skeleton, runs = build_skeleton(config, torch.bfloat16), {}
    for size in sizes:
        steps = [even_rows(config, size, min(ROW, size // 2), seed) for seed in range(_WARM_UP + _TIMED)]
        runs[_title(name, size)] = time_steps(step, skeleton, steps, _WARM_UP)
    return runs


def _title(name: str, size: int) -> str:
    return f"{name}, {size:,} tokens"


TRAINERS: dict[str, Trainer] = {
    "resident-checkpointing": partial(resident, checkpointing=True),
    "resident": partial(resident, checkpointing=False),
    "megatune": megatune,
    "zero-3": zero_3,
    "roundpipe": round_pipe,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=(), help="repeat just these")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    config = shape("tiny") if options.tiny else shape("7b", _LAYERS)
    sizes = [32, 64] if options.tiny else [SMALL_STEP, LARGE_STEP]
    packages = ("torch", "transformers", "deepspeed", "roundpipe", "liger-kernel")
    results = Results("peers" + "-tiny" * options.tiny, packages, update=bool(options.only))
    for name in options.only or TRAINERS:
        runs = in_fresh_process(TRAINERS[name], name, config, sizes, preload=["benchmarks.rig"])
        for title, figures in runs.items():
            results.add(title, figures)


if __name__ == "__main__":
    main()
