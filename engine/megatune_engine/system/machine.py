"""What a machine has free. This module imports torch only to ask about a GPU."""

import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from megatune_engine.errors import ConfigError
from megatune_engine.system.host_limits import core_limits, memory_limits
from megatune_engine.system.rates import Rates, measure_rates

_AMPERE = (8, 0)
_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux's, and WSL's


@dataclass(frozen=True)
class Machine:
    gpu_name: str | None
    gpu_bytes: int
    host_bytes: int
    disk_bytes: int
    cores: int
    unified_memory: bool = False  # the GPU's memory is the host's, as on a DGX Spark or a Jetson
    rates: Rates | None = None
    # The limits that it is under, by names that are the same for every process under them.
    memory_limits: dict[str, int] = field(default_factory=dict)
    core_limits: dict[str, int] = field(default_factory=dict)
    host_share: float | None = None  # of each limit, where an operator has set one

    @property
    def has_gpu(self) -> bool:
        return self.gpu_name is not None

    @classmethod
    def detect(cls, device: str = "auto", folder: Path = Path()) -> Self:
        """The disk is the one that `folder` is on, or will be."""
        gpu_name, gpu_bytes, unified, memory = None, 0, False, memory_limits()
        host_bytes = min(memory.values())
        if (device := resolve_device(device)) != "cpu":
            import torch

            gpu_name = torch.cuda.get_device_name(device)
            if torch.cuda.get_device_capability(device) < _AMPERE:
                raise ConfigError(
                    f"{gpu_name} has no bf16 kernels: MegaTune needs an Ampere GPU or a newer one. To train on the "
                    "CPU, set CUDA_VISIBLE_DEVICES to nothing.",
                    param="device",
                )
            # CUDA's figure for unified memory leaves out the page cache, which gives way.
            unified = bool(torch.cuda.get_device_properties(device).is_integrated)
            gpu_bytes = (
                host_bytes
                if unified
                else torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            )
        disk_bytes, rates = shutil.disk_usage(nearest_existing(folder)).free, measure_rates(device)
        return cls(
            gpu_name, gpu_bytes, host_bytes, disk_bytes, usable_cores(), unified, rates, memory, core_limits()
        )

    def within(self, host_bytes: int | None, cores: int | None) -> Self:
        """With at most so much of the host."""
        host_bytes = min(self.host_bytes, host_bytes or self.host_bytes)
        gpu_bytes = min(self.gpu_bytes, host_bytes) if self.unified_memory else self.gpu_bytes
        return replace(
            self, gpu_bytes=gpu_bytes, host_bytes=host_bytes, cores=min(self.cores, cores or self.cores)
        )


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


def nearest_existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if path.exists())


def free_host_bytes() -> int:
    return min(memory_limits().values())


def usable_cores() -> int:
    return min(core_limits().values())
