"""What a machine has free. This module imports torch only to ask about a GPU."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from megatune_engine.errors import ConfigError
from megatune_engine.system.disk_space import free_bytes
from megatune_engine.system.host_limits import core_limits, memory_limits
from megatune_engine.system.rates import Rates, measure_rates

_AMPERE = (8, 0)
_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux's, and WSL's
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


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
    gpu_problem: str | None = None  # why `auto` passed over a GPU that is there

    @property
    def has_gpu(self) -> bool:
        return self.gpu_name is not None

    @classmethod
    def detect(cls, device: str = "auto", folder: Path = Path()) -> Self:
        """This machine as it is now. Its disk is the one that `folder` is on, or will be on."""
        gpu_name, gpu_bytes, unified, memory = None, 0, False, memory_limits()
        host_bytes = min(memory.values())
        problem = _gpu_problem() if device == "auto" else None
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
        return cls(
            gpu_name,
            gpu_bytes,
            host_bytes,
            free_bytes(folder),
            usable_cores(),
            unified,
            measure_rates(device),
            memory,
            core_limits(),
            gpu_problem=problem,
        )

    def within(self, host_bytes: int | None, cores: int | None) -> Self:
        """The same machine, with its memory and cores capped at these, where they are given."""
        host_bytes = min(self.host_bytes, host_bytes or self.host_bytes)
        gpu_bytes = min(self.gpu_bytes, host_bytes) if self.unified_memory else self.gpu_bytes
        return replace(
            self, gpu_bytes=gpu_bytes, host_bytes=host_bytes, cores=min(self.cores, cores or self.cores)
        )


def resolve_device(device: str) -> str:
    """`cpu` or `cuda:N`."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ConfigError(f"The device must be auto, cpu, cuda or cuda:N, not {device!r}.", param="device")
    if device == "cpu" or (device == "auto" and (not _has_driver() or _gpu_problem())):
        return "cpu"
    if problem := _gpu_problem():
        raise ConfigError(problem, param="device")
    import torch

    count, index = torch.cuda.device_count(), int(device.partition(":")[2] or 0)
    if index < count:
        return f"cuda:{index}"
    if device == "auto":
        return "cpu"
    raise ConfigError(f"There is no device {device}: PyTorch sees {count} GPUs.", param="device")


def _has_driver() -> bool:
    return any(driver.exists() for driver in _GPU_DRIVERS)


def _gpu_problem() -> str | None:
    """Why PyTorch cannot use the NVIDIA driver, if there is one and the operator has not hidden its GPUs."""
    if not _has_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    import torch

    if (cuda := torch.version.cuda) is None:
        return f"PyTorch {torch.__version__} is built without CUDA, so it cannot use this machine's GPU."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        driver = _LEAST_DRIVERS.get(cuda.partition(".")[0])
        needs = f", which needs NVIDIA driver {driver} or newer" if driver else ""
        return (
            f"PyTorch cannot use the GPU: {cause}. PyTorch {torch.__version__} is built for CUDA {cuda}{needs}. "
            "Update the driver, or install a PyTorch that suits it, as docs/deployment.md shows."
        )
    return None


def free_host_bytes() -> int:
    return min(memory_limits().values())


def usable_cores() -> int:
    return min(core_limits().values())
