"""Graders turn a reply into a reward. Importing this package or parsing a grader loads no heavy library."""

from typing import Any

from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade, GradingError
from megatune_engine.graders.parsing import parse_grader
from megatune_engine.graders.size_check import check_grader_size
from megatune_engine.spec import ModelSource

__all__ = [
    "Completion",
    "Grade",
    "Grader",
    "GradingContext",
    "GradingError",
    "check_grader_size",
    "parse_grader",
    "run_grader",
    "run_trial",
]


def run_grader(
    grader: Grader,
    item: dict[str, Any],
    reply: str,
    *,
    models: dict[str, ModelSource],
    device: str = "auto",
) -> Grade:
    """Grade one reply, all of which is the answer. Only a grader with a local model imports torch."""
    return grader.grade([Completion.of_text(item, reply)], GradingContext(models, device))[0]


def run_trial(
    grader: dict[str, Any], item: dict[str, Any], reply: dict[str, Any], context: GradingContext
) -> Grade:
    """Grade one reply for `graders/run`. The API has already checked whether `python` graders are allowed."""
    parsed = parse_grader(grader, allow_python=True)
    return parsed.grade([Completion(item, ParsedReply(**reply))], context)[0]
