"""Warnings that a reinforcement job is not learning, each with what to change."""

from collections import Counter
from collections.abc import Sequence

from megatune_engine.graders import Grade
from megatune_engine.methods.groups import Groups
from megatune_engine.methods.grpo import has_spread
from megatune_engine.methods.rollouts import Rollout
from megatune_engine.reports import Message, Reporter

_ALARMING_GAP = 0.1  # nats a token, several times what bf16 rounding gives
_WARN_AT = (1, 10, 100, 1000)  # occurrences


class RolloutWarnings:
    """A fault tends to recur in every step, so each kind is reported only at the counts in `_WARN_AT`."""

    def __init__(self, report: Reporter) -> None:
        self._report = report
        self._occurrences: Counter[str] = Counter()

    def check_grades(self, grades: Sequence[Grade]) -> None:
        if errors := [grade.error for grade in grades if grade.error]:
            text = f"The grader failed on {len(errors)} of {len(grades)} replies. The first: {errors[0]}"
            self.warn("grader", text)

    def check_tool_calls(self, rollouts: Sequence[Rollout]) -> None:
        results = [result for rollout in rollouts for result in rollout.results]
        if not results:
            self.warn(
                "no calls",
                f"None of {len(rollouts)} rollouts called a tool. List the tools in the rows, raise max_new_tokens, "
                "or teach the calls with supervised training first.",
            )
        elif errors := [result.text for result in results if result.failed]:
            text = f"{len(errors)} of {len(results)} tool calls failed. The first gave: {errors[0]}"
            self.warn("tools", text)

    def check_groups(self, step: int, groups: Groups) -> None:
        if not groups.has_loss.any():
            self.warn(
                "cut",
                f"Step {step} changed no weight: every reply was cut off, and mask_truncated leaves those out. "
                "Raise max_new_tokens, max_turns or max_seq_len.",
            )
        elif not has_spread(groups.rewards).any():
            self.warn(
                "spread",
                f"Nothing can be learned from step {step}: within each group, every reply got the same "
                "reward. Try a grader that gives partial credit, a larger group_size or temperature, or "
                "supervised training first.",
            )

    def check_logprob_gap(self, step: int, gap: float) -> None:
        if gap > _ALARMING_GAP:
            self.warn(
                "gap",
                f"At step {step}, the sampler's and the trainer's log-probabilities differ by {gap:.2f} a token. "
                "The replies may not come from the model that is being trained.",
            )

    def warn(self, kind: str, text: str) -> None:
        self._occurrences[kind] += 1
        if (count := self._occurrences[kind]) in _WARN_AT:
            text = text if count == 1 else f"{text} (This has happened {count} times.)"
            self._report(Message(text, "warn"))
