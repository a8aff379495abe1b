"""Reinforcement with GRPO: sample a group of replies to each prompt, grade them, and favour the better ones."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatune_engine.catalog import MethodDescription, Setting
from megatune_engine.data.examples import Example, Row
from megatune_engine.errors import ConfigError, DataError
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.generation.requests import Reply, Request
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.graders import Completion, Grade, Grader, GradingContext, GradingError, parse_grader
from megatune_engine.graders.models import model_bytes
from megatune_engine.graders.reply_parts import check_parts_readable, think_tag_warning
from megatune_engine.methods.base import Algorithm, TrainingBatch
from megatune_engine.methods.grpo import ClippedPolicy, group_advantages, has_spread
from megatune_engine.methods.replies import PolicySampler
from megatune_engine.methods.rewards import group_rewards, with_ungraded_last
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.rollouts import with_rollouts
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Message, Samples
from megatune_engine.rules import FRACTION, NOT_NEGATIVE, POSITIVE, between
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
    },
    learning_rate=1e-6,
    lr_schedule="constant",
    eval_samples=64,
    max_batch_size=16,
)
_KEPT_REPLIES = 8
_ALARMING_GAP = 0.1  # nats a token, several times what bf16 rounding gives
_WARN_AT = (1, 10, 100, 1000)  # occurrences


@dataclass(frozen=True)
class Rollout:
    request: Request
    reply: Reply
    parsed: ParsedReply
    grade: Grade

    @property
    def row(self) -> Row:
        tokens = np.array([*self.request.prompt, *self.reply.tokens], np.int32)
        return Row(tokens, np.arange(len(tokens)) >= len(self.request.prompt))


class Reinforcement(Algorithm):
    """Every step samples from the newest weights and makes one update, so nothing is carried between steps."""

    def setup(self) -> None:
        self._grader = _grader_of(self.job)
        models, device = self.job.spec.grader_models, str(self.engine.device)
        self._grading = GradingContext(
            models, device, self.report, self.job.renderer.now, self.job.spec.judges
        )
        self._grader.prepare(self._grading)
        self._sampler = PolicySampler(self.job, self.engine, self.report, overlapped=True)
        self._reference = self.engine.frozen_copy() if self.own["beta"] else None
        self._occurrences: Counter[str] = Counter()

    @classmethod
    def adjust_workload(cls, workload: Workload, inputs: PlanningInputs) -> Workload:
        own, units = inputs.hyperparameters.own, group_into_units(inputs.skeleton)
        trained = sum(block.bytes for unit in units.in_order for block in unit.trained_blocks)
        extras = {
            "reference weights": trained if own["beta"] else 0,
            "reward models": sum(model_bytes(source, units.dtype) for source in inputs.grader_models),
        }
        workload = dataclasses.replace(
            workload, host_extras=workload.host_extras | extras, scores_each_step=bool(own["beta"])
        )
        return with_rollouts(
            workload, inputs, group_size=own["group_size"], max_new_tokens=own["max_new_tokens"]
        )

    @classmethod
    def check(cls, job: PreparedJob) -> None:
        """Every reply and every row must hold what the grader reads."""
        if job.hyperparameters.keep_best and not job.hyperparameters.eval_samples:
            raise ConfigError(
                "With eval_samples at 0 nothing is validated, so no step is the best.", param="eval_samples"
            )
        grader = _grader_of(job)
        check_parts_readable(grader.sample_fields, ReplyParser(job.renderer), job.files.name)
        for dataset in filter(None, (job.training, job.validation)):
            for source, examples in dataset.by_file():
                for number, example in examples:
                    try:
                        grader.check_item(_item(example))
                    except GradingError as error:
                        place = f"{source.file.name}, example {number}"
                        message = f"{place}, lacks a field that the grader reads. {error}"
                        raise DataError(message, param=source.param) from None

    def make_batch(self, step: int, examples: Sequence[int]) -> TrainingBatch:
        settings = self.job.hyperparameters
        prompts = [self.job.training[index] for index in examples for _ in range(self.own["group_size"])]
        rollouts = self._roll_out(prompts, derive_seed(self.job.spec.seed, "rollout", step))
        rewards = group_rewards([rollout.grade for rollout in rollouts], self.own["group_size"])
        if not has_spread(rewards).any():
            self._warn(
                "spread",
                f"Nothing can be learned from step {step}: within each group, every reply got the same "
                "reward. Try a grader that gives partial credit, a larger group_size or temperature, or "
                "supervised training first.",
            )
        shows_replies = step in (1, settings.max_steps) or step % settings.eval_interval == 0
        if shows_replies and not self.job.validation:
            self._keep(step, rollouts)

        rows = [rollout.row for rollout in rollouts]
        lengths = torch.tensor([len(rollout.reply.tokens) for rollout in rollouts])
        advantages = group_advantages(rewards).flatten().repeat_interleave(lengths)
        log_probs = [value for rollout in rollouts for value in rollout.reply.log_probs]
        temperature, device, reference = self.own["temperature"], self.engine.device, None
        if self._reference is not None:
            reference = self.engine.score(rows, temperature=temperature, frozen=self._reference).to(device)
        objective = ClippedPolicy(
            advantages=advantages.to(device, torch.float32),
            sampled=torch.tensor(log_probs, device=device),
            reference=reference,
            beta=self.own["beta"],
            temperature=temperature,
        )
        curves = _curves("train", rollouts) | {
            "train_reward_std": rewards.std(1).mean().item(),
            "train_no_spread_share": 1 - has_spread(rewards).double().mean().item(),
        }
        return TrainingBatch(
            rows, objective, lambda scores: curves | self._checked(step, objective.metrics(scores))
        )

    def validate(self, step: int) -> dict[str, float]:
        """One reply to each of the first prompts. The draws are the same each time, so only the model differs."""
        assert self.job.validation is not None
        count = min(len(self.job.validation), self.job.hyperparameters.eval_samples)
        if not count:
            return {}
        prompts = [self.job.validation[index] for index in range(count)]
        rollouts = self._roll_out(prompts, derive_seed(self.job.spec.seed, "validation"))
        self._keep(step, rollouts)
        return _curves("valid", rollouts)

    def _roll_out(self, prompts: Sequence[Example], seed: int) -> list[Rollout]:
        limit, items = self.own["max_new_tokens"], [_item(prompt) for prompt in prompts]
        requests = [
            self._sampler.request(prompt.rows[0].tokens.tolist(), limit, derive_seed(seed, number))
            for number, prompt in enumerate(prompts)
        ]
        replies = self._sampler.reply(requests, temperature=self.own["temperature"], top_p=self.own["top_p"])
        parsed = list(map(self._sampler.parse, requests, replies, (item.get("tools") for item in items)))
        grades = with_ungraded_last(self._grader.grade(list(map(Completion, items, parsed)), self._grading))
        config, fields = self.job.spec.grader or {}, self._grader.sample_fields
        if warning := think_tag_warning(config, fields, self._sampler.parser, parsed):
            self._warn("think tags", warning)
        if errors := [grade.error for grade in grades if grade.error]:
            self._warn(
                "grader",
                f"The grader failed on {len(errors)} of {len(grades)} replies. The first: {errors[0]}",
            )
        return list(map(Rollout, requests, replies, parsed, grades))

    def _keep(self, step: int, rollouts: Sequence[Rollout]) -> None:
        kept = (self._sampler.sample(r.request, r.parsed, r.grade.reward) for r in rollouts[:_KEPT_REPLIES])
        self.report(Samples(step, tuple(kept)))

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


def _item(example: Example) -> dict[str, Any]:
    assert example.item is not None
    return example.item


def _curves(split: str, rollouts: Sequence[Rollout]) -> dict[str, float]:
    columns: dict[str, list[float]] = {
        "reward_mean": [rollout.grade.reward for rollout in rollouts],
        "reply_tokens": [len(rollout.reply.tokens) for rollout in rollouts],
        "cut_off_share": [not rollout.reply.stopped for rollout in rollouts],
        "grader_error_share": [rollout.grade.error is not None for rollout in rollouts],
    }
    for name in rollouts[0].grade.sub_rewards:
        columns[f"grader_{name}_mean"] = [rollout.grade.sub_rewards[name] for rollout in rollouts]
    return {f"{split}_{name}": float(np.mean(values)) for name, values in columns.items()}
