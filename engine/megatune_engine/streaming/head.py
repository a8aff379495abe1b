"""From the last hidden state to scores, a chunk of tokens at a time: whole logits would not fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.func import functional_call

from megatune_engine.models.skeleton import Skeleton
from megatune_engine.streaming.compiler import Compiler
from megatune_engine.streaming.shell import Shell
from megatune_engine.streaming.weight_feed import Weights

# "finished": the model caps, scales or cuts its logits after the head.
HeadKind = Literal["logits", "finished", "scalar"]


@dataclass(frozen=True)
class Scored:
    scores: Tensor  # with no graph
    output: Tensor  # of the head, with its graph
    output_gradient: Callable[[Tensor], Tensor]  # from the scores' gradient


@dataclass(frozen=True)
class Head:
    kind: HeadKind
    skeleton: Skeleton
    shell: Shell

    def score(
        self, compiler: Compiler, weights: Weights, features: Tensor, targets: Tensor, temperature: float
    ) -> Scored:
        output = (
            self.shell.finish(weights, features)
            if self.kind == "finished"
            else self._apply(weights, features)
        )
        if self.kind == "scalar":
            return Scored(
                output.detach()[:, 0].float(), output, lambda gradient: gradient[:, None].to(output.dtype)
            )

        def varying(*tensors: Tensor) -> list[Tensor]:
            return [compiler.vary(tensor.detach(), len(targets)) for tensor in tensors]

        scores, normalizer = compiler.run(_log_probabilities, *varying(output, targets), temperature)
        return Scored(
            scores,
            output,
            lambda gradient: compiler.run(
                _logit_gradient, *varying(output, targets, normalizer, gradient), temperature
            ),
        )

    def _apply(self, weights: Weights, features: Tensor) -> Tensor:
        prefix, aliases = f"{self.skeleton.head_path}.", self.skeleton.aliases
        own = {
            name: weights[aliases.get(prefix + name, prefix + name)] for name in self.shell.head.state_dict()
        }
        return functional_call(self.shell.head, own, (features,))


def _log_probabilities(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    normalizer = (logits.float() / temperature).logsumexp(-1)
    return logits.gather(-1, targets[:, None])[:, 0].float() / temperature - normalizer, normalizer


def _logit_gradient(
    logits: Tensor, targets: Tensor, normalizer: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    """Written out, it compiles to one pass over the logits with no fp32 copy of them."""
    probabilities = (logits.float() / temperature - normalizer[:, None]).exp()
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    return (torch.where(is_target, 1 - probabilities, -probabilities) * (gradient / temperature)[:, None]).to(
        logits
    )
