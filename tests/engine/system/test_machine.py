import os
import re
from types import SimpleNamespace

import pytest
import torch

from megatune_engine.errors import ConfigError
from megatune_engine.system import host_limits
from megatune_engine.system.cards import card_named
from megatune_engine.system.devices import resolve_device
from megatune_engine.system.host_limits import cgroup_headroom, cgroup_quotas
from megatune_engine.system.machine import Machine, usable_cores
from megatune_engine.system.sharing import share_host
from megatune_engine.system.streams import use_expandable_segments


def test_every_cgroup_limit_above_the_process_counts_and_page_cache_is_free(tmp_path):
    for path, limit, usage in [("", "max", 900), ("pod", 1000, 700), ("pod/job", 800, 300)]:
        (tmp_path / path).mkdir(exist_ok=True)
        for name, text in {"max": limit, "current": usage, "stat": "anon 5\nfile 100"}.items():
            (tmp_path / path / f"memory.{name}").write_text(f"{text}\n")
    assert [free for _, free in cgroup_headroom(tmp_path, "pod/job")] == [600, 400]


@pytest.mark.parametrize(
    ("device", "cause"), [("gpu", "must be auto, cpu"), ("cuda:99", "no device cuda:99")]
)
def test_a_device_that_is_not_there_is_refused(device, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve_device(device)


@pytest.mark.parametrize(
    ("cuda", "cause"),
    [("13.0", "too old .* CUDA 13.0, which needs NVIDIA driver 580 or newer"), (None, "built without CUDA")],
)
def test_a_gpu_that_this_pytorch_cannot_use_is_passed_over_with_the_cause(monkeypatch, cuda, cause):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12020). Please update."
        )

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("megatune_engine.system.devices._has_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", init)
    machine = Machine.detect()
    assert not machine.has_gpu
    assert re.search(cause, machine.gpu_problem)
    with pytest.raises(ConfigError, match=cause):
        Machine.detect("cuda")
    assert Machine.detect("cpu").gpu_problem is None


def test_a_gpu_without_bf16_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(ConfigError, match="Tesla T4 has no bf16"):
        Machine.detect("cuda")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, [2]),
        ({"cpu.max": "50000 100000"}, [1]),
        ({"cpu/pod/cpu.cfs_quota_us": "400000", "cpu/pod/cpu.cfs_period_us": "100000"}, [4]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
    ids=["v2", "less than a core", "v1", "v1 with none"],
)
def test_a_quota_of_cpu_time_limits_the_cores(tmp_path, monkeypatch, files, expected):
    for name, text in (files | {"own": "3:cpu,cpuacct:/pod\n0::/pod"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert [cores for _, cores in cgroup_quotas(tmp_path, "pod")] == expected
    monkeypatch.setattr(host_limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert usable_cores() == min([64, *expected])


def worker(host="a", free=1000, container=None, **options):
    memory, cores = {host: free} | ({container: 300} if container else {}), {f"{host}/cores": 16}
    return Machine(
        "a GPU", 80, min(memory.values()), 1, 16, memory_limits=memory, core_limits=cores, **options
    )


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (worker(), [worker("b")], (1000, 16, 1)),
        (worker(), [worker()], (500, 8, 2)),
        (worker(free=400), [worker()], (500, 8, 2)),
        (worker(container="x"), [worker(container="y")], (300, 8, 2)),
        (worker(container="x"), [worker(container="x")], (150, 8, 2)),
        (worker(host_share=0.75), [worker()], (750, 12, 2)),
        (worker(), [worker(host_share=0.75)], (250, 4, 2)),
        (Machine(None, 0, 70, 1, 3), [worker()], (70, 3, 1)),
    ],
    ids=[
        "apart",
        "halves",
        "started late",
        "a container each",
        "one container",
        "set",
        "the rest",
        "earlier release",
    ],
)
def test_workers_divide_each_limit_that_they_share(own, others, expected):
    machine, workers = share_host(own, others)
    assert (machine.host_bytes, machine.cores, workers) == expected


def test_an_integrated_gpu_has_the_hosts_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA GB10")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 1))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr("megatune_engine.system.machine.measure_rates", lambda device: None)
    machine = Machine.detect("cuda")
    assert machine.unified_memory
    assert machine.gpu_bytes == machine.host_bytes
    assert machine.within(1000, None).gpu_bytes == 1000


def test_a_card_is_found_however_its_name_is_spelled():
    assert {card_named(name).name for name in ("RTX 4090", "rtx-4090", "4090")} == {"RTX 4090"}
    with pytest.raises(ConfigError, match=r"no figures for a GPU named '90'. The known ones are RTX 4090, "):
        card_named("90")


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", None])
def test_an_operators_allocator_settings_are_left_alone(monkeypatch, name):
    given = {name: "max_split_size_mb:512"} if name else {}
    monkeypatch.setattr(os, "environ", dict(given))
    use_expandable_segments()
    assert os.environ == (given or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
