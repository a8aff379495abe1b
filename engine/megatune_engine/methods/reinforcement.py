"""Reinforcement with GRPO: sample a group of replies to each prompt, grade them, and favour the better ones."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import compress, cycle, islice

import torch
from torch import Tensor

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.data.examples import Example, Row
from megatune_engine.data.order import permutation
from megatune_engine.errors import ConfigError, DataError
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.graders import Completion, Grader, GradingContext, GradingError, parse_grader
from megatune_engine.graders.environment import check_environment, running
from megatune_engine.graders.models import model_units
from megatune_engine.graders.multi import Multi
from megatune_engine.graders.reply_parts import check_parts_readable, think_tag_warning
from megatune_engine.methods.base import Algorithm, TrainingBatch
from megatune_engine.methods.groups import Graded, Groups, rollout_curves
from megatune_engine.methods.grpo import ClippedPolicy, group_advantages
from megatune_engine.methods.replies import PolicySampler
from megatune_engine.methods.rewards import with_ungraded_last
from megatune_engine.methods.rollout_warnings import RolloutWarnings
from megatune_engine.methods.rollouts import RolloutSampler, check_tools_usable
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.rollouts import with_rollouts
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Reporter, Samples
from megatune_engine.rules import EITHER, FRACTION, NOT_NEGATIVE, POSITIVE, between
from megatune_engine.store.units import group_into_units
from megatune_engine.system.seeds import derive_seed

DESCRIPTION = MethodDescription(
    title="Reinforcement",
    summary="Sample replies, grade them, and favour the better ones.",
    data="prompts",
    hyperparameters={
        "beta": Setting(0.02, NOT_NEGATIVE),
        "group_size": Setting(8, between(2)),
        "max_new_tokens": Setting(256, between(1)),
        "temperature": Setting(1.0, POSITIVE),
        "top_p": Setting(1.0, FRACTION),
        "max_turns": Setting(1, between(1, 1000)),  # `prepare_job` raises it if there is an environment
        "mask_truncated": Setting(False, EITHER),
        "drop_flat_groups": Setting(False, EITHER),
        "normalize_advantages": Setting(True, EITHER),
    },
    learning_rate=1e-6,
    lr_schedule="constant",
    eval_samples=64,
    max_batch_size=16,
)
_SAMPLES_SHOWN = 8
_EXTRA_ROUNDS = 3  # of sampling in a step, to replace flat groups


class Reinforcement(Algorithm):
    """Every step samples from the newest weights and makes one update, so nothing is carried between steps."""

    def setup(self) -> None:
        self._grader = _grader_of(self.job)
        self._grading = _grading_context(self.job, str(self.engine.device), self.report)
        for part in _parts_of(self._grader):
            if _has_local_model(part, self.job):  # `preflight` has prepared the others
                part.prepare(self._grading)
        self._policy = PolicySampler(self.job, self.engine, self.report, overlapped=True)
        self._rollouts = RolloutSampler(self.job, self._policy, self.report)
        self._reference = self.engine.frozen_copy() if self.own["beta"] else None
        self._warnings = RolloutWarnings(self.report)

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        own, units = inputs.hyperparameters.own, group_into_units(inputs.skeleton)
        trained = sum(block.bytes for unit in units.in_order for block in unit.trained_blocks)
        graders = [model_units(source, units.dtype) for source in inputs.grader_models]
        extras = {
            "reference weights": trained if own["beta"] else 0,
            "reward models": sum(grader.bytes for grader in graders),
        }
        workload = dataclasses.replace(
            workload, host_extras=workload.host_extras | extras, scores_each_step=bool(own["beta"])
        )
        sizes = {name: own[name] for name in ("group_size", "max_new_tokens", "max_turns")}
        return with_rollouts(workload, inputs, graders, **sizes)

    @classmethod
    def check(cls, job: PreparedJob) -> None:
        """The grader must be able to read what it asks for, from the model's replies and from every row."""
        if job.hyperparameters.keep_best and not job.hyperparameters.eval_samples:
            raise ConfigError(
                "With eval_samples at 0 nothing is validated, so no step is the best.", param="eval_samples"
            )
        grader, parser = _grader_of(job), ReplyParser(job.renderer)
        grader.check(_grading_context(job, "cpu", lambda report: None))
        check_parts_readable(grader.sample_fields, parser, job.files.name)
        if job.spec.environment:
            check_environment(job.spec.environment, allow_python=job.spec.allow_python_graders)
            check_tools_usable(job, parser)
        for dataset in filter(None, (job.training, job.validation)):
            for source, examples in dataset.by_file():
                for number, example in examples:
                    try:
                        grader.check_item(example.item or {})
                    except GradingError as error:
                        place = f"{source.file.name}, example {number}"
                        message = f"{place}, lacks a field that the grader reads. {error}"
                        raise DataError(message, param=source.param) from None

    @classmethod
    def preflight(cls, job: PreparedJob, report: Reporter) -> None:
        """Ask each remote judge its test question, and load each Python grader and the environment."""
        context = _grading_context(job, "cpu", report)
        for part in _parts_of(_grader_of(job)):
            if not _has_local_model(part, job):
                part.prepare(context)
        if job.spec.environment:
            with running(job.spec.environment):
                pass

    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        settings, seed = self.job.hyperparameters, derive_seed(self.job.spec.seed, "rollout", step)
        groups = self._sample_groups(examples, seed)
        curves = groups.curves() | self._rollout_curves("train", groups.members)
        shows_replies = step in (1, settings.max_steps) or step % settings.eval_interval == 0
        if shows_replies and not self.job.validation:
            self._report_samples(step, groups.members)
        if self.own["drop_flat_groups"]:
            groups, curves["train_extra_groups"] = self._replace_flat_groups(groups, examples, seed)
        self._warnings.check_groups(step, groups)
        rows, objective = self._rows_and_objective(groups)

        def metrics(scores: Tensor) -> dict[str, float]:
            if not rows:
                return curves
            of_tokens = objective.metrics(scores)
            self._warnings.check_logprob_gap(step, of_tokens["train_logprob_gap"])
            return curves | of_tokens

        return TrainingBatch(rows, objective, metrics)

    def validate(self, step: int) -> dict[str, float]:
        """One rollout of each of the first prompts. The draws are the same each time, so only the model differs."""
        assert self.job.validation is not None
        if not (prompts := self.job.validation[: self.job.hyperparameters.eval_samples]):
            return {}
        graded = self._roll_out(prompts, derive_seed(self.job.spec.seed, "validation"))
        self._report_samples(step, graded)
        return self._rollout_curves("valid", graded)

    def _rows_and_objective(self, groups: Groups) -> tuple[list[Row], ClippedPolicy]:
        """For the rollouts that carry loss. Each token gets its rollout's advantage."""
        temperature, device = self.own["temperature"], self.engine.device
        advantages = group_advantages(groups.rewards, normalize=self.own["normalize_advantages"]).flatten()
        has_loss = groups.has_loss.flatten()
        rollouts = [member.rollout for member in compress(groups.members, has_loss)]
        rows = [rollout.row for rollout in rollouts]
        lengths = torch.tensor([len(rollout.log_probs) for rollout in rollouts], dtype=torch.int64)
        log_probs = [value for rollout in rollouts for value in rollout.log_probs]
        reference = None
        if rows and self._reference is not None:
            reference = self.engine.score(rows, temperature=temperature, frozen=self._reference).to(device)
        return rows, ClippedPolicy(
            advantages=advantages[has_loss].repeat_interleave(lengths).to(device, torch.float32),
            sampled=torch.tensor(log_probs, device=device),
            reference=reference,
            beta=self.own["beta"],
            temperature=temperature,
        )

    def _sample_groups(self, examples: Sequence[int], seed: int) -> Groups:
        prompts = [self.job.training[index] for index in examples for _ in range(self.own["group_size"])]
        return Groups(self._roll_out(prompts, seed), self.own["group_size"], self.own["mask_truncated"])

    def _replace_flat_groups(self, groups: Groups, examples: Sequence[int], seed: int) -> tuple[Groups, int]:
        """Swap the groups that have no advantage for those of other prompts. Also returns how many more it sampled."""
        wanted, own = len(examples), set(examples)
        shuffled = permutation(len(self.job.training), seed)[: (_EXTRA_ROUNDS + 1) * wanted].tolist()
        # The step's own prompts come last, so that only a small data set samples them again.
        spare = cycle(sorted(shuffled, key=lambda index: index in own))
        kept, sampled = groups.without_flat(), wanted
        for extra_round in range(_EXTRA_ROUNDS):
            if (missing := wanted - len(kept)) <= 0:
                break
            # As many as should be enough, going by the share of groups that were kept so far.
            count = min(wanted, math.ceil(missing * sampled / max(len(kept), 1)))
            extra = self._sample_groups(list(islice(spare, count)), derive_seed(seed, "extra", extra_round))
            kept += extra.without_flat()
            sampled += count
        return (kept.first(wanted) if kept else groups), sampled - wanted

    def _roll_out(self, prompts: Sequence[Example], seed: int) -> list[Graded]:
        rollouts = self._rollouts.roll_out(prompts, seed)
        completions = [Completion(each.item, each.last, each.earlier) for each in rollouts]
        grades = with_ungraded_last(self._grader.grade(completions, self._grading))
        config, replies = self.job.spec.grader or {}, [each.last for each in rollouts]
        if warning := think_tag_warning(config, self._grader.sample_fields, self._policy.parser, replies):
            self._warnings.warn("think tags", warning)
        self._warnings.check_grades(grades)
        if self.job.spec.environment:
            self._warnings.check_tool_calls(rollouts)
        return list(map(Graded, rollouts, grades))

    def _rollout_curves(self, split: str, graded: Sequence[Graded]) -> dict[str, float]:
        return rollout_curves(split, graded, tools=bool(self.job.spec.environment))

    def _report_samples(self, step: int, graded: Sequence[Graded]) -> None:
        samples = [
            self._policy.sample(rollout.opening, rollout.last, grade.reward, rollout.earlier)
            for rollout, grade in graded[:_SAMPLES_SHOWN]
        ]
        self.report(Samples(step, tuple(samples)))


def _grader_of(job: PreparedJob) -> Grader:
    assert job.spec.grader is not None
    return parse_grader(job.spec.grader, allow_python=job.spec.allow_python_graders)


def _grading_context(job: PreparedJob, device: str, report: Reporter) -> GradingContext:
    return GradingContext(job.spec.grader_models, device, report, job.renderer.now, job.spec.judges)


def _parts_of(grader: Grader) -> list[Grader]:
    return list(grader.graders.values()) if isinstance(grader, Multi) else [grader]


def _has_local_model(grader: Grader, job: PreparedJob) -> bool:
    return any(name in job.spec.grader_models for name in grader.classifier_names | grader.judge_names)
