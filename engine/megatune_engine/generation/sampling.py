"""From logits to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatune_engine.generation.requests import Prediction


@dataclass(frozen=True, kw_only=True)
class Sampling:
    stop_token_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_logprobs: int | None = None  # with a number, even 0, replies get their `predictions`

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    def penalized(self, logits: Tensor, earlier: Sequence[Sequence[int]]) -> Tensor:
        """OpenAI's formula. `earlier` has the tokens of each row's reply so far; its prompt does not count."""
        rows = (torch.tensor(tokens, dtype=torch.long, device=logits.device) for tokens in earlier)
        counts = torch.stack([row.bincount(minlength=logits.shape[-1]) for row in rows])
        return logits.float() - self.frequency_penalty * counts - self.presence_penalty * (counts > 0)

    def pick(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token, and its log-probability at this temperature before any cut by `top_p`.

        A row's token depends only on its own logits and its draw from [0, 1), never on the rest of the batch.
        """
        logits = logits.float()
        log_probs = ((logits - logits.amax(-1, keepdim=True)) / (self.temperature or 1.0)).log_softmax(-1)
        if self.temperature == 0:
            tokens = log_probs.argmax(-1, keepdim=True)
        elif self.top_p == 1:
            tokens = _sample(log_probs.exp(), draws)
        else:
            probs, order = log_probs.exp().sort(dim=-1, descending=True, stable=True)
            outside = probs.cumsum(-1)[:, :-1] >= self.top_p
            probs[:, 1:].masked_fill_(outside, 0)
            tokens = order.gather(-1, _sample(probs, draws))
        return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


def predictions(logits: Tensor, tokens: Tensor, count: int) -> list[Prediction]:
    """For each row, the log-probabilities of the token that it picked and of its `count` likeliest tokens."""
    log_probs = logits.float().log_softmax(-1)
    picked = log_probs.gather(-1, tokens[:, None])[:, 0]
    top = log_probs.topk(count)
    rows = zip(picked.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [Prediction(own, list(zip(ids, values, strict=True))) for own, ids, values in rows]


def _sample(probs: Tensor, draws: Tensor) -> Tensor:
    """Inverse transform sampling: the index at which each row's cumulative probability first exceeds its draw."""
    totals = probs.cumsum(-1, dtype=torch.float64)  # in fp32, a large total would swallow the rare tokens
    places = torch.searchsorted(totals, draws[:, None] * totals[:, -1:], right=True)
    return places.clamp_(max=probs.shape[-1] - 1)
