"""What a training method tells the step: how scores become a loss.

A score is one trained token's log-probability or, under a scalar head, the value at a row's last token.
A step's scores are one flat fp32 tensor, row after row.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


class TokenObjective(ABC):
    """A loss that is a sum over tokens, so that each chunk of the head can go backward at once."""

    temperature = 1.0  # divides the logits

    @abstractmethod
    def token_losses(self, scores: Tensor, index: Tensor) -> Tensor:
        """What each of these adds to the loss. They are the step's scores at `index`; both are on the device."""


class RowObjective(ABC):
    """A loss that needs every score before any gradient. It costs one more forward pass of the head."""

    temperature = 1.0

    @abstractmethod
    def loss(self, scores: Tensor) -> Tensor:
        """The step's loss, from all of its scores, on the CPU."""


@dataclass(frozen=True)
class Shortlist:
    """Asks for a coarse distribution beside each score: a few tokens, and then all the others as one bucket."""

    tokens: Tensor  # (scores, k), on the device. A row has no token twice
    temperature: float  # divides the logits here, and not for the scores


@dataclass(frozen=True)
class TopK:
    """A shortlist of the model's own likeliest tokens, among the first `vocabulary`."""

    k: int
    vocabulary: int
    temperature: float


class ShortlistObjective(ABC):
    """As `TokenObjective`, but it also reads the model's distribution over a shortlist."""

    temperature = 1.0
    shortlist: Shortlist

    @abstractmethod
    def token_losses(self, scores: Tensor, log_probs: Tensor, index: Tensor) -> Tensor:
        """`log_probs` has a column for each token of the shortlist, and a last one for all the others."""


Objective = TokenObjective | ShortlistObjective | RowObjective


class TokenWeights(TokenObjective):
    """Has the gradient of a `RowObjective`: each score is weighted by that loss's derivative with respect to it."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def token_losses(self, scores: Tensor, index: Tensor) -> Tensor:
        return scores * self._weights[index]
