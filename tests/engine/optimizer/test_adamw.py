import itertools
import time

import pytest
import torch

from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.optimizer import device_adamw, overlapped
from megatune_engine.optimizer.adamw import Writes
from megatune_engine.optimizer.host_adamw import update_on_host
from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.store import disk_state
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import Streams, open_streams
from testkit.plain_pytorch import engine_for, plain_adamw, random_rows, warnings_in, weights_of
from testkit.tiny_models import tiny_config, tiny_model

NAME = "model.layers.0.mlp.up_proj.weight"
LAYOUTS = ["full", "lean", "compact"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def forbid(report):
    pytest.fail(report.text)


def run_adamw(
    layout,
    gradient_at,
    steps,
    *,
    learning_rate=1e-3,
    cached=False,
    window=None,
    deferred=0,
    folder=None,
    seed=0,
    device="cpu",
    report=forbid,
):
    """On a store in bf16, as a GPU has it. Returns it, and what `torch.optim.AdamW` makes of the same."""
    skeleton = build_skeleton(tiny_config(num_hidden_layers=1), torch.bfloat16)
    store, generator = HostStore(skeleton, layout, folder), torch.Generator().manual_seed(0)
    plain = {}
    for name, tensor in skeleton.tensors.items():
        plain[name] = (
            (0.02 * torch.randn(tensor.shape, generator=generator)).bfloat16().float().requires_grad_()
        )
        store.write(name, plain[name])
    start = plain[NAME].detach().clone()
    streams = open_streams(device)
    adamw, ours = plain_adamw(plain.values(), learning_rate, 0.1), Optimizer(store, streams, seed, report)
    cache = DeviceCache(store, store.units.in_order if cached else [], streams, fresh=True)
    ours.share_with_gpu(cache, window)
    for step in range(steps):
        for name, weight in plain.items():
            gradient = gradient_at(step, weight.shape, generator).bfloat16()
            store.write(name, gradient, "gradient")
            weight.grad = 0.5 * gradient.float()
        adamw.step()
        on_device = {block: store.arrays[block].gradient.to(streams.device) for block in cache.arrays}
        ours.step(cache, on_device, learning_rate, 0.1, scale=0.5, deferred_units=deferred)
        ours.wait()
    cache.write_back()
    ours.close()
    streams.close()
    return store, plain, start, adamw


def assert_same_bits(found, expected):
    for ours, theirs in zip(found.arrays.values(), expected.arrays.values(), strict=True):
        torch.testing.assert_close(ours.present, theirs.present, rtol=0, atol=0)


def noisy(step, shape, generator):
    return torch.randn(shape, generator=generator)


def constant(step, shape, generator):
    return torch.ones(shape)


@pytest.mark.parametrize("cached", [False, True], ids=["host", "device"])
def test_full_state_behind_bf16_weights_is_fp32_adamw(cached):
    store, plain, *_ = run_adamw("full", noisy, steps=20, cached=cached)
    for name, weight in plain.items():
        torch.testing.assert_close(store.read(name), weight.detach(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_updates_far_below_bf16s_resolution_still_add_up(layout):
    store, plain, start, _ = run_adamw(layout, constant, steps=100, learning_rate=1e-5)
    assert (store.read(NAME) - start).mean() == pytest.approx((plain[NAME] - start).mean().item(), rel=0.03)


def test_a_bf16_second_moment_decays():
    def once(step, shape, generator):
        return torch.full(shape, float(step == 0))

    store, plain, _, adamw = run_adamw("lean", once, steps=200)
    expected = adamw.state[plain[NAME]]["exp_avg_sq"].mean().item()
    assert store.read(NAME, "variance").mean() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("layout", ["lean", "compact"])
def test_rounding_follows_the_seed(layout):
    first, second = (run_adamw(layout, noisy, steps=3, seed=seed)[0] for seed in (0, 1))
    for part in ("mean", "variance", "weight")[: 3 if layout == "compact" else 2]:
        assert (first.read(NAME, part) == second.read(NAME, part)).float().mean() < 0.8


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", DEVICES)
def test_a_cached_unit_gets_the_hosts_bits(layout, device, monkeypatch):
    monkeypatch.setattr(device_adamw, "_PLAIN_WINDOW", 1000)
    on_host = run_adamw(layout, noisy, steps=3)[0]
    assert_same_bits(run_adamw(layout, noisy, steps=3, cached=True, device=device)[0], on_host)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("deferred", [0, 3])
def test_it_does_not_matter_which_windows_go_through_the_gpu(layout, device, deferred, monkeypatch):
    def slowly(arrays, *args, writes, **kwargs):
        if Writes.WEIGHTS in writes:
            on_host.append(len(arrays.weight))
            time.sleep(0.01)
        update_on_host(arrays, *args, writes=writes, **kwargs)

    alone, on_host = run_adamw(layout, noisy, steps=3)[0], []
    monkeypatch.setattr(overlapped, "update_on_host", slowly)
    shared = run_adamw(layout, noisy, steps=3, window=768, deferred=deferred, device=device)[0]
    assert 0 < sum(on_host) < 3 * sum(block.size for block in shared.arrays)
    assert_same_bits(shared, alone)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_deferred_moments_are_written_after_all_weights_and_change_no_bit(layout, monkeypatch):
    def noting(*args, writes, **kwargs):
        passes.append(writes)
        update_on_host(*args, writes=writes, **kwargs)

    at_once, passes = run_adamw(layout, noisy, steps=3)[0], []
    monkeypatch.setattr(overlapped, "update_on_host", noting)
    assert_same_bits(run_adamw(layout, noisy, steps=3, deferred=3)[0], at_once)
    assert [writes for writes, _ in itertools.groupby(passes)] == 3 * [
        Writes.WEIGHTS,
        Writes.ALL,
        Writes.MOMENTS,
    ]


def test_moments_wait_for_the_windows_that_the_gpu_is_still_reading(monkeypatch):
    def slowly(self, copies, *after):
        time.sleep(0.1)
        upload(self, copies, *after)

    alone, upload = run_adamw("full", noisy, steps=2)[0], Streams.upload
    monkeypatch.setattr(Streams, "upload", slowly)
    assert_same_bits(run_adamw("full", noisy, steps=2, window=64, deferred=4)[0], alone)


def test_state_that_cannot_be_pinned_is_updated_by_the_host_with_one_warning(monkeypatch):
    alone, reports = run_adamw("full", noisy, steps=2)[0], []
    monkeypatch.setattr(Streams, "pin", lambda self, tensor: False)
    assert_same_bits(run_adamw("full", noisy, steps=2, window=768, report=reports.append)[0], alone)
    (warning,) = warnings_in(reports)
    assert (
        "The host updates the streamed weights alone, and slower. Their optimizer state cannot be pinned"
        in warning
    )


@pytest.mark.cuda
def test_a_fused_kernel_that_is_wrong_gives_way_to_the_plain_one_and_says_so(monkeypatch):
    def without_decay(arrays, update, **options):
        device_adamw.update_plainly(arrays, update._replace(decay=1.0), **options)

    monkeypatch.setattr("megatune_engine.optimizer.triton_adamw.update_fused", without_decay)
    reports = []
    cached = run_adamw("full", noisy, steps=2, cached=True, device="cuda", report=reports.append)[0]
    assert_same_bits(cached, run_adamw("full", noisy, steps=2)[0])
    (warning,) = warnings_in(reports)
    assert "The fused AdamW kernel failed its check" in warning


@pytest.mark.parametrize(
    "kernel", ["optimizer.overlapped.update_on_host", "optimizer.device_adamw._update_window"]
)
def test_a_failure_in_either_thread_reaches_the_next_step(kernel, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("the update broke")

    monkeypatch.setattr(overlapped, "update_on_host", lambda *args, **kwargs: time.sleep(0.05))
    monkeypatch.setattr(device_adamw, "_update_window", lambda *args: time.sleep(0.05))
    monkeypatch.setattr(f"megatune_engine.{kernel}", fail)
    rows = random_rows([9, 5])
    with engine_for(tiny_model(), StepPlan(update_window=256)) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=1e-3)
        with pytest.raises(OSError, match="the update broke"):
            engine.step(rows, CrossEntropy(rows), learning_rate=1e-3)


def test_a_failure_while_writing_moments_reaches_the_next_step(monkeypatch):
    def fail_on_moments(*args, writes, **kwargs):
        if writes is Writes.MOMENTS:
            raise OSError("the update broke")

    monkeypatch.setattr(overlapped, "update_on_host", fail_on_moments)
    rows = random_rows([9, 5])
    with engine_for(tiny_model(), StepPlan(deferred_units=3)) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=1e-3)
        with pytest.raises(OSError, match="the update broke"):
            engine.step(rows, CrossEntropy(rows), learning_rate=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_on_disk_is_bit_for_bit_state_in_ram(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_state, "WINDOW", 4096)  # several to a block
    monkeypatch.setattr(disk_state, "_STAGES", 2)
    in_ram, on_disk = (run_adamw(layout, noisy, steps=3, folder=folder)[0] for folder in (None, tmp_path))
    assert_same_bits(on_disk, in_ram)


def test_the_engine_trains_the_same_from_disk_with_some_units_cached(tmp_path):
    model, weights = tiny_model(), []
    for folder in (None, tmp_path):
        with engine_for(model, StepPlan(cached_units=3), state_folder=folder) as engine:
            for step in range(4):
                rows = random_rows([9, 5], seed=step)
                engine.step(rows, CrossEntropy(rows), learning_rate=1e-3)
                if step == 1:
                    engine.replan(StepPlan())
            weights.append(weights_of(engine))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
