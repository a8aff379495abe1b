"""LoRA on packed models of 100B parameters and more, within 24 GB: `python -m benchmarks.large_models TABLE`.

`--tiny` tries a table on a CPU.
"""

import argparse
import dataclasses
import statistics
from typing import Any

import torch
from transformers import PreTrainedConfig

from benchmarks.record import Figures, Results, in_fresh_process
from benchmarks.rig import ROW, Rig, even_rows
from benchmarks.timeline import profile_step
from megatune_engine.data.examples import Row
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.planning.plan import Plan
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import Lora
from testkit.shapes import large_shape, training_flops
from testkit.tiny_models import tiny_config

CARD_BYTES = 24 * 10**9
LORA = Lora(rank=8, experts=True)
_SPARSE_DEPTHS = (2, 4)


def _shape(name: str, tiny: bool, layers: int | None = None, **changes: Any) -> PreTrainedConfig:
    config = large_shape(name, layers, **changes)
    if not tiny:
        return config
    depth = {"num_hidden_layers": layers or 6}
    return tiny_config(config.model_type, quantization_config=config.quantization_config, **depth | changes)


def gpt_oss(results: Results, tiny: bool) -> None:
    """The whole model, from a new adapter, on one batch again and again."""
    rig, tokens = Rig(_shape("gpt-oss-120b", tiny), lora=LORA, is_new_adapter=True), 128 if tiny else 65_536
    rig.learning_rate = 1e-4
    rig.prepare(tokens, gpu_bytes=CARD_BYTES)
    rows = even_rows(rig.config, tokens)
    figures = _measure(rig, [rows] * 6)
    results.add("65,536 tokens", figures | {"losses": [round(loss, 4) for loss in rig.losses]})
    results.add("profile", _profile(rig, rows))
    rig.prepare(tokens // 8, gpu_bytes=CARD_BYTES)
    results.add("8,192 tokens", _measure(rig, [even_rows(rig.config, tokens // 8)] * 4))


def deepseek(results: Results, tiny: bool) -> None:
    """Only layers with experts, at two depths. The projection times the three dense layers as if they had some."""
    config, tokens = _shape("deepseek-v3", tiny), 128 if tiny else 131_072
    seconds = []
    for layers in _SPARSE_DEPTHS:
        figures = in_fresh_process(_deepseek_at, tiny, layers, tokens, preload=["benchmarks.rig"])
        results.add(f"{layers} layers", figures)
        seconds.append(statistics.mean(figures["step_seconds"]))
    line = statistics.linear_regression(_SPARSE_DEPTHS, seconds)
    whole = line.intercept + line.slope * config.num_hidden_layers
    skeleton = build_skeleton(config, torch.bfloat16, lora=LORA)
    projection = {
        "step_seconds": round(whole, 1),
        "tflops": round(training_flops(skeleton, even_rows(config, tokens)) / whole / 1e12, 1),
        "tokens_per_second": round(tokens / whole),
    }
    results.add(f"{config.num_hidden_layers} layers, projected", projection)


def _deepseek_at(tiny: bool, layers: int, tokens: int) -> Figures:
    rig = Rig(_shape("deepseek-v3", tiny, layers, first_k_dense_replace=0), lora=LORA)
    machine = dataclasses.replace(rig.machine, gpu_bytes=rig.hold_to(CARD_BYTES), host_bytes=10**13)
    whole = with_packing(build_skeleton(_shape("deepseek-v3", tiny), rig.skeleton.model.dtype, lora=LORA))
    workload = Workload(tokens_per_step=tokens, longest_row=ROW, steps=10**6)
    rig.replan(_as_in_a_deep_model(Planner(whole, workload, machine).plan_for("full", on_disk=False)))
    steps = [even_rows(rig.config, tokens, seed=seed) for seed in range(5)]
    figures = _measure(rig, steps)
    return figures | {"profile": _profile(rig, steps[-1])}


def _as_in_a_deep_model(plan: Plan) -> Plan:
    """In the whole model nearly all activations spill to the host and no layer is cached, so none is here."""
    return dataclasses.replace(plan, step=dataclasses.replace(plan.step, activation_bytes=0, cached_units=0))


def _profile(rig: Rig, rows: list[Row]) -> Figures:
    return profile_step(lambda: rig.step(rows))[0] if rig.machine.has_gpu else {}


def _measure(rig: Rig, steps: list[list[Row]]) -> Figures:
    """`card_gb` is all that the card holds at the peak: what PyTorch has reserved, and CUDA's context."""
    rig.step(steps[0])
    rig.hold_to(CARD_BYTES)  # again, since the context has grown
    figures = rig.measure(steps[1:], warm_up=1)
    if not rig.machine.has_gpu:
        return figures
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    on_the_card = torch.cuda.max_memory_reserved() + context
    return figures | {"card_gb": round(on_the_card / 1e9, 1), "context_gb": round(context / 1e9, 2)}


TABLES = {"gpt-oss-120b": gpt_oss, "deepseek-v3": deepseek}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    TABLES[arguments.table](Results(arguments.table + "-tiny" * arguments.tiny), arguments.tiny)
