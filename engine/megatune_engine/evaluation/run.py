"""An evaluation from start to end: each model in turn answers every row, a round of rows at a time."""

import gc
import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from megatune_engine.errors import DataError
from megatune_engine.evaluation.candidate import Candidate
from megatune_engine.evaluation.cases import Case, read_cases
from megatune_engine.evaluation.outcomes import Outcome, write_results
from megatune_engine.evaluation.scoring import score
from megatune_engine.evaluation.spec import EvaluationSpec
from megatune_engine.generation.loaded_model import LoadedModel
from megatune_engine.graders import Grader, GradingContext, parse_grader
from megatune_engine.graders.models import model_bytes
from megatune_engine.graders.reply_parts import check_parts_readable
from megatune_engine.models.hub import locate
from megatune_engine.models.hub_errors import NotCachedError, with_retries
from megatune_engine.reports import Message, Progress, Report, Reporter, Saved
from megatune_engine.system.disk_io import sync_to_disk
from megatune_engine.system.streams import compute_dtype, open_streams
from megatune_engine.training.machine_setup import set_up_machine
from megatune_engine.training.waiting import when_there_is_room

# Rows that are answered together. Rounding depends on which replies share a batch, so the size is fixed: a resumed
# evaluation then has the rounds of an unbroken one.
ROUND = 256
_SAVE_SECONDS = 600
_PRECHECKED_ROWS = 100
_STATE = "outcomes.json"


def precheck(spec: EvaluationSpec) -> None:
    """Raises what `evaluate` would about the models. It reads only the first rows: `check_questions` reads all."""
    limit = min(spec.questions.limit or _PRECHECKED_ROWS, _PRECHECKED_ROWS)
    cases: list[Case] = []
    with suppress(DataError):  # these rows may all be left out, and later ones not
        cases, _ = read_cases(replace(spec.questions, limit=limit))
    with suppress(NotCachedError):
        _checked_candidates(spec, cases)


def evaluate(
    spec: EvaluationSpec,
    *,
    folder: Path,
    report: Reporter = lambda report: None,
    device: str = "auto",
    resume_from: Path | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    host_bytes: int | None = None,
    cores: int | None = None,
) -> bool:
    """Its arguments and result are those of `train`. A checkpoint's step counts the rows done, over all models."""
    machine = set_up_machine(
        device, folder, report, activity="Evaluating", host_bytes=host_bytes, cores=cores
    )
    cases, warnings = read_cases(spec.questions)
    for warning in warnings:
        report(Message(warning, "warn"))
    saved = json.loads((resume_from / "state" / _STATE).read_text()) if resume_from else {}
    spec = with_retries(partial(_pinned, spec, saved.get("revisions", {})), report)
    candidates = with_retries(lambda: _checked_candidates(spec, cases, report), report)
    dtype = compute_dtype(on_gpu=machine.has_gpu)
    grader_bytes = with_retries(
        lambda: sum(model_bytes(each, dtype) for each in spec.grader_models.values()), report
    )
    for candidate in candidates:
        candidate.require_room(machine.host_bytes, dtype, grader_bytes)

    revisions = {name: source.revision for name, source in spec.grader_models.items()}
    revisions |= {candidate.name: candidate.files.revision for candidate in candidates}
    run = _Run(spec, cases, revisions, folder, report, device)
    run.outcomes = [Outcome(**each) for each in saved.get("outcomes", ())]
    for number, candidate in enumerate(candidates):
        is_done = len(run.outcomes) >= (number + 1) * len(cases)
        if not is_done and not run.finish(candidate, should_stop):
            return False
        gc.collect()  # frees this model's weights before the next one's are loaded
    when_there_is_room(run.save_results, "save the results", report)
    return True


class _Run:
    def __init__(
        self,
        spec: EvaluationSpec,
        cases: list[Case],
        revisions: dict[str, str | None],
        folder: Path,
        report: Reporter,
        device: str,
    ) -> None:
        self.outcomes: list[Outcome] = []  # model after model
        self._spec = spec
        self._cases = cases
        self._revisions = revisions
        self._folder = folder
        self._report = report
        self._device = device
        self._total = len(spec.models) * len(cases)
        self._grader = _grader_of(spec)
        self._grading = GradingContext(
            spec.grader_models, device, self._report_as_whole, spec.now, spec.judges
        )
        if self._grader:
            self._grader.prepare(self._grading)

    def finish(self, candidate: Candidate, should_stop: Callable[[], bool]) -> bool:
        """Answer and score the rows that `candidate` has left. Returns False if it was stopped."""
        count = len(self._cases)
        self._report(Message(f"Evaluating {candidate.name} on {count:,} {'row' if count == 1 else 'rows'}."))
        with closing(open_streams(self._device, self._report)) as streams:
            model = LoadedModel(candidate.files, streams, self._report_as_whole)
            saved_at = time.monotonic()
            for start in range(len(self.outcomes) % count, count, ROUND):
                cases = self._cases[start : start + ROUND]
                grade = partial(score, cases, candidate.answer(model, cases), self._grader, self._grading)
                self.outcomes += when_there_is_room(grade, "grade the replies", self._report)
                self._report(Progress("evaluating", len(self.outcomes), self._total, "rows"))
                if is_last := start + ROUND >= count:
                    self._warn(candidate.name, self.outcomes[-count:])
                if len(self.outcomes) == self._total:
                    break
                is_stopping = should_stop()
                if is_last or is_stopping or time.monotonic() > saved_at + _SAVE_SECONDS:
                    when_there_is_room(self._save_state, "save the replies so far", self._report)
                    saved_at = time.monotonic()
                if is_stopping:
                    return False
        return True

    def save_results(self) -> None:
        count = len(self._cases)
        by_model = {
            name: self.outcomes[n * count : (n + 1) * count] for n, name in enumerate(self._spec.models)
        }
        self._save("model", lambda folder: write_results(folder, self._cases, by_model))

    def _save_state(self) -> None:
        state = json.dumps({"revisions": self._revisions, "outcomes": list(map(asdict, self.outcomes))})
        self._save("state", lambda folder: (folder / _STATE).write_text(state))

    def _save(self, part: str, write: Callable[[Path], object]) -> None:
        step, is_final = len(self.outcomes), part == "model"
        folder = self._folder / f"step-{step:06d}"
        (folder / part).mkdir(parents=True, exist_ok=True)
        write(folder / part)
        sync_to_disk(*folder.rglob("*"), folder, self._folder)
        self._report(Saved(step, folder, (), "results", not is_final, is_final, {}))

    def _report_as_whole(self, report: Report) -> None:
        """Progress within a round would restart at 0 in every round, so the whole evaluation's takes its place."""
        if isinstance(report, Progress) and report.phase in ("generating", "validating"):
            report = Progress("evaluating", len(self.outcomes), self._total, "rows")
        self._report(report)

    def _warn(self, model: str, outcomes: Sequence[Outcome]) -> None:
        of_all = f"of {len(outcomes):,} rows"
        if cut := sum(outcome.finish_reason == "length" for outcome in outcomes):
            limit = f"max_new_tokens ({self._spec.max_new_tokens:,}) or the end of its context"
            self._report(Message(f"On {cut:,} {of_all}, the reply of {model} was cut at {limit}.", "warn"))
        ungraded = [each.error for each in outcomes if each.error and each.score is None]
        partly_graded = [each.error for each in outcomes if each.error and each.score is not None]
        for errors, what in (
            (ungraded, "could not be graded"),
            (partly_graded, "was graded by only some parts"),
        ):
            if errors:
                text = f"On {len(errors):,} {of_all}, {model} {what}. The first: {errors[0]}"
                self._report(Message(text, "warn"))


def _pinned(spec: EvaluationSpec, earlier: dict[str, str | None]) -> EvaluationSpec:
    """`spec` with revisions, so that a new commit on the hub changes no model between its first row and its last.

    `earlier` has those of the checkpoint. A candidate that has none needs none: it keeps the files that it first finds.
    """
    graders = {
        name: replace(source, revision=earlier.get(name) or locate(source).revision)
        for name, source in spec.grader_models.items()
    }
    known = {name: source.revision for name, source in graders.items()} | earlier
    models = {
        name: replace(source, revision=known.get(name) or source.revision)
        for name, source in spec.models.items()
    }
    return replace(spec, models=models, grader_models=graders)


def _checked_candidates(
    spec: EvaluationSpec, cases: Sequence[Case], report: Reporter = lambda report: None
) -> list[Candidate]:
    """Check every model at the start, so that a fault in the last one does not show only after hours of work."""
    candidates: list[Candidate] = []
    if grader := _grader_of(spec):
        grader.check(GradingContext(spec.grader_models, "cpu", report, spec.now, spec.judges))
    for name in spec.models:
        report(Progress("tokenizing", len(candidates), len(spec.models), "models"))
        candidates.append(candidate := Candidate(name, spec))
        if grader:
            check_parts_readable(grader.sample_fields, candidate.parser, name)
        try:
            candidate.check(cases)
        except DataError as error:
            error.param = "file"
            raise
    return candidates


def _grader_of(spec: EvaluationSpec) -> Grader | None:
    config = spec.questions.grader
    return None if config is None else parse_grader(config, allow_python=spec.allow_python_graders)
