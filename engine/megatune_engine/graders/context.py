"""What graders share for as long as a job or a trial lasts."""

from collections import Counter
from collections.abc import Hashable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

from megatune_engine.errors import ConfigError
from megatune_engine.graders.judges.base import Judge
from megatune_engine.reports import Progress, Report, Reporter
from megatune_engine.spec import JudgeServer, ModelSource

if TYPE_CHECKING:
    from megatune_engine.graders.classifier import Classifier


def _ignore(report: Report) -> None:
    """Not a lambda, because the API pickles a context to send it to another process."""


class GradingContext:
    def __init__(
        self,
        models: dict[str, ModelSource],
        device: str,
        report: Reporter = _ignore,
        now: datetime | None = None,
        judges: Mapping[str, JudgeServer] | None = None,
        *,
        is_trial: bool = False,
    ) -> None:
        """`now` is the date for a model whose chat template prints one.

        A trial is a request to `graders/run`. Its client is waiting, so a judge's server gets fewer and shorter tries.
        """
        self._now = now
        self._sources = models
        self._servers = judges or {}
        self._device = device
        self._report = report
        self._classifiers: dict[str, Classifier] = {}
        self._judges: dict[str, Judge] = {}
        self.is_trial = is_trial
        self.failures_in_a_row: Counter[Hashable] = Counter()  # by grader

    def source(self, name: str) -> ModelSource:
        if name not in self._sources:
            raise ConfigError(f"The grader's model {name} was not given a location.", param="grader.model")
        return self._sources[name]

    def classifier(self, name: str) -> "Classifier":
        """Loaded when it is first used, and then kept in host memory."""
        if name not in self._classifiers:
            from megatune_engine.graders.classifier import Classifier

            self._classifiers[name] = Classifier(self.source(name), self._device, self._report, self._now)
        return self._classifiers[name]

    def judge(self, name: str) -> Judge:
        """A name that was a local model when the job was made stays one, even if a server has since got that name."""
        if name not in self._judges:
            self._judges[name] = (
                self._local_judge(name) if name in self._sources else self._remote_judge(name)
            )
        return self._judges[name]

    def progress(self, done: int, total: int) -> None:
        """Report progress, so that slow grading does not look like a job that hangs."""
        self._report(Progress("generating", done, total, "rewards"))

    def _local_judge(self, name: str) -> Judge:
        from megatune_engine.graders.judges.local import LocalJudge

        return LocalJudge(name, self._sources[name], self._device, self._report, self._now)

    def _remote_judge(self, name: str) -> Judge:
        from megatune_engine.graders.judges.remote import RemoteJudge

        if name not in self._servers:
            raise ConfigError(
                f"This machine knows no judge named {name}. The operator should give the API and every worker the "
                "same MEGATUNE_JUDGES.",
                param="grader.model",
            )
        return RemoteJudge(name, self._servers[name], self.progress, is_trial=self.is_trial)
