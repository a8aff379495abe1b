"""Graders turn a reply into a reward. Importing this package or parsing a grader loads no heavy library."""

from typing import Any

from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import Completion, Grade, GradingError
from megatune_engine.graders.parsing import check_grader_size, parse_grader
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
    reply: str | ParsedReply,
    *,
    models: dict[str, ModelSource],
    device: str = "auto",
) -> Grade:
    """Grade one reply. Only a grader with a local model imports torch."""
    completion = Completion.of_text(item, reply) if isinstance(reply, str) else Completion(item, reply)
    return grader.grade([completion], GradingContext(models, device))[0]


def run_trial(
    grader: dict[str, Any], item: dict[str, Any], reply: dict[str, Any], context: GradingContext
) -> Grade:
    """`run_grader` on JSON, for another process than the API's, which has applied the operator's rules."""
    parsed = parse_grader(grader, allow_python=True)
    return parsed.grade([Completion(item, ParsedReply(**reply))], context)[0]
