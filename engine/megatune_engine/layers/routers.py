"""The load-balancing loss of a mixture of experts, over a whole step, so that no split changes it.

It is experts x sum(share of choices x mean probability), over every router and token. The shares are known
once the forward pass ends and carry no gradient, so each layer only has to sum its probabilities.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Routing:
    router_class: type[nn.Module]
    router_name: str | None  # tells a router from other modules of its class
    logits_index: int  # in a router's output
    top_k: int
    coefficient: float

    @classmethod
    def of(cls, model: PreTrainedModel, coefficient: float) -> Self | None:
        """Finds the routers where transformers declares them, for recording their logits. None if it does not."""
        top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        for module in model.modules():
            said: Any = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits")
            if top_k and getattr(said, "target_class", None):
                return cls(said.target_class, said.layer_name, said.index, top_k, coefficient)
        return None

    def install(self, layer: nn.Module) -> tuple[str, ...]:
        """Make the layer's routers keep their logits, and return their paths."""
        name = f".{self.router_name.strip('.')}." if self.router_name else ""
        routers: dict[str, Any] = {
            path: module
            for path, module in layer.named_modules()
            if isinstance(module, self.router_class) and name in f".{path}."
        }
        for router in routers.values():
            # Not a hook: each hook has its own id, so every layer would be compiled separately.
            router.__class__ = _keeping_logits(router.__class__, self.logits_index)
            router.kept_logits = None
        return tuple(routers)

    def load(self, router: Any, is_token: Tensor) -> Tensor:
        """For each expert: its summed probability, the times that it was chosen, and the tokens seen."""
        logits, router.kept_logits = router.kept_logits, None
        probabilities = logits.reshape(len(is_token), -1).float().softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter(-1, probabilities.topk(self.top_k).indices, 1.0)
        return torch.stack(
            [(part * is_token[:, None]).sum(0) for part in (probabilities, chosen, torch.ones_like(chosen))]
        )

    def loss(self, load: Tensor) -> Tensor:
        probability, chosen, tokens = load
        return self.coefficient * len(tokens) * (probability * (chosen / tokens**2).detach()).sum()


@functools.cache
def _keeping_logits(router_class: Any, index: int) -> type[nn.Module]:
    class Router(router_class):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            output = super().forward(*args, **kwargs)
            self.kept_logits = output[index] if isinstance(output, tuple) else output
            return output

    return Router
