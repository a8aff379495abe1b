"""The limits on this process's memory and cores: the host's own, and those of the cgroups above it.

Each has a name that is the same for every process under it, in any container, so that workers can tell what they share.
"""

import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def memory_limits() -> dict[str, int]:
    """The bytes that each limit leaves free, by the limit's name."""
    by_cgroup = cgroup_headroom(_CGROUPS, _own_cgroup("memory"))
    return {_host(): psutil.virtual_memory().available} | {_name(group): free for group, free in by_cgroup}


def core_limits() -> dict[str, int]:
    cores = sorted(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    by_cgroup = cgroup_quotas(_CGROUPS, _own_cgroup("cpu"))
    mask = sum(1 << core for core in cores)
    return {f"{_host()}/cores-{mask:x}": len(cores)} | {_name(group): quota for group, quota in by_cgroup}


def cgroup_headroom(root: Path, own: str) -> Iterator[tuple[Path, int]]:
    """What each limit above this process leaves it. A container's limit is invisible in /proc/meminfo."""
    versions = (
        (root, "memory.max", "memory.current", "file"),
        (root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
    )
    for top, limit_file, usage_file, cache_key in versions:
        for group in _upwards(top, own):
            try:
                limit, usage = (int((group / file).read_text()) for file in (limit_file, usage_file))
                counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
            yield group, limit - usage + int(counters.get(cache_key, 0))  # the page cache gives way


def cgroup_quotas(root: Path, own: str) -> Iterator[tuple[Path, int]]:
    """Each quota of CPU time above this process, in whole cores. More threads than that would be throttled."""
    for top, files in ((root, ["cpu.max"]), (root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for group in _upwards(top, own):
            try:
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
            except (OSError, ValueError):  # no such group, or a quota of "max"
                continue
            if quota > 0:
                yield group, max(1, math.floor(quota / period))


def _upwards(top: Path, own: str) -> list[Path]:
    return [top / path for path in (Path(own), *Path(own).parents)]


def _own_cgroup(controller: str) -> str:
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    entries = (line.split(":", 2) for line in lines)
    paths = {name: path for _, controllers, path in entries for name in controllers.split(",")}
    return paths.get(controller, paths.get("", "")).lstrip("/")


def _host() -> str:
    """Containers on one host have different host names, but the same kernel."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def _name(group: Path) -> str:
    """A cgroup's path differs from container to container, and its inode does not."""
    return f"{_host()}/cgroup-{group.stat().st_ino}"
