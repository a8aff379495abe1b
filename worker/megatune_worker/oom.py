"""Tells the kernel's out-of-memory kill from any other SIGKILL, by its counter."""

import re
from contextlib import suppress
from pathlib import Path

from megatune_core.db.tables import Kind

# A container's own count where there is one, and otherwise the machine's.
COUNTERS = (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat"))


def explanation(kind: str) -> str:
    text = "The machine ran out of memory, and the kernel killed the {} process. Free some and resume"
    if kind == Kind.TRAINING:
        return f"{text.format('training')}, or start again with a smaller optimizer_state or with LoRA."
    return f"{text.format(kind)}."


def kills() -> int:
    for counter in COUNTERS:
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
