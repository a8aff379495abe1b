"""Figures as JSON, with the hardware and the versions that they came from."""

import json
import multiprocessing
import platform
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import psutil

from megatune_engine.system.devices import resolve_device
from megatune_engine.system.machine import usable_cores

Figures = dict[str, Any]
Result = TypeVar("Result")

RESULTS = Path(__file__).parent / "results"
_ENGINE = ("torch", "transformers", "numba")


class Results:
    """`results/NAME.json`, rewritten after each run so that a later failure loses nothing."""

    def __init__(
        self,
        name: str,
        packages: tuple[str, ...] = _ENGINE,
        *,
        update: bool = False,
        only: Sequence[str] = (),
    ) -> None:
        """To `update` is to keep the file's other runs. `only` names the runs that are wanted, if not all are."""
        self._path, self._packages, self._only = RESULTS / f"{name}.json", packages, only
        self.runs: dict[str, Figures] = read_runs(name) if update and self._path.exists() else {}

    def wants(self, run: str) -> bool:
        return not self._only or run in self._only

    def add(self, run: str, figures: Figures) -> None:
        self.runs[run] = figures
        print(run, json.dumps(figures), flush=True)
        setting = {
            "gpu": _gpu_name(),
            "cores": usable_cores(),
            "host_gb": round(psutil.virtual_memory().total / 1e9),
            "python": platform.python_version(),
            **{package: version(package) for package in self._packages},
        }
        self._path.write_text(json.dumps({"setting": setting, "runs": self.runs}, indent=1) + "\n")


def _gpu_name() -> str | None:
    """Without a CUDA context, whose memory would be missing from the runs in other processes."""
    if (device := resolve_device("auto")) == "cpu":
        return None
    import torch

    return torch.cuda.get_device_name(device)


def read_runs(name: str) -> dict[str, Figures]:
    return json.loads((RESULTS / f"{name}.json").read_text())["runs"]


def milliseconds(seconds: list[float]) -> Figures:
    ordered = sorted(seconds)
    marks = {
        "median": statistics.median(ordered),
        "p95": ordered[int(0.95 * len(ordered))],
        "max": ordered[-1],
    }
    return {"count": len(ordered)} | {f"{name}_ms": round(1000 * value, 1) for name, value in marks.items()}


def in_fresh_process(function: Callable[..., Result], *arguments: Any, preload: Sequence[str] = ()) -> Result:
    """Call `function` in a new process, so that its peak memory is its own and is freed afterwards.

    The modules in `preload` are imported once for all such processes.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
