"""What to evaluate, as plain data that imports no torch."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from megatune_engine.spec import DataFile, JudgeServer, ModelSource

MOST_ROWS = 100_000  # their replies are held in memory
RESULT_ROWS, RESULT_SUMMARY = "results.jsonl", "summary.json"  # the files that an evaluation ends with


@dataclass(frozen=True, kw_only=True)
class Questions:
    """The rows that every model answers, and how a reply is scored."""

    file: DataFile
    columns: dict[str, str] = field(default_factory=dict)
    limit: int | None = None  # the first so many rows
    grader: dict[str, Any] | None = None  # in its wire form. With none, a reply must equal the row's own


@dataclass(frozen=True, kw_only=True)
class EvaluationSpec:
    models: dict[str, ModelSource]  # by the names that the results use
    questions: Questions
    grader_models: dict[str, ModelSource] = field(default_factory=dict)
    judges: dict[str, JudgeServer] = field(default_factory=dict)
    allow_python_graders: bool = False
    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    now: datetime | None = None  # the date for a chat template that prints one
