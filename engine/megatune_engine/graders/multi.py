"""Several graders, joined by a formula."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.formula import Formula
from megatune_engine.graders.grades import Completion, Failure, Grade, GradingError, grade_readable
from megatune_engine.graders.limits import MAX_READ_CHARS
from megatune_engine.graders.templates import Variable


@dataclass(frozen=True)
class Multi(Grader):
    graders: dict[str, Grader]
    formula: Formula

    @property
    def variables(self) -> list[Variable]:
        return [variable for grader in self.graders.values() for variable in grader.variables]

    @property
    def classifier_names(self) -> set[str]:
        return {name for grader in self.graders.values() for name in grader.classifier_names}

    @property
    def judge_names(self) -> set[str]:
        return {name for grader in self.graders.values() for name in grader.judge_names}

    def check(self, context: GradingContext) -> None:
        for grader in self.graders.values():
            grader.check(context)

    def prepare(self, context: GradingContext) -> None:
        for grader in self.graders.values():
            grader.prepare(context)

    def grade(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        return grade_readable(
            completions, self._within_read_limit, lambda checked: self._grade_parts(checked, context)
        )

    def _within_read_limit(self, completion: Completion) -> Completion:
        """Each part fills in its own templates, so the limit is on the total that all the parts read."""
        length = 0
        for variable, count in Counter(self.variables).items():
            with suppress(GradingError):  # that fails only the parts which read it
                length += count * len(variable.text(completion))
            if length > MAX_READ_CHARS:
                raise GradingError(
                    f"Together, the parts of {self.name} pass the limit of {MAX_READ_CHARS:,} characters at "
                    f"{{{{{variable}}}}}, which they read {count:,} times.",
                    "other",
                )
        return completion

    def _grade_parts(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        columns = [grader.grade(completions, context) for grader in self.graders.values()]
        rows = zip(*columns, strict=True)
        return [self._join(dict(zip(self.graders, grades, strict=True))) for grades in rows]

    def _join(self, grades: dict[str, Grade]) -> Grade:
        joined = self._reward(grades)
        scores: dict[str, float] = {}
        errors: dict[Failure, str] = {}
        for name, grade in grades.items():
            joined = joined.with_usage(grade.usage)
            scores |= {f"{name}.{label}": score for label, score in grade.scores.items()}
            errors = {failure: f"{name}: {error}" for failure, error in grade.errors.items()} | errors
        return replace(joined, scores=scores, part_errors=errors)

    def _reward(self, grades: dict[str, Grade]) -> Grade:
        """A part that failed counts as 0, so that a reply keeps what the other parts gave it."""
        sub_rewards = {name: grade.reward for name, grade in grades.items()}
        try:
            reward = self.formula.evaluate(sub_rewards)
        except GradingError as error:
            return Grade(0.0, sub_rewards, str(error), error.failure)
        if not (failed := [name for name, grade in grades.items() if grade.error]):
            return Grade(reward, sub_rewards)
        first = grades[failed[0]]
        message = f"{failed[0]}: {first.error}"
        if len(failed) == len(grades):  # ungraded, so a formula such as `1 - a` must not pay for it
            return Grade(min(reward, 0.0), sub_rewards, message, first.failure)
        return Grade(reward, sub_rewards, message, first.failure, failed_parts=failed)
