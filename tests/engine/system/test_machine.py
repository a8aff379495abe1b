import pytest
import torch

from megatune_engine.errors import ConfigError
from megatune_engine.system.machine import Machine, cgroup_headroom, resolve_device


def test_every_cgroup_limit_above_the_process_counts_and_page_cache_is_free(tmp_path):
    for path, limit, usage in [("", "max", 900), ("pod", 1000, 700), ("pod/job", 800, 300)]:
        (tmp_path / path).mkdir(exist_ok=True)
        for name, text in {"max": limit, "current": usage, "stat": "anon 5\nfile 100"}.items():
            (tmp_path / path / f"memory.{name}").write_text(f"{text}\n")
    assert list(cgroup_headroom(tmp_path, "pod/job")) == [600, 400]


@pytest.mark.parametrize(
    ("device", "cause"), [("gpu", "must be auto, cpu"), ("cuda:99", "no device cuda:99")]
)
def test_a_device_that_is_not_there_is_refused(device, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve_device(device)


def test_a_gpu_without_bf16_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(ConfigError, match="Tesla T4 has no bf16"):
        Machine.detect("cuda")
