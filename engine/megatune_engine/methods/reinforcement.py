"""Reinforcement with GRPO: sample a group of replies to each prompt, grade them, and favour the better ones."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress, cycle, islice

import torch

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.data.examples import Example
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
from megatune_engine.methods.grpo import ClippedPolicy, group_advantages, has_spread
from megatune_engine.methods.replies import PolicySampler
from megatune_engine.methods.rewards import with_ungraded_last
from megatune_engine.methods.rollouts import RolloutSampler, check_tools_usable
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.rollouts import with_rollouts
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Message, Reporter, Samples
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
        "max_turns": Setting(1, between(1, 1000)),  # `prepare_job` allows more where there is an environment
        "mask_truncated": Setting(False, EITHER),
        "drop_flat_groups": Setting(False, EITHER),
        "normalize_advantages": Setting(True, EITHER),
    },
    learning_rate=1e-6,
    lr_schedule="constant",
    eval_samples=64,
    max_batch_size=16,
)
_KEPT_REPLIES = 8
_EXTRA_ROUNDS = 3  # of sampling in a step, to replace flat groups
_ALARMING_GAP = 0.1  # nats a token, several times what bf16 rounding gives
_WARN_AT = (1, 10, 100, 1000)  # occurrences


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
        self._occurrences: Counter[str] = Counter()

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
        """Every reply and every row must hold what the grader reads."""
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
        groups = self._groups(examples, seed)
        curves = groups.curves() | rollout_curves(
            "train", groups.members, tools=bool(self.job.spec.environment)
        )
        shows_replies = step in (1, settings.max_steps) or step % settings.eval_interval == 0
        if shows_replies and not self.job.validation:
            self._keep(step, groups.members)
        if self.own["drop_flat_groups"]:
            groups, curves["train_extra_groups"] = self._without_flat_groups(groups, examples, seed)
        self._warn_if_nothing_to_learn(step, groups)

        advantages = group_advantages(groups.rewards, normalize=self.own["normalize_advantages"]).flatten()
        has_loss = groups.has_loss.flatten()
        rollouts = [member.rollout for member in compress(groups.members, has_loss)]
        rows = [rollout.row for rollout in rollouts]
        lengths = torch.tensor([len(rollout.log_probs) for rollout in rollouts], dtype=torch.int64)
        temperature, device, reference = self.own["temperature"], self.engine.device, None
        if rows and self._reference is not None:
            reference = self.engine.score(rows, temperature=temperature, frozen=self._reference).to(device)
        objective = ClippedPolicy(
            advantages=advantages[has_loss].repeat_interleave(lengths).to(device, torch.float32),
            sampled=torch.tensor(
                [value for rollout in rollouts for value in rollout.log_probs], device=device
            ),
            reference=reference,
            beta=self.own["beta"],
            temperature=temperature,
        )
        return TrainingBatch(
            rows,
            objective,
            lambda scores: curves | (self._checked(step, objective.metrics(scores)) if rows else {}),
        )

    def validate(self, step: int) -> dict[str, float]:
        """One rollout of each of the first prompts. The draws are the same each time, so only the model differs."""
        assert self.job.validation is not None
        if not (prompts := self.job.validation[: self.job.hyperparameters.eval_samples]):
            return {}
        graded = self._roll_out(prompts, derive_seed(self.job.spec.seed, "validation"))
        self._keep(step, graded)
        return rollout_curves("valid", graded, tools=bool(self.job.spec.environment))

    def _groups(self, examples: Sequence[int], seed: int) -> Groups:
        prompts = [self.job.training[index] for index in examples for _ in range(self.own["group_size"])]
        return Groups(self._roll_out(prompts, seed), self.own["group_size"], self.own["mask_truncated"])

    def _without_flat_groups(self, first: Groups, examples: Sequence[int], seed: int) -> tuple[Groups, int]:
        """Replaces the groups that teach nothing with those of other prompts. Also returns how many it sampled."""
        wanted, own = len(examples), set(examples)
        shuffled = permutation(len(self.job.training), seed)[: (_EXTRA_ROUNDS + 1) * wanted].tolist()
        spare = cycle(sorted(shuffled, key=lambda index: index in own))
        kept, sampled = first.that_teach(), wanted
        for extra_round in range(_EXTRA_ROUNDS):
            if (missing := wanted - len(kept)) <= 0:
                break
            # As many as should be enough, going by the share that has taught so far.
            count = min(wanted, math.ceil(missing * sampled / max(len(kept), 1)))
            kept += self._groups(
                list(islice(spare, count)), derive_seed(seed, "extra", extra_round)
            ).that_teach()
            sampled += count
        return kept.first(wanted) if kept else first, sampled - wanted

    def _roll_out(self, prompts: Sequence[Example], seed: int) -> list[Graded]:
        rollouts = self._rollouts.roll_out(prompts, seed)
        completions = [Completion(each.item, each.last, each.earlier) for each in rollouts]
        grades = with_ungraded_last(self._grader.grade(completions, self._grading))
        config, fields = self.job.spec.grader or {}, self._grader.sample_fields
        if warning := think_tag_warning(
            config, fields, self._policy.parser, [each.last for each in rollouts]
        ):
            self._warn("think tags", warning)
        if errors := [grade.error for grade in grades if grade.error]:
            self._warn(
                "grader",
                f"The grader failed on {len(errors)} of {len(grades)} replies. The first: {errors[0]}",
            )
        results = [result for rollout in rollouts for result in rollout.results]
        if errors := [result.text for result in results if result.failed]:
            self._warn(
                "tools", f"{len(errors)} of {len(results)} tool calls failed. The first gave: {errors[0]}"
            )
        if self.job.spec.environment and not results:
            self._warn(
                "no calls",
                f"None of {len(rollouts)} rollouts called a tool. List the tools in the rows, raise max_new_tokens, "
                "or teach the calls with supervised training first.",
            )
        return list(map(Graded, rollouts, grades))

    def _keep(self, step: int, graded: Sequence[Graded]) -> None:
        kept = [
            self._policy.sample(rollout.opening, rollout.last, grade.reward, rollout.earlier)
            for rollout, grade in graded[:_KEPT_REPLIES]
        ]
        self.report(Samples(step, tuple(kept)))

    def _warn_if_nothing_to_learn(self, step: int, groups: Groups) -> None:
        if not groups.has_loss.any():
            self._warn(
                "cut",
                f"Step {step} changed no weight: every reply was cut off, and mask_truncated leaves those out. "
                "Raise max_new_tokens, max_turns or max_seq_len.",
            )
        elif not has_spread(groups.rewards).any():
            self._warn(
                "spread",
                f"Nothing can be learned from step {step}: within each group, every reply got the same "
                "reward. Try a grader that gives partial credit, a larger group_size or temperature, or "
                "supervised training first.",
            )

    def _checked(self, step: int, curves: dict[str, float]) -> dict[str, float]:
        if (gap := curves["train_logprob_gap"]) > _ALARMING_GAP:
            self._warn(
                "gap",
                f"At step {step}, the sampler's and the trainer's log-probabilities differ by {gap:.2f} a token. "
                "The replies may not come from the model that is being trained.",
            )
        return curves

    def _warn(self, kind: str, text: str) -> None:
        self._occurrences[kind] += 1
        if (count := self._occurrences[kind]) in _WARN_AT:
            self.report(Message(text if count == 1 else f"{text} (This has happened {count} times.)", "warn"))


def _grader_of(job: PreparedJob) -> Grader:
    assert job.spec.grader is not None
    return parse_grader(job.spec.grader, allow_python=job.spec.allow_python_graders)


def _grading_context(job: PreparedJob, device: str, report: Reporter) -> GradingContext:
    return GradingContext(job.spec.grader_models, device, report, job.renderer.now, job.spec.judges)


def _parts_of(grader: Grader) -> list[Grader]:
    return list(grader.graders.values()) if isinstance(grader, Multi) else [grader]


def _has_local_model(grader: Grader, job: PreparedJob) -> bool:
    return any(name in job.spec.grader_models for name in grader.classifier_names | grader.judge_names)
