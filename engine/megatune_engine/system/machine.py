"""What a machine has free. This module imports torch only to ask about a GPU."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from megatune_engine.errors import ConfigError

_CGROUPS = Path("/sys/fs/cgroup")
_AMPERE = (8, 0)
_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux's, and WSL's


@dataclass(frozen=True)
class Machine:
    gpu_name: str | None
    gpu_bytes: int
    host_bytes: int
    disk_bytes: int
    cores: int

    @property
    def has_gpu(self) -> bool:
        return self.gpu_name is not None

    @classmethod
    def detect(cls, device: str = "auto", folder: Path = Path()) -> Self:
        """The disk is the one that `folder` is on, or will be."""
        gpu_name, gpu_bytes = None, 0
        if (device := resolve_device(device)) != "cpu":
            import torch

            gpu_name = torch.cuda.get_device_name(device)
            if torch.cuda.get_device_capability(device) < _AMPERE:
                raise ConfigError(
                    f"{gpu_name} has no bf16 kernels: MegaTune needs an Ampere GPU or a newer one. To train on the "
                    "CPU, set CUDA_VISIBLE_DEVICES to nothing.",
                    param="device",
                )
            gpu_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        folder = folder.absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        return cls(gpu_name, gpu_bytes, free_host_bytes(), shutil.disk_usage(existing).free, usable_cores())


def resolve_device(device: str) -> str:
    """`cpu` or `cuda:N`."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ConfigError(f"The device must be auto, cpu, cuda or cuda:N, not {device!r}.", param="device")
    if device == "cpu" or (device == "auto" and not any(driver.exists() for driver in _GPU_DRIVERS)):
        return "cpu"
    import torch

    count, index = torch.cuda.device_count(), int(device.partition(":")[2] or 0)
    if index < count:
        return f"cuda:{index}"
    if device == "auto":
        return "cpu"
    raise ConfigError(f"There is no device {device}: PyTorch sees {count} GPUs.", param="device")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headroom(_CGROUPS, _own_cgroup())])


def cgroup_headroom(root: Path, own: str) -> Iterator[int]:
    """What each limit above this process leaves it. A container's limit is invisible in /proc/meminfo."""
    versions = (
        (root, "memory.max", "memory.current", "file"),
        (root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
    )
    for top, limit_file, usage_file, cache_key in versions:
        for group in (top / path for path in (Path(own), *Path(own).parents)):
            try:
                limit, usage = (int((group / file).read_text()) for file in (limit_file, usage_file))
                counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
            yield limit - usage + int(counters.get(cache_key, 0))  # the page cache gives way


def _own_cgroup() -> str:
    listing = Path("/proc/self/cgroup")
    entries = [line.split(":", 2) for line in listing.read_text().splitlines()] if listing.exists() else []
    paths = {controllers: path for _, controllers, path in entries}
    return paths.get("memory", paths.get("", "")).lstrip("/")
