import functools

import pytest
import torch

from megatune_engine.errors import CapacityError
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import Lora
from megatune_engine.store.host_store import HostStore
from megatune_engine.system.machine import Machine
from testkit.shapes import shape
from testkit.tiny_models import tiny_config

GB = 10**9


@functools.cache
def skeleton(name, layers=None):
    return build_skeleton(shape(name, layers), torch.bfloat16)


def planner(name="7b", *, layers=None, gpu=80, host=130, disk=10_000, tokens=65_536, row=2048, **workload):
    machine = Machine("a GPU", gpu * GB, host * GB, disk * GB, cores=16)
    workload = Workload(tokens_per_step=tokens, longest_row=row, steps=1000, **workload)
    return Planner(skeleton(name, layers), workload, machine)


@pytest.mark.parametrize(
    ("name", "gpu", "host", "expected"),
    [
        ("7b", 80, 130, ("full", False)),
        ("7b", 80, 90, ("lean", False)),
        ("7b", 80, 70, ("compact", False)),
        ("7b", 80, 40, ("full", True)),
        ("120b", 141, 1500, ("lean", False)),
        ("120b", 141, 549, ("full", True)),  # 512 GiB
    ],
)
def test_auto_takes_the_most_exact_layout_that_fits_in_ram_and_then_the_disk(name, gpu, host, expected):
    plan = planner(name, gpu=gpu, host=host).plan()
    assert (plan.layout, plan.state_on_disk) == expected
    assert sum(plan.host.values()) <= host * GB
    assert sum(plan.gpu.values()) <= gpu * GB


@pytest.mark.parametrize(("layout", "size"), [("full", 14), ("lean", 10), ("compact", 8)])
def test_the_plan_counts_exactly_what_the_store_allocates(layout, size):
    small = build_skeleton(tiny_config(hidden_size=256), torch.bfloat16)
    workload = Workload(tokens_per_step=64, longest_row=64, steps=1, layout=layout)
    host = Planner(small, workload, Machine("a GPU", 80 * GB, 80 * GB, 80 * GB, 16)).plan().host
    allocated = sum(
        part.nbytes for arrays in HostStore(small, layout).arrays.values() for part in arrays.present.values()
    )
    assert (
        host["weights"] + host["gradients"] + host["optimizer state"] == allocated == size * small.parameters
    )


def test_a_small_card_spills_activations_and_a_large_one_caches_and_keeps_projections():
    small, large = planner(gpu=16).plan(), planner(gpu=141).plan()
    assert small.host["activations"] > 0
    assert small.step.cached_units <= 1
    assert "activations" not in large.host
    assert large.step.cached_units > 3
    assert large.step.layers_keeping_projections > 0


def test_a_small_step_shares_its_update_and_spreads_its_cache_and_a_large_one_caches_the_first_units():
    small, large = (planner(tokens=tokens).plan().step for tokens in (4096, 65_536))
    assert small.update_window
    assert (small.spread_cache, large.spread_cache) == (True, False)
    assert small.cached_units > large.cached_units > 0


def test_a_longer_backward_pass_hides_the_moments_of_more_units():
    short, long = (planner(tokens=tokens).plan().step for tokens in (4096, 16_384))
    assert 0 < short.deferred_units < long.deferred_units


def test_no_moments_are_deferred_on_disk_or_where_the_gpu_generates_between_steps():
    assert planner(tokens=16_384).plan_for("full", on_disk=True).step.deferred_units == 0
    workload = Workload(tokens_per_step=16_384, longest_row=2048, steps=1000, gpu_between_steps=GB)
    skeleton = build_skeleton(shape("7b"), torch.bfloat16)
    generating = Planner(skeleton, workload, Machine("a GPU", 80 * GB, 130 * GB, 1000 * GB, 16))
    assert generating.plan().step.deferred_units == 0


def test_the_gpu_shares_no_update_that_is_tiny_or_on_disk():
    adapted = build_skeleton(shape("7b"), torch.bfloat16, lora=Lora(rank=16))
    workload = Workload(tokens_per_step=16_384, longest_row=2048, steps=1000)
    lora = Planner(adapted, workload, Machine("a GPU", 24 * GB, 130 * GB, 1000 * GB, 16))
    assert lora.plan().step.update_window is None
    assert planner(tokens=4096).plan_for("full", on_disk=True).step.update_window is None


@pytest.mark.parametrize("gpu", [16, 24, 48, 80, 141])
@pytest.mark.parametrize("tokens", [512, 16_384, 2**18])
def test_filling_the_gpu_leaves_its_reserve(gpu, tokens):
    assert sum(planner(gpu=gpu, tokens=tokens, host=500).plan().gpu.values()) <= 0.96 * gpu * GB


def test_what_a_step_needs_beyond_activations_is_flat_in_depth_and_in_tokens():
    plans = [
        planner(layers=layers, tokens=tokens, gpu=24, host=2000).plan()
        for layers, tokens in [(28, 2**17), (90, 2**20)]
    ]
    assert plans[0].gpu == plans[1].gpu


def test_rows_are_tiled_only_when_they_would_not_fit_whole():
    whole, tiled = (planner(host=500, tokens=row, row=row).plan() for row in (65_536, 524_288))
    assert whole.step.tile_tokens is None
    assert tiled.step.tile_tokens is not None


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        (
            {"host": 90, "disk": 110, "layout": "full"},
            r"of host memory, and 90\.0 GB is free.*optimizer_state \"auto\"",
        ),
        ({"disk": 30}, r"GB of disk, and 30\.0 GB is free.*resumable false"),
        ({"gpu": 24, "host": 900, "tokens": 2**20, "row": 2**20}, r"of GPU memory.*\d+ tokens a step"),
        ({"host": 25}, r"lora, whose frozen weights take 17\.\d GB"),
        ({"host": 10}, r"larger machine: at the least, 3\d\.\d GB of host memory"),
    ],
)
def test_a_job_that_cannot_fit_is_told_the_sizes_and_what_would(machine, advice):
    with pytest.raises(CapacityError, match=advice):
        planner(**machine).plan()


def test_once_compiling_has_failed_every_plan_is_sized_for_uncompiled_layers():
    subject = planner(gpu=141, host=500)
    compiled = subject.plan()
    plain = subject.without_compiler(compiled)
    assert compiled.step.compiled
    assert plain.gpu["workspace"] > compiled.gpu["workspace"]
    assert "projections" not in plain.gpu
    assert not plain.step.compiled
    assert not subject.shrink(plain).step.compiled


def test_each_shrinking_asks_for_less_until_nothing_is_left():
    subject = planner(host=500)
    plans = [subject.plan()]

    def shrink_for_ever():
        while len(plans) < 50:
            plans.append(subject.shrink(plans[-1]))

    with pytest.raises(CapacityError, match="no smaller plan"):
        shrink_for_ever()
    needs = [sum(plan.gpu.values()) for plan in plans]
    assert needs == sorted(set(needs), reverse=True)
    assert plans[-1].step.micro_batch_tokens == 512


@pytest.mark.parametrize(
    ("disk", "resumable", "warned"), [(150, True, True), (250, True, False), (20, False, False)]
)
def test_a_disk_with_room_for_only_one_checkpoint_gets_a_warning(disk, resumable, warned):
    it = planner(disk=disk, resumable=resumable)
    assert any("two need 213.2 GB" in text for text in it.warnings(it.plan())) == warned


def test_experts_that_cannot_be_tiled_are_not_planned_as_if_they_could():
    with pytest.raises(CapacityError, match="of GPU memory"):
        planner("30b-a3b", layers=2, gpu=40, tokens=2**18, row=2**18).plan()
