"""Graders turn a reply into a reward. Importing this package or parsing a grader loads no heavy library."""

from typing import Any

from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade, GradingError
from megatune_engine.graders.parsing import parse_grader
from megatune_engine.spec import ModelSource

__all__ = ["Completion", "Grade", "Grader", "GradingContext", "GradingError", "parse_grader", "run_grader"]


def run_grader(
    grader: Grader, item: dict[str, Any], reply: str, *, models: dict[str, ModelSource], device: str = "auto"
) -> Grade:
    """Grade one reply. Only a grader with `model_names` imports torch."""
    return grader.grade([Completion(item, reply)], GradingContext(models, device))[0]
