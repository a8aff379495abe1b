"""The planner's times, against the benchmarks' recorded ones. Nothing here is timed."""

import dataclasses
import functools
import json
import statistics

import pytest
import torch

from benchmarks.record import RESULTS
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.planning.plan import Plan
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Generation, Workload
from megatune_engine.spec import Lora
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.cards import card_named
from megatune_engine.system.machine import Machine
from megatune_engine.system.rates import Rates
from testkit.shapes import RECENT_MODELS, large_shape, recent_shape, shape

GB = 10**9
EVEN, RAGGED = {"mean_row": 2048}, {"mean_row": 1000, "trained_share": 2 / 3}
LENGTHS, TRAINED = zip(*json.loads((RESULTS.parent / "chat_lengths.json").read_text())["rows"], strict=True)
CHAT = {"mean_row": round(statistics.mean(LENGTHS)), "trained_share": sum(TRAINED) / sum(LENGTHS)}
WITH_EXPERTS = Lora(rank=8, experts=True)
SEVEN_B = functools.partial(shape, "7b")
# Each run's file, its name, its config from its depth, its adapter, and its rows.
RUNS = [
    *(
        ("7b", name, SEVEN_B, None, EVEN)
        for name in ("65,536 tokens in 24 GB", "65,536 tokens", "16,384 tokens")
    ),
    ("7b", "65,536 tokens, ragged", SEVEN_B, None, CHAT),
    ("131k", "one row of 131,072 tokens", SEVEN_B, None, {"longest_row": 2**17}),
    ("service-speed", "bare engine", functools.partial(shape, "3b"), None, EVEN),
    *(
        (size, name, functools.partial(shape, size), None, EVEN)
        for size in ("72b", "120b")
        for name in ("2 layers", "4 layers")
    ),
    ("lora", "65,536 tokens", functools.partial(shape, "32b"), Lora(), EVEN),
    ("experts", "65,536 tokens", functools.partial(shape, "30b-a3b"), None, EVEN),
    ("rlhf-7b", "supervised", SEVEN_B, None, {"mean_row": 1536, "trained_share": 0.5}),
    *(
        (file, name, SEVEN_B, None, RAGGED)
        for file in ("families", "families-h200")
        for name in ("7b-chat", "7b-16384", "7b-65536")
    ),
    *(
        (
            "families",
            name + way,
            functools.partial(recent_shape, name),
            Lora() if name.endswith(("235b", "120b")) else None,
            RAGGED,
        )
        for name in RECENT_MODELS
        for way in ("", "/uncompiled")
    ),
    *(
        ("gpt-oss-120b", name, functools.partial(large_shape, "gpt-oss-120b"), WITH_EXPERTS, EVEN)
        for name in ("65,536 tokens", "8,192 tokens")
    ),
    *(
        (
            "deepseek-v3",
            name,
            functools.partial(large_shape, "deepseek-v3", first_k_dense_replace=0),
            WITH_EXPERTS,
            EVEN,
        )
        for name in ("2 layers", "4 layers")
    ),
]


def recorded(file, name):
    """The run, and the machine that it ran on."""
    results = json.loads((RESULTS / f"{file}.json").read_text())
    run = functools.reduce(dict.get, name.split("/"), results["runs"])
    return run, machine(results["setting"]["gpu"].split()[1])


def machine(card, **changes):
    card = card_named(card)
    return dataclasses.replace(
        Machine(card.name, card.gigabytes * GB, 10**13, 10**14, 16, rates=card.rates), **changes
    )


@functools.cache
def seven_b():
    return build_skeleton(shape("7b"), torch.bfloat16)


def time_of(skeleton, on, **work):
    planner = Planner(skeleton, Workload(**{"longest_row": 2048, "steps": 1000} | work), on)
    return planner.time(planner.plan())


def estimate_over_measured(file, name, config, lora, rows):
    run, on = recorded(file, name)
    skeleton = with_packing(build_skeleton(config(run["layers"]), torch.bfloat16, lora=lora))
    workload = Workload(tokens_per_step=run["tokens_per_step"], steps=1000, **{"longest_row": 2048} | rows)
    plan = Plan(run["optimizer_state"], False, StepPlan(**run["plan"]), {}, {}, {})
    return Planner(skeleton, workload, on).time(plan).step_seconds / statistics.mean(run["step_seconds"])


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run[0]}: {run[1]}")
def test_a_step_is_estimated_within_30_percent_of_the_recorded_one(run):
    assert 0.7 < estimate_over_measured(*run) < 1.3


def test_so_is_a_tiled_row_and_what_keeping_its_attention_saves():
    run, on = recorded("524k", "one row of 524,288 tokens")
    planner = Planner(seven_b(), Workload(tokens_per_step=2**19, longest_row=2**19, steps=1000), on)
    keeping, recomputing = (
        planner.time(Plan("compact", False, StepPlan(**run["plan"] | change), {}, {}, {})).step_seconds
        for change in ({}, {"attention_bytes": 0})
    )
    assert keeping == pytest.approx(run["step_seconds"][0], rel=0.3)
    layers = run["plan"]["attention_bytes"] / (2**19 * 3584 * 2)
    a_layer = max(run["backward_seconds"]) - min(run["backward_seconds"])
    assert recomputing - keeping == pytest.approx(layers * a_layer, rel=0.3)


def rollout_work(reply_length):
    rollouts = Generation(prompts=16, prompt_length=140, replies=128, reply_length=reply_length)
    tokens = 128 * (140 + reply_length)
    return {
        "tokens_per_step": tokens,
        "mean_row": 400,
        "trained_share": 0.65,
        "gpu_between_steps": GB,
        "rollouts": rollouts,
    }


@pytest.mark.parametrize("name", ["grpo", "grpo_with_reference"])
def test_so_is_a_step_with_rollouts(name):
    run, on = recorded("rlhf-7b", name)
    time = time_of(seven_b(), on, scores_each_step=name != "grpo", **rollout_work(256))
    assert time.step_seconds == pytest.approx(sum(map(statistics.mean, run["seconds"].values())), rel=0.3)
    assert not time.warnings()


def test_rollouts_that_stream_layers_for_each_token_are_warned_of():
    time = time_of(seven_b(), machine("4090", gpu_bytes=12 * GB), **rollout_work(256))
    (warning,) = time.warnings()
    assert warning.startswith("Rollouts will be slow: ")
    assert "of 28 layers do not fit on the GPU, so each token waits for" in warning
    assert time.step_seconds > 60


def test_steps_that_mostly_wait_and_slow_sample_replies_are_warned_of():
    skeleton = build_skeleton(large_shape("llama-70b", 40), torch.bfloat16, lora=Lora())
    samples = Generation(prompts=3, prompt_length=100, replies=3, reply_length=256)
    slow_samples, waiting = time_of(
        skeleton, machine("4090"), tokens_per_step=256, longest_row=256, sample_replies=samples
    ).warnings()
    assert "Set eval_samples to 0" in slow_samples
    assert "is waiting for weights" in waiting
    assert not time_of(skeleton, machine("4090"), tokens_per_step=16_384).warnings()


def test_state_on_disk_is_named_as_the_cause():
    (warning,) = time_of(seven_b(), machine("H100", host_bytes=40 * GB), tokens_per_step=16_384).warnings()
    assert "its optimizer state, which is on disk" in warning


def test_a_workers_own_rates_come_before_the_table_and_an_assumed_card_is_named():
    unknown, own = (
        machine("4090", gpu_name="GPU", rates=rates) for rates in (None, Rates(7.5e13, 4.5e11, 1.2e10))
    )
    times = [time_of(seven_b(), each, tokens_per_step=65_536) for each in (machine("4090"), unknown, own)]
    assert [time.assumed_card for time in times] == [None, "RTX 4090", None]
    assert (
        times[0].step_seconds == times[1].step_seconds == pytest.approx(times[2].step_seconds / 2, rel=0.05)
    )


def test_the_whole_job_counts_its_steps_and_its_validation():
    plain, validated = (
        time_of(seven_b(), machine("H100"), tokens_per_step=65_536, scored_tokens=scored)
        for scored in (0, 65_536_000)
    )
    assert 1000 * plain.step_seconds < plain.total_seconds < 1000 * plain.step_seconds + 200
    assert validated.total_seconds == pytest.approx(1.28 * plain.total_seconds, rel=0.05)
