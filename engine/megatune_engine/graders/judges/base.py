"""What every judge does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatune_engine.errors import EngineError
from megatune_engine.graders.grades import Grade
from megatune_engine.graders.judges.questions import Question


class JudgeError(EngineError):
    """A judge can grade no reply at all, so there is no use in going on."""

    code = "judge_failed"


class JudgeUnavailableError(JudgeError):
    """A judge's server is down or overloaded. A later try may succeed."""

    code = "judge_unavailable"


class JudgeMessage(NamedTuple):
    role: str  # system, user or assistant
    content: str


JudgePrompt = tuple[JudgeMessage, ...]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A grader's `sampling_params`, under their names in a chat request. None leaves the choice to the judge."""

    max_completion_tokens: int | None = None
    reasoning_effort: str | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None


class Judge(ABC):
    def check(self, prompt: JudgePrompt, question: Question) -> None:  # noqa: B027
        """Raise EngineError if no prompt like this one could be judged. It loads no weights and calls no server."""

    @abstractmethod
    def prepare(self, question: Question, params: SamplingParams) -> None:
        """Load the weights, or see that the server answers."""

    @abstractmethod
    def grade(
        self, prompts: Sequence[JudgePrompt], question: Question, params: SamplingParams
    ) -> list[Grade]:
        """One grade for each prompt, in order."""


def followed_by(prompt: JudgePrompt, request: str) -> JudgePrompt:
    """Add `request` as the user's. It joins a last user message, since many templates need the roles to alternate."""
    if prompt and prompt[-1].role == "user":
        return (*prompt[:-1], JudgeMessage("user", f"{prompt[-1].content}\n\n{request}"))
    return (*prompt, JudgeMessage("user", request))
