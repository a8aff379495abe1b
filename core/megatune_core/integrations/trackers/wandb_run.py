"""A job's run in Weights & Biases."""

import os
import threading

import wandb

from megatune_core.integrations.trackers.client_process import RunSpec, Update

_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 255}  # the client gives 255 to a Ctrl-C


class WandbRun:
    def __init__(self, spec: RunSpec) -> None:
        self._stopped = threading.Event()
        settings = wandb.Settings(
            stop_on_fatal_error=True,  # or else the client would drop the rest in silence
            stop_fn=self._stopped.set,
            silent=True,
            # These would describe the API's machine, and not the one that trains.
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            id=spec.id,
            resume="allow",
            project=spec.options["project"],
            entity=spec.options.get("entity"),
            name=spec.options.get("name", spec.job_id),
            tags=["megatune", *spec.options.get("tags", [])],
            dir=os.environ.get("WANDB_DIR", spec.data_dir),
            settings=settings,
        )
        self.location = f"offline, as run {spec.id}" if self._run.offline else f"at {self._run.url}"

    def write(self, update: Update) -> None:
        """A resumed run ignores the steps that it has already."""
        self._require_running()
        self._run.config.update(update.job.settings, allow_val_change=True)
        for step, values in update.steps.items():
            self._run.log(values, step=step)
        self._run.summary.update({"status": update.job.status, **update.job.results})

    def close(self, status: str) -> None:
        if status not in _EXIT_CODES:
            self._run.mark_preempting()  # W&B's word for a run that will go on later
        self._run.finish(exit_code=_EXIT_CODES.get(status, 1))
        self._require_running()

    def _require_running(self) -> None:
        if self._stopped.is_set():
            raise RuntimeError("The server refused the run's data, or someone stopped the run there.")
