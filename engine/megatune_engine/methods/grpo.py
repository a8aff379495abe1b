"""The arithmetic of GRPO: group-relative advantages, and the clipped objective with its KL term."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatune_engine.streaming.objectives import TokenObjective

CLIP = 0.2
_SPREAD_FLOOR = 1e-4


def has_spread(rewards: Tensor) -> Tensor:
    """Whether each group's rewards differ at all. A group is a row of `rewards`."""
    return rewards.amax(1) > rewards.amin(1)


def group_advantages(rewards: Tensor, *, normalize: bool = True) -> Tensor:
    """Exactly 0 in a group with no spread, since Adam would blow rounding error up into a full step."""
    centred = rewards - rewards.mean(1, keepdim=True)
    spread = rewards.std(1, keepdim=True) + _SPREAD_FLOOR if normalize else 1
    return centred / spread * has_spread(rewards)[:, None]


@dataclass(kw_only=True)
class ClippedPolicy(TokenObjective):
    """The mean over all of a step's tokens. Each tensor has one value a token, and is on the device.

    The ratio is taken against the sampler's own log-probabilities, so it also corrects for the little by which
    a cached, token-by-token pass rounds differently from the trainer's.
    """

    advantages: Tensor
    sampled: Tensor
    reference: Tensor | None
    beta: float
    temperature: float

    def token_losses(self, scores: Tensor, index: Tensor) -> Tensor:
        ratio, advantages = (scores - self.sampled[index]).exp(), self.advantages[index]
        losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        if self.reference is not None:
            losses = losses + self.beta * _kl(scores, self.reference[index])
        return losses / len(self.sampled)

    def metrics(self, scores: Tensor) -> dict[str, float]:
        scores = scores.to(self.sampled.device)
        gap = scores - self.sampled
        clipped = (gap.exp() - 1) * self.advantages.sign() > CLIP
        curves = {"train_logprob_gap": gap.abs(), "train_clipped_share": clipped, "train_entropy": -scores}
        if self.reference is not None:
            curves["train_kl"] = _kl(scores, self.reference)
        return {name: values.float().mean().item() for name, values in curves.items()}


def _kl(scores: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of the KL divergence: it needs only the sampled token, is unbiased, and is never negative."""
    return (reference - scores).expm1() - (reference - scores)
