"""Log-probabilities under the model that a job starts from, for the methods whose rewards are relative to it.

They are found once, before the first update, and kept with every checkpoint, so no second model is held.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from megatune_engine.data.examples import Example, Row
from megatune_engine.methods.base import Algorithm, rows_in
from megatune_engine.planning.workload import PlanningInputs, Workload
from megatune_engine.reports import Message

_FILE = "reference_log_probs.safetensors"


def kept_reference(
    algorithm: Algorithm, what: str, score: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """The reference's scores: from the checkpoint if it has them, or else from `score`. `what` is "pairs" or "rows"."""
    attachments = algorithm.attachments
    if _FILE not in attachments:
        algorithm.report(Message(f"Scoring the {what} under the starting model, which is the reference."))
        attachments[_FILE] = algorithm.job.scratch / _FILE
        save_file(score(), attachments[_FILE])
    return {name: sums.clone() for name, sums in load_file(attachments[_FILE]).items()}


def score_first_epoch(algorithm: Algorithm, example_at: Callable[[int], Example]) -> tuple[list[int], Tensor]:
    """The indices of the examples that the job will read, and in that order the log-probability of each row."""
    first, *later = algorithm.job.first_epoch()
    rest = [index for batch in later for index in batch]
    # The first step's examples get a pass of their own. They then round as that step will, and its rewards are 0.
    rows = rows_in(map(example_at, first))
    sums = [row_sums(algorithm.engine.score(rows), rows)]
    if rest:
        sums.append(score_rows(algorithm, map(example_at, rest)))
    return first + rest, torch.cat(sums)


def first_epoch_tokens(workload: Workload, inputs: PlanningInputs) -> int:
    return workload.typical_tokens * workload.steps // inputs.hyperparameters.n_epochs


def score_rows(algorithm: Algorithm, examples: Iterable[Example]) -> Tensor:
    """The log-probability of each row of the examples, under today's weights."""
    return torch.cat([row_sums(scores, rows) for rows, scores in algorithm.score_in_passes(examples)])


def row_sums(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    return sums_of(scores, [row.trained_tokens for row in rows])


def sums_of(values: Tensor, counts: list[int]) -> Tensor:
    """The sum of each run of `values`. In fp64, as a reward is a small difference of large sums."""
    return torch.stack([run.sum() for run in values.double().split(counts)])
