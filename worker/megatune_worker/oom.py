"""Tells the kernel's out-of-memory kill from any other SIGKILL, by its counter."""

import re
from contextlib import suppress
from pathlib import Path

from megatune_core.db.tables import Kind

# A container's own count where there is one, and otherwise the machine's.
COUNTERS = (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat"))


def explanation(kind: str) -> str:
    cause = "The machine ran out of memory, and the kernel killed the"
    if kind == Kind.TRAINING:
        advice = "Free some and resume, or start again with a smaller optimizer_state or with LoRA."
        return f"{cause} training process. {advice}"
    return f"{cause} {kind} process. Free some and resume."


def kills() -> int:
    for counter in COUNTERS:
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
