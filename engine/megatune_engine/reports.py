"""What a running job tells whoever started it, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from megatune_engine.spec import Hyperparameters

Phase = Literal[
    "downloading",
    "tokenizing",
    "loading",
    "teaching",
    "training",
    "validating",
    "generating",
    "evaluating",
    "converting",
    "pushing",
    "saving",
    "waiting_for_space",
]


@dataclass(frozen=True)
class Message:
    text: str
    level: Literal["info", "warn"] = "info"
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """Work has advanced. It may come many times a second, and its absence means that the job hangs."""

    phase: Phase
    done: int
    total: int | None = None
    unit: str = "bytes"


@dataclass(frozen=True)
class Planned:
    """What `auto` became, and how memory is used. It comes before loading, and again after a re-plan."""

    hyperparameters: Hyperparameters
    steps: int
    revision: str | None
    memory: dict[str, Any]


@dataclass(frozen=True)
class Metrics:
    """One row of the curves. A value that is not finite is `None`."""

    step: int
    values: dict[str, float | None]
    trained_tokens: int  # since step 0


@dataclass(frozen=True)
class Sample:
    prompt: str
    reply: str  # the answer, without the reasoning or the calls
    reward: float | None = None
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # in OpenAI's shape
    messages: tuple[dict[str, Any], ...] = ()  # all that followed the prompt, in a rollout of several turns


@dataclass(frozen=True)
class Samples:
    step: int
    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class SavedFile:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Saved:
    """A checkpoint is whole and synced in `folder`.

    `folder/model` holds `files`, which users download. `folder/state` exists if it is `resumable`, and may be
    deleted alone once a newer one exists.
    """

    step: int
    folder: Path
    files: tuple[SavedFile, ...]
    kind: Literal["model", "adapter", "gguf", "results"]  # `train` saves only the first two
    resumable: bool
    final: bool
    metrics: dict[str, float | None]


Report = Message | Progress | Planned | Metrics | Samples | Saved
Reporter = Callable[[Report], None]
