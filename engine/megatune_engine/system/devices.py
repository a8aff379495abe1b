"""Which device a name such as `auto` means, and why a GPU that is there cannot be used."""

import os
import re
from pathlib import Path

from megatune_engine.errors import ConfigError

_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux's, and WSL's
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def resolve_device(device: str) -> str:
    """`cpu` or `cuda:N`."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ConfigError(f"The device must be auto, cpu, cuda or cuda:N, not {device!r}.", param="device")
    if device == "cpu" or (device == "auto" and (not _has_driver() or find_gpu_problem())):
        return "cpu"
    if problem := find_gpu_problem():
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


def find_gpu_problem() -> str | None:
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
