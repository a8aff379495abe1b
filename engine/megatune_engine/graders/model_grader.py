"""`score_model` and `label_model`: a judge reads a prompt about the reply, and gives a score or a label."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade, grade_readable
from megatune_engine.graders.judges.base import JudgeError, JudgeMessage, JudgePrompt, SamplingParams
from megatune_engine.graders.judges.questions import Question
from megatune_engine.graders.templates import TextTemplate, Variable

_MOST_FAILURES_IN_A_ROW = 100


@dataclass(frozen=True)
class ModelGrader(Grader):
    model: str
    input: tuple[tuple[str, TextTemplate], ...]  # each message's role and content
    question: Question
    params: SamplingParams

    @property
    def variables(self) -> list[Variable]:
        return [variable for _, content in self.input for variable in content.variables]

    @property
    def judge_names(self) -> set[str]:
        return {self.model}

    def check(self, context: GradingContext) -> None:
        """Try the shortest prompt that the judge could get, in which each variable is one letter."""
        prompt = tuple(
            JudgeMessage(role, "".join(part if isinstance(part, str) else "x" for part in content.parts))
            for role, content in self.input
        )
        context.judge(self.model).check(prompt, self.question)

    def prepare(self, context: GradingContext) -> None:
        self.check(context)
        context.judge(self.model).prepare(self.question, self.params)

    def grade(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        return grade_readable(completions, self._prompt, lambda prompts: self._ask(prompts, context))

    def _prompt(self, completion: Completion) -> JudgePrompt:
        messages: list[JudgeMessage] = []
        length = 0
        for role, content in self.input:
            messages.append(JudgeMessage(role, content.render(completion, length)))
            length += len(messages[-1].content)
        return tuple(messages)

    def _ask(self, prompts: list[JudgePrompt], context: GradingContext) -> list[Grade]:
        """Equal prompts are judged once, so that a judge's randomness cannot give equal replies different rewards."""
        distinct = list(dict.fromkeys(prompts))
        found = context.judge(self.model).grade(distinct, self.question, self.params)
        by_prompt = dict(zip(distinct, found, strict=True))
        grades = [by_prompt[prompt] for prompt in prompts]
        if not context.is_trial:
            self._require_some_grade(grades, context)
        return grades

    def _require_some_grade(self, grades: list[Grade], context: GradingContext) -> None:
        """Stop a job whose judge keeps failing. It would otherwise go on for hours with nothing to learn from."""
        if not all(grade.error for grade in grades):
            del context.failures_in_a_row[self]
            return
        context.failures_in_a_row[self] += len(grades)
        if (count := context.failures_in_a_row[self]) >= _MOST_FAILURES_IN_A_ROW:
            raise JudgeError(
                f"The grader {self.name} has failed on {count:,} replies in a row. {grades[-1].error}",
                param="grader",
            )
