"""The arithmetic of GRPO: group-relative advantages, and the clipped objective with its KL term."""

import torch
from torch import Tensor

from megatune_engine.streaming.objectives import TokenObjective

CLIP = 0.2
_SPREAD_FLOOR = 1e-4


def has_spread(rewards: Tensor) -> Tensor:
    """For each group, which is a row of `rewards`."""
    return rewards.amax(1) > rewards.amin(1)


def group_advantages(rewards: Tensor) -> Tensor:
    """Exactly 0 in a group with no spread, since Adam would blow rounding error up into a full step."""
    centred = rewards - rewards.mean(1, keepdim=True)
    return centred / (rewards.std(1, keepdim=True) + _SPREAD_FLOOR) * has_spread(rewards)[:, None]


class ClippedPolicy(TokenObjective):
    """The mean over all of a step's tokens. Each tensor has one value a token.

    The ratio is taken against the sampler's own log-probabilities, so it also corrects for the little by which
    a cached, token-by-token pass rounds differently from the trainer's.
    """

    def __init__(
        self,
        *,
        advantages: Tensor,
        sampled: Tensor,
        reference: Tensor | None,
        beta: float,
        temperature: float,
        device: torch.device,
    ) -> None:
        self.temperature = temperature
        self._beta = beta
        self._advantages = advantages.to(device, torch.float32)
        self._sampled = sampled.to(device)
        self._reference = None if reference is None else reference.to(device)

    def token_losses(self, scores: Tensor, index: Tensor) -> Tensor:
        ratio, advantages = (scores - self._sampled[index]).exp(), self._advantages[index]
        losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        if self._reference is not None:
            losses = losses + self._beta * _kl(scores, self._reference[index])
        return losses / len(self._sampled)

    def metrics(self, scores: Tensor) -> dict[str, float]:
        scores = scores.to(self._sampled.device)
        gap = scores - self._sampled
        clipped = (gap.exp() - 1) * self._advantages.sign() > CLIP
        curves = {"train_logprob_gap": gap.abs(), "train_clipped_share": clipped, "train_entropy": -scores}
        if self._reference is not None:
            curves["train_kl"] = _kl(scores, self._reference)
        return {name: values.float().mean().item() for name, values in curves.items()}


def _kl(scores: Tensor, reference: Tensor) -> Tensor:
    """An estimate from the sampled token alone that is unbiased and never negative."""
    return (reference - scores).expm1() - (reference - scores)
