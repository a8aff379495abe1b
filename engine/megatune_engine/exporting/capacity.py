"""Refuses an export that would run out of disk or memory, before it does any work."""

from pathlib import Path

from megatune_engine.errors import CapacityError
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.system.disk_space import lack_of_space
from megatune_engine.system.machine import free_host_bytes
from megatune_engine.system.wording import gigabytes


def require_room(folder: Path, *, disk_bytes: int, host_bytes: int) -> None:
    if lack := lack_of_space(folder, disk_bytes):
        raise CapacityError(f"The worker's disk is too full for this export: {lack}.", param="format")
    if host_bytes > (free := free_host_bytes()):
        raise CapacityError(
            f"This export needs {gigabytes(host_bytes, rounded_up=True)} of RAM, and the worker has "
            f"{gigabytes(free)} free.",
            param="format",
        )


def largest_tensor(skeleton: Skeleton) -> int:
    """The number of elements in the largest tensor, which is the embedding or one layer's stack of experts."""
    return max(spec.shape.numel() for spec in skeleton.tensors.values())
