"""How each model did on each row, and the files that say so."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatune_engine.data.entries import Document
from megatune_engine.evaluation.cases import Case
from megatune_engine.evaluation.intervals import interval
from megatune_engine.evaluation.spec import RESULT_ROWS, RESULT_SUMMARY


@dataclass(kw_only=True)
class Outcome:
    """One model on one row. Its fields are stored while an evaluation is unfinished."""

    text: str | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    score: float | None = None
    error: str | None = None  # why there is no reply, or no grade for it
    summed_loss: float = 0.0
    tokens: int = 0  # that carry loss


def write_results(folder: Path, cases: Sequence[Case], outcomes: dict[str, list[Outcome]]) -> None:
    """A reply with no grade scores 0, or the lowest score of any model if that is less: it never beats a graded one."""
    everyone = [outcome for each in outcomes.values() for outcome in each]
    lowest = min([0.0, *(outcome.score for outcome in everyone if outcome.score is not None)])
    for outcome in everyone:
        if outcome.error and outcome.score is None:
            outcome.score = lowest

    with (folder / RESULT_ROWS).open("w", encoding="utf-8", errors="backslashreplace") as file:
        for index, case in enumerate(cases):
            replies = [_reply(model, each[index]) for model, each in outcomes.items()]
            print(json.dumps(_question(case) | {"replies": replies}, ensure_ascii=False), file=file)
    summary = [_summary(model, each) for model, each in outcomes.items()]
    (folder / RESULT_SUMMARY).write_text(json.dumps(summary))


def _question(case: Case) -> dict[str, Any]:
    where = {"row": case.number, "place": case.place}
    if isinstance(case.demonstration, Document):
        return where | {"text": case.demonstration.text}
    return where | {"messages": case.prompt.messages if case.prompt else [], "reference": case.reference}


def _reply(model: str, outcome: Outcome) -> dict[str, Any]:
    return {
        "model": model,
        "text": outcome.text,
        "finish_reason": outcome.finish_reason,
        "score": outcome.score,
        "loss": _loss([outcome]),
        **{name: value for name in ("reasoning", "tool_calls", "error") if (value := getattr(outcome, name))},
    }


def _summary(model: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    scores = [outcome.score for outcome in outcomes if outcome.score is not None]
    low, high = interval(scores) or (None, None)
    return {
        "model": model,
        "rows": len(outcomes),
        "loss": _loss(outcomes),
        "score": statistics.fmean(scores) if scores else None,
        "score_low": low,
        "score_high": high,
    }


def _loss(outcomes: Sequence[Outcome]) -> float | None:
    total, tokens = sum(each.summed_loss for each in outcomes), sum(each.tokens for each in outcomes)
    return total / tokens if tokens and math.isfinite(total) else None
