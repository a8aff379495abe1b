import functools

import pytest
import torch

from megatune_engine.errors import CapacityError
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Workload
from megatune_engine.spec import Lora
from megatune_engine.store.host_store import HostStore
from megatune_engine.system.disk_space import SPARE_BYTES
from megatune_engine.system.machine import Machine
from testkit.shapes import large_shape, shape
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


def test_the_embedding_displaces_activations_only_for_a_clear_gain_and_where_the_host_has_room():
    roomy = planner(layers=12, gpu=23).plan()
    assert roomy.step.cached_units == 2
    assert roomy.gpu["cache"] >= 12 * 152_064 * 3584
    assert roomy.gpu["activations"] + roomy.host["activations"] == 13 * 65_536 * 3584 * 2
    assert sum(roomy.gpu.values()) <= 0.96 * 23 * GB
    assert planner(layers=12, gpu=23, host=60).plan().step.cached_units < 2
    assert planner(layers=28, gpu=23).plan().step.cached_units < 2  # a longer step hides more of the wait


def test_a_small_step_shares_its_update_and_spreads_its_cache_and_a_large_one_caches_the_first_units():
    small, large = (planner(tokens=tokens).plan().step for tokens in (4096, 65_536))
    assert small.update_window
    assert (small.spread_cache, large.spread_cache) == (True, False)
    assert small.cached_units > large.cached_units > 0


def test_a_step_that_waits_for_the_update_trades_workspace_for_cache_and_one_that_does_not_keeps_it():
    waiting, busy = (planner(layers=12, gpu=23, tokens=tokens).plan() for tokens in (16_384, 65_536))
    assert (waiting.step.micro_batch_tokens, waiting.step.head_chunk_tokens) == (8192, 2048)
    assert waiting.gpu["cache"] >= 2 * 12 * 152_064 * 3584, "the embedding and the head"
    assert sum(waiting.gpu.values()) <= 0.96 * 23 * GB
    assert (busy.step.micro_batch_tokens, busy.step.head_chunk_tokens) == (16_384, 8192)


@pytest.mark.parametrize("tokens", [16_384, 65_536])
def test_small_layers_keep_a_micro_batch_that_hides_their_launching_and_the_logits_give_way(tokens):
    step = planner("1.5b", gpu=13, tokens=tokens, layout="compact").plan().step
    assert step.micro_batch_tokens == 16_384
    assert step.head_chunk_tokens < 8192


def test_a_longer_backward_pass_hides_the_moments_of_more_units():
    short, long = (planner(tokens=tokens).plan().step for tokens in (4096, 16_384))
    assert 0 < short.deferred_units < long.deferred_units


def test_no_moments_are_deferred_on_disk():
    assert planner(tokens=16_384).plan_for("full", on_disk=True).step.deferred_units == 0


def test_more_moments_are_deferred_where_the_gpu_generates_between_steps():
    training, generating = (planner(tokens=16_384, gpu_between_steps=size).plan().step for size in (0, GB))
    assert generating.deferred_units > training.deferred_units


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
    assert plans[0].gpu | {"activations": 0} == plans[1].gpu | {"activations": 0}
    assert plans[0].gpu["activations"] - plans[1].gpu["activations"] > GB, "pinned memory has page tables"


def test_rows_are_tiled_only_when_they_would_not_fit_whole():
    whole, tiled = (planner(host=500, tokens=row, row=row).plan() for row in (65_536, 524_288))
    assert whole.step.tile_tokens is None
    assert tiled.step.tile_tokens is not None


def test_tiled_rows_keep_attention_in_the_memory_that_is_spare_and_the_plan_counts_it():
    row, a_layer = 2**19, 2**19 * 3584 * 2
    plans = [
        planner(gpu=141, host=host, tokens=row, row=row, layout="compact").plan() for host in (108, 135, 500)
    ]
    none, some, everything = (plan.step.attention_bytes for plan in plans)
    assert 0 == none < some < everything == 28 * (a_layer + row * 28 * 4)
    assert sum(plans[1].host.values()) <= 0.9 * 135 * GB
    for plan in plans:
        assert plan.gpu["activations"] + plan.host["activations"] == 29 * a_layer + plan.step.attention_bytes
        assert plan.gpu["activations"] == plan.step.activation_bytes
        assert sum(plan.gpu.values()) <= 0.96 * 141 * GB


def test_a_shallow_model_keeps_attention_on_the_gpu_and_rows_that_run_whole_keep_none():
    shallow = planner(layers=4, gpu=141, tokens=2**19, row=2**19).plan()
    assert shallow.step.attention_bytes > 4 * 2**19 * 3584 * 2
    assert "activations" not in shallow.host
    assert sum(shallow.gpu.values()) <= 0.96 * 141 * GB
    assert planner(gpu=141, host=500, tokens=2**17, row=2**17).plan().step.attention_bytes == 0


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
    assert any("two need 213.4 GB" in text for text in it.warnings(it.plan())) == warned


def test_experts_that_cannot_be_tiled_are_not_planned_as_if_they_could():
    with pytest.raises(CapacityError, match="of GPU memory"):
        planner("30b-a3b", layers=2, gpu=16, tokens=2**18, row=2**18).plan()


def large_plan(name, lora=None, *, gpu=24, tokens=8192, **changes):
    skeleton = with_packing(build_skeleton(large_shape(name, 4, **changes), torch.bfloat16, lora=lora))
    workload = Workload(tokens_per_step=tokens, longest_row=min(tokens, 2048), steps=1000)
    return Planner(skeleton, workload, Machine("a GPU", int(gpu * GB), 10**14, 10**14, 16)).closest_plan()


@pytest.mark.parametrize("lora", [None, Lora(experts=True)], ids=["full", "lora"])
def test_the_least_gpu_memory_does_not_grow_with_the_number_of_experts(lora):
    few, many = (
        large_plan("qwen3-235b", lora, gpu=0.001, tokens=512, num_experts=count) for count in (64, 512)
    )
    assert sum(many.gpu.values()) == pytest.approx(sum(few.gpu.values()), rel=0.01)
    assert many.host["weights"] > 5 * few.host["weights"]


def test_experts_travel_in_groups_only_where_that_is_needed_or_faster():
    assert large_plan("deepseek-v3", Lora(), gpu=24).step.expert_group
    assert large_plan("qwen3-235b", Lora(), gpu=80).step.expert_group is None


def test_with_lora_a_very_long_step_sends_the_groups_again_and_in_full_it_does_not_fit():
    adapted, full = (large_plan("deepseek-v3", lora, tokens=2**20) for lora in (Lora(experts=True), None))
    assert adapted.step.expert_trips(2**20) > 1
    assert sum(adapted.gpu.values()) < 24 * GB < sum(full.gpu.values())


@pytest.mark.parametrize("name", ["gpt-oss-120b", "llama-70b", "deepseek-v3"])
def test_the_start_up_check_needs_no_more_than_the_job_does(name):
    assert "start-up check" not in large_plan(name, Lora(base_precision="nf4")).gpu


def test_the_plan_counts_exactly_what_a_packed_store_allocates():
    small = with_packing(
        build_skeleton(tiny_config("qwen3_moe"), torch.bfloat16, lora=Lora(base_precision="nf4"))
    )
    workload = Workload(tokens_per_step=64, longest_row=64, steps=1)
    host = Planner(small, workload, Machine("a GPU", 80 * GB, 80 * GB, 80 * GB, 16)).plan().host
    assert host["weights"] == sum(arrays.weight.nbytes for arrays in HostStore(small).arrays.values())


def test_the_disk_counts_the_download_and_the_margin_of_saving():
    disk = planner(download_bytes=15 * GB).plan().disk
    assert (disk["download"], disk["margin"]) == (15 * GB, SPARE_BYTES)
    with pytest.raises(CapacityError, match=r"121\.7 GB of disk, and 110\.0 GB is free"):
        planner(disk=110, layout="full", download_bytes=15 * GB).plan()


def test_unified_memory_is_counted_once():
    def plan(size, unified):
        workload = Workload(tokens_per_step=65_536, longest_row=2048, steps=1000, layout="lean")
        return Planner(
            skeleton("7b"), workload, Machine("a GPU", size * GB, size * GB, 1000 * GB, 16, unified)
        ).plan()

    once, twice = (
        sum(each.gpu.values()) + sum(each.host.values()) for each in (plan(128, True), plan(128, False))
    )
    assert 110 * GB < once <= 128 * GB < twice
    with pytest.raises(CapacityError, match="of unified memory"):
        plan(40, True)


def test_a_host_with_no_room_for_the_spilled_activations_gets_smaller_micro_batches_as_a_last_resort():
    work = {"gpu": 24, "disk": 80, "layout": "compact"}
    roomy = planner(**work).plan()
    tight = planner(host=sum(roomy.host.values()) / GB - 1, **work).plan()
    assert tight.step.micro_batch_tokens < roomy.step.micro_batch_tokens
    assert tight.host.get("activations", 0) < roomy.host["activations"]
