"""The model that a student is distilled from. It streams over the data once, with the machine to itself."""

import contextlib
import dataclasses
import gc
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from megatune_engine.checkpoints.loading import frozen_skeleton, load_frozen
from megatune_engine.data.examples import Example, Row
from megatune_engine.data.findings import excerpt
from megatune_engine.errors import CapacityError, ConfigError, EngineError, ModelError
from megatune_engine.generation.inference_memory import context_length
from megatune_engine.graders.classifier import is_classifier
from megatune_engine.methods.base import TOKENS_A_PASS, passes
from megatune_engine.methods.teacher_file import Distributions, digest_of, record_type, write_distributions
from megatune_engine.models.hub import locate
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.plan import Plan, needs_in_words
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Workload
from megatune_engine.reports import Message, Progress, Report, Reporter
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.objectives import TopK
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.disk_space import lack_of_space
from megatune_engine.system.machine import Machine
from megatune_engine.system.streams import compute_dtype, open_streams
from megatune_engine.system.wording import duration


class Teacher:
    """Checks, plans and runs the teacher's pass. It holds the weights only during `score`."""

    def __init__(self, job: PreparedJob) -> None:
        assert job.spec.teacher
        self._job, self._own = job, job.hyperparameters.own
        with _blaming_the_teacher():
            self._files = locate(job.spec.teacher)
            self._tokenizer = self._files.load_tokenizer()
        self._name = job.spec.teacher.adapter_name or self._files.name
        # Models of one family often pad the same vocabulary to different sizes.
        self._vocabulary = min(each.config.get_text_config().vocab_size for each in (self._files, job.files))
        self._longest_row = job.longest_row

    def check(self) -> None:
        if is_classifier(self._files):
            raise ModelError(f"{self._name} is a reward model: it predicts no tokens.", param="teacher")
        self._check_vocabulary()
        if self._own["top_k"] >= self._vocabulary:
            raise ConfigError(
                f"top_k must be below the vocabulary's {self._vocabulary:,} tokens.", param="top_k"
            )
        if self._longest_row > (positions := context_length(self._files.config)):
            raise ConfigError(
                f"The longest row has {self._longest_row:,} tokens, but {self._name} has only {positions:,} "
                "positions. Lower max_seq_len.",
                param="max_seq_len",
            )

    def seconds_on(self, machine: Machine) -> float:
        """How long the pass should take. Raises CapacityError if the teacher does not fit."""
        with _blaming_the_teacher():
            skeleton = frozen_skeleton(self._files, compute_dtype(on_gpu=machine.has_gpu))
        _, plan = self._plan(skeleton, machine)
        scoring = dataclasses.replace(self._workload(), steps=0, scored_tokens=self._tokens)
        return Planner(skeleton, scoring, machine).time(plan).total_seconds

    def score(self, machine: Machine, device: str, report: Reporter) -> dict[str, Path]:
        """Writes its distribution at each trained token that the job will read. Returns the files, by name."""
        estimate = duration(self.seconds_on(machine))
        total = sum(row.trained_tokens for row in self._rows())
        if lack := lack_of_space(self._job.scratch, total * record_type(self._own["top_k"]).itemsize):
            raise CapacityError(
                f"The disk has no room for the teacher's tokens: {lack}. Lower top_k.", param="top_k"
            )
        report(
            Message(f"First the teacher, {self._name}, reads the data. That should take about {estimate}.")
        )
        if self._tokenizer.chat_template != self._job.renderer.tokenizer.chat_template:
            report(
                Message("The teacher reads the rows in the student's chat template, which is not its own.")
            )
        with _blaming_the_teacher():
            found = self._distributions(machine, device, report, total)
            files = write_distributions(self._job.scratch, self._own["top_k"], found)
        gc.collect()  # the teacher's weights must be gone before the student's load
        torch.cuda.empty_cache()
        return files

    def _distributions(
        self, machine: Machine, device: str, report: Reporter, total: int
    ) -> Iterator[tuple[list[Row], Distributions]]:
        skeleton, store = load_frozen(self._files, compute_dtype(on_gpu=machine.has_gpu), report)
        planner, plan = self._plan(skeleton, machine)
        done = 0

        def replanned(smaller: Plan) -> StepPlan:
            nonlocal plan
            plan = smaller
            return plan.step

        def report_in_tokens(given: Report) -> None:
            """The engine counts layers within a pass, and the user wants the progress of all the passes."""
            report(Progress("teaching", done, total, "tokens") if isinstance(given, Progress) else given)

        top_k = TopK(self._own["top_k"], self._vocabulary, self._own["temperature"])
        with Engine(
            skeleton,
            store,
            open_streams(device, report),
            plan.step,
            report=report_in_tokens,
            shrink=lambda _: replanned(planner.shrink(plan)),
            without_compiler=lambda _: replanned(planner.without_compiler(plan)),
        ) as engine:
            for rows in passes(Example((row,)) for row in self._rows()):
                found = engine.predict(rows, shortlist=top_k)
                if found.listed_log_probs.isnan().any():
                    raise ModelError(f"The output of {self._name} is not finite. Check its weights.")
                yield rows, Distributions(found.listed_tokens, found.listed_log_probs)
                done += len(found.scores)

    def _rows(self) -> Iterator[Row]:
        """The rows that the job will read, each once."""
        job, seen = self._job, set()
        training = (job.training[index] for batch in job.first_epoch() for index in batch)
        for example in itertools.chain(training, job.validation or ()):
            for row in example.rows:
                if (digest := digest_of(row)) not in seen:
                    seen.add(digest)
                    yield row

    @property
    def _tokens(self) -> int:
        """An estimate of the tokens in `_rows`, which reads none of them."""
        job, settings = self._job, self._job.hyperparameters
        share = min(1, settings.max_steps * settings.batch_size / len(job.training))
        validation = job.validation.summary.tokens if job.validation else 0
        return math.ceil(share * job.training.summary.tokens) + validation

    def _workload(self) -> Workload:
        pass_tokens = max(self._longest_row, min(self._tokens, TOKENS_A_PASS))
        return Workload(
            tokens_per_step=pass_tokens,
            longest_row=self._longest_row,
            steps=math.ceil(self._tokens / pass_tokens / 3),  # a forward pass is a third of a step's work
            layout="full",
            step_extras={"teacher's tokens": pass_tokens * record_type(self._own["top_k"]).itemsize},
            mean_row=math.ceil(self._job.training.summary.tokens / len(self._job.training)),
        )

    def _plan(self, skeleton: Skeleton, machine: Machine) -> tuple[Planner, Plan]:
        planner = Planner(skeleton, self._workload(), machine)
        if plan := planner.fitting_plan():
            return planner, plan
        needs = needs_in_words(planner.least_needs()[1])
        raise CapacityError(
            f"The teacher, {self._name}, does not fit: it needs {needs}. Use a smaller or a quantized one.",
            param="teacher",
        )

    def _check_vocabulary(self) -> None:
        ours, theirs = self._job.renderer.tokenizer.get_vocab(), self._tokenizer.get_vocab()
        if ours == theirs:
            return
        token, _ = min(ours.items() ^ theirs.items(), key=lambda item: item[::-1])
        ids = [f"id {vocabulary[token]}" if token in vocabulary else "no id" for vocabulary in (ours, theirs)]
        advice = (
            "Leave out new_tokens" if self._job.files.new_tokens else "Use a teacher of the student's family"
        )
        raise ModelError(
            f"The vocabulary of {self._name} is not the student's: {excerpt(token)} has {ids[0]} in the student "
            f"and {ids[1]} in the teacher. {advice}.",
            param="teacher",
        )


@contextlib.contextmanager
def _blaming_the_teacher() -> Iterator[None]:
    """Errors about a model name the field `model`. Here the field to change is `teacher`."""
    try:
        yield
    except EngineError as error:
        error.param = "teacher"
        raise
