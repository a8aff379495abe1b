"""What graders share for as long as a job or a trial lasts."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING

from megatune_engine.errors import ConfigError
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import JudgeServer, ModelSource

if TYPE_CHECKING:
    from megatune_engine.graders.classifier import Classifier


class GradingContext:
    def __init__(
        self,
        models: dict[str, ModelSource],
        device: str,
        report: Reporter = lambda _: None,
        now: datetime | None = None,
        judges: Mapping[str, JudgeServer] | None = None,
    ) -> None:
        """`now` is the date for a reward model whose chat template prints one."""
        self._now = now
        self._sources = models
        self._judges = judges or {}
        self._device = device
        self._report = report
        self._loaded: dict[str, Classifier] = {}

    def model(self, name: str) -> "Classifier":
        """Loaded when it is first used, and then kept in host memory."""
        if name not in self._sources:
            raise ConfigError(f"The grader's model {name} was not given a location.", param="grader.model")
        if name not in self._loaded:
            from megatune_engine.graders.classifier import Classifier

            self._loaded[name] = Classifier(self._sources[name], self._device, self._report, self._now)
        return self._loaded[name]

    def progress(self, done: int, total: int) -> None:
        """A slow grader must not look like a job that hangs."""
        self._report(Progress("generating", done, total, "rewards"))
