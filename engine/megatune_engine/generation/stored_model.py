"""A transformers model whose tensors are views of a host store."""

import copy

from transformers import PreTrainedModel

from megatune_engine.models.skeleton import Skeleton
from megatune_engine.store.host_store import HostStore


def stored_model(skeleton: Skeleton, store: HostStore) -> PreTrainedModel:
    """It takes no memory of its own, and cannot fall behind a store that has settled."""
    model = copy.deepcopy(skeleton.model).requires_grad_(False)
    weights = store.weights()
    weights |= {alias: weights[name] for alias, name in skeleton.aliases.items()}
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):  # fused attention has no soft cap
        model.set_attn_implementation("eager")
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False
    return model.eval()
