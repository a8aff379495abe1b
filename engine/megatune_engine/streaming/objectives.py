"""What a training method tells the step: how scores become a loss.

A score is one trained token's log-probability or, under a scalar head, the value at a row's last token.
A step's scores are one flat fp32 tensor, row after row.
"""

from abc import ABC, abstractmethod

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


Objective = TokenObjective | RowObjective


class TokenWeights(TokenObjective):
    """A row objective once its scores are known: to first order, a weight for each token."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def token_losses(self, scores: Tensor, index: Tensor) -> Tensor:
        return scores * self._weights[index]
