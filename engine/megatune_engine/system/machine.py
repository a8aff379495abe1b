"""What a machine has free. This module imports torch only to ask about a GPU."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from megatune_engine.errors import ConfigError
from megatune_engine.system.devices import find_gpu_problem, resolve_device
from megatune_engine.system.disk_space import free_bytes
from megatune_engine.system.host_limits import core_limits, memory_limits
from megatune_engine.system.rates import Rates, measure_rates

_AMPERE = (8, 0)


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
        problem = find_gpu_problem() if device == "auto" else None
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


def free_host_bytes() -> int:
    return min(memory_limits().values())


def usable_cores() -> int:
    return min(core_limits().values())
