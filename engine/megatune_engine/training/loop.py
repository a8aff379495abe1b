"""The training loop, the same for every method: step, measure, validate, save."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

import psutil
import torch

from megatune_engine.catalog import METHODS
from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.saving import WriteError, checkpoint_bytes
from megatune_engine.checkpoints.state import ResumableState
from megatune_engine.data.examples import Row
from megatune_engine.errors import CheckpointError, TrainingError
from megatune_engine.methods.base import Algorithm
from megatune_engine.ranking import merit
from megatune_engine.reports import Message, Metrics, Saved
from megatune_engine.spec import StateLayout
from megatune_engine.system.seeds import derive_seed
from megatune_engine.training.resuming import Fingerprint
from megatune_engine.training.waiting import when_there_is_room

# A step is skipped if its loss or gradient is not finite. So many in a row fail the job.
_MOST_SKIPS_IN_A_ROW, _MOST_SKIPS_AT_THE_END = 5, 2


@dataclass
class TrainerState:
    """With the engine's state, all that a resumed job needs. Its fields are part of the checkpoint format."""

    layout: StateLayout
    data_sha256: str
    started_at: str  # ISO 8601. A chat template that prints the date prints this one throughout
    fingerprint: Fingerprint
    step: int = 0
    trained_tokens: int = 0
    skips_in_a_row: int = 0
    best_step: int | None = None  # of the validations after step 0
    best_merit: float | None = None
    validations_since_best: int = 0

    def note_validation(self, metrics: dict[str, float | None]) -> None:
        found = merit(metrics)
        if found is not None and (self.best_merit is None or found > self.best_merit):
            self.best_step, self.best_merit, self.validations_since_best = self.step, found, 0
        else:
            self.validations_since_best += 1


# What a resumed job takes from the checkpoint. It works the other fields out again.
_COUNTS = ("step", "trained_tokens", "skips_in_a_row", "best_step", "best_merit", "validations_since_best")


def require_unused(folder: Path, first_step: int) -> None:
    """A checkpoint is never overwritten, so one of a later step would stop the job when it came to save."""
    for path in sorted(folder.glob("step-*")):
        if (step := path.name.removeprefix("step-")).isdecimal() and int(step) > first_step:
            raise CheckpointError(
                f"{folder} already holds {path.name}, from an earlier run. Train into another folder, or remove it."
            )


class CheckpointTimer:
    """Spaces checkpoints so that saving takes 4% of the time at most, and a crash loses little.

    One may come early at a step that has been validated, since only such checkpoints can be ranked.
    """

    _SHORTEST_GAP, _GAP_A_SECOND_SAVING = 600.0, 25.0
    _ASSUMED_BYTES_A_SECOND = 5e8

    def __init__(self, checkpoint_bytes: int, now: float) -> None:
        self.saved(now - checkpoint_bytes / self._ASSUMED_BYTES_A_SECOND, now)

    def saved(self, began: float, ended: float) -> None:
        affordable = self._GAP_A_SECOND_SAVING * (ended - began)
        self.due = ended + max(self._SHORTEST_GAP, affordable)
        self.due_if_validated = ended + max(self._SHORTEST_GAP / 2, affordable)


class Loop:
    def __init__(self, algorithm: Algorithm, state: TrainerState, folder: Path) -> None:
        job = algorithm.job
        self._job, self._engine, self._report = job, algorithm.engine, algorithm.report
        self._algorithm, self._folder, self._settings = algorithm, folder, job.hyperparameters
        self._state = state
        self._probe_rows: Sequence[Row] = ()  # for `_check_final_weights`: from the last step that was finite
        self._latest: dict[str, float | None] = {}  # the newest row of the curves
        sizes = checkpoint_bytes(job.skeleton, state.layout)
        self._timer = CheckpointTimer(sizes.model + sizes.state, time.monotonic())

    def resume(self, checkpoint: ResumableState) -> None:
        saved = self._engine.restore(checkpoint)
        counts = {name: saved[name] for name in _COUNTS if name in saved}  # the first release had fewer
        self._state = dataclasses.replace(self._state, **counts)
        self._report(Message(f"Resumed after step {self._state.step}."))

    def run(self, should_stop: Callable[[], bool]) -> bool:
        state, settings = self._state, self._settings
        if state.step == 0:
            self._publish(self._validate())
            self._record_samples()
        while state.step < settings.max_steps:
            values = self._train_step()
            is_validation_due = state.step == settings.max_steps or state.step % settings.eval_interval == 0
            validation = self._validate() if is_validation_due else {}
            self._publish(values | validation)
            if validation:
                state.note_validation(self._latest)
            if state.step == settings.max_steps or self._stops_early():
                break
            if should_stop() and self._save_before_stopping(should_stop):
                return False
            is_saved = self._checkpoint_is_due() and self._save_or_skip()
            if settings.keep_best and state.best_step == state.step and not is_saved:
                when_there_is_room(partial(self._save, resumable=False), "save the best model", self._report)
        self._check_final_weights()
        self._record_samples()
        save = partial(self._save, resumable=False, final=True)
        when_there_is_room(save, "save the final model", self._report)
        return True

    def _stops_early(self) -> bool:
        state, patience = self._state, self._settings.early_stopping_patience
        if patience is None or state.validations_since_best < patience:
            return False
        since = f"step {state.best_step}" if state.best_step else "the start"
        text = f"Stopping early, at step {state.step}: validation has not improved since {since}."
        self._report(Message(text, data={"best_step": state.best_step}))
        return True

    def _train_step(self) -> dict[str, float]:
        state, settings, seed = self._state, self._settings, self._job.spec.seed
        began, step = time.perf_counter(), state.step + 1
        method = METHODS[self._job.spec.method]
        make_batch = partial(self._algorithm.make_batch, step, self._job.examples_at(step))
        batch = when_there_is_room(make_batch, f"train step {step}", self._report)  # a grader may write files
        if not batch.rows:
            state.step = step
            return batch.metrics(torch.empty(0))
        result = self._engine.step(
            batch.rows,
            batch.objective,
            learning_rate=settings.learning_rate_at(step),
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
            dropout_seed=derive_seed(seed, "dropout", step) if method.dropout else None,
        )
        state.step = step
        state.trained_tokens += sum(row.trained_tokens for row in batch.rows)
        state.skips_in_a_row = 0 if result.applied else state.skips_in_a_row + 1
        if result.applied or not self._probe_rows:
            self._probe_rows = batch.rows[:1]
        if not result.applied:
            self._report_skip(result.loss, result.grad_norm)
        accuracy = {"train_mean_token_accuracy": result.is_top.double().mean().item()}
        return {
            "train_loss": result.loss,
            **(accuracy if method.data == "demonstrations" else {}),
            **batch.metrics(result.scores),
            **({} if result.router_loss is None else {"router_loss": result.router_loss}),
            "learning_rate": settings.learning_rate_at(step),
            "grad_norm": result.grad_norm,
            "tokens_per_second": sum(map(len, batch.rows)) / (time.perf_counter() - began),
            **_memory_in_use(self._engine.device),
        }

    def _report_skip(self, loss: float, grad_norm: float) -> None:
        state = self._state
        cause = f"its loss is {loss:.4g} and its gradient norm is {grad_norm:.4g}"
        self._report(Message(f"Step {state.step} changed no weight: {cause}.", "warn", {"step": state.step}))
        most = _MOST_SKIPS_AT_THE_END if state.step == self._settings.max_steps else _MOST_SKIPS_IN_A_ROW
        if state.skips_in_a_row >= min(most, self._settings.max_steps):
            raise TrainingError(
                f"The {state.skips_in_a_row} steps up to step {state.step} all had a loss or gradient that is not "
                "finite. Lower learning_rate, or check the model's weights.",
                param="learning_rate",
            )

    def _check_final_weights(self) -> None:
        """No later step would notice that the last update has ruined the model."""
        if self._probe_rows and not self._engine.score(self._probe_rows).isfinite().all():
            raise TrainingError(
                f"Training diverged: after step {self._state.step} the model's output is not finite, so it was not "
                "saved. Lower learning_rate or weight_decay.",
                param="learning_rate",
            )

    def _validate(self) -> dict[str, float]:
        validate = partial(self._algorithm.validate, self._state.step)
        return when_there_is_room(validate, "validate", self._report) if self._job.validation else {}

    def _record_samples(self) -> None:
        record = partial(self._algorithm.record_samples, self._state.step)
        when_there_is_room(record, "generate samples", self._report)

    def _publish(self, values: dict[str, float]) -> None:
        self._latest = {name: value if math.isfinite(value) else None for name, value in values.items()}
        if values:
            self._report(Metrics(self._state.step, self._latest, self._state.trained_tokens))

    def _checkpoint_is_due(self) -> bool:
        if interval := self._settings.checkpoint_interval:
            return self._state.step % interval == 0
        due = self._timer.due if merit(self._latest) is None else self._timer.due_if_validated
        return self._settings.resumable and time.monotonic() >= due

    def _save_or_skip(self) -> bool:
        try:
            self._save(resumable=self._settings.resumable)
        except WriteError as error:
            self._timer.saved(time.monotonic(), time.monotonic())
            self._report(Message(f"The checkpoint of step {self._state.step} is skipped. {error}", "warn"))
            return False
        return True

    def _save_before_stopping(self, should_stop: Callable[[], bool]) -> bool:
        """Returns False if the stop was called off while the checkpoint waited for room on the disk."""
        if not self._settings.resumable:
            if self._checkpoint_is_due():
                self._save_or_skip()
            return True
        tries = itertools.count()

        def save() -> bool:
            is_retry = next(tries) > 0
            if is_retry and not should_stop():
                return False
            self._save(resumable=True)
            return True

        return when_there_is_room(save, f"save step {self._state.step} before stopping", self._report)

    def _save(self, *, resumable: bool, final: bool = False) -> None:
        job, state, lora, began = self._job, self._state, self._settings.lora, time.monotonic()
        folder = self._folder / f"step-{state.step:06d}"
        resolved = dataclasses.replace(self._settings, optimizer_state=state.layout).as_hyperparameters()
        export = Export(
            files=job.files,
            skeleton=job.skeleton,
            tokenizer=job.renderer.tokenizer,
            stop_token_ids=job.renderer.stop_token_ids,
            merge=bool(final and lora and lora.merge),
            method=job.spec.method,
            settings=dataclasses.asdict(resolved) | {"seed": job.spec.seed},
            data_sha256=state.data_sha256,
            step=state.step,
            metrics=self._latest,
        )
        progress = dataclasses.asdict(state) if resumable else None
        files = self._engine.save(folder, export, progress, self._algorithm.attachments)
        if resumable:
            self._timer.saved(began, time.monotonic())
        kind: Final = "adapter" if export.is_adapter else "model"
        self._report(Saved(state.step, folder, files, kind, resumable, final, self._latest))


def _memory_in_use(device: torch.device) -> dict[str, float]:
    memory: dict[str, float] = {"host_memory_bytes": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        memory["gpu_memory_bytes"] = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    return memory
