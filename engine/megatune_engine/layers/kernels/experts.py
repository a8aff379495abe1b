"""A mixture of experts as two grouped matrix products, arranged so that the compiler can fuse the work around them.

It differs from transformers' own in two ways. Tokens move by gathers in both passes, never by atomic additions. And
a token's routing weight is applied before the down projection, so that no gradient needs that projection's output,
and the recomputation skips it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from megatune_engine.models.experts import FUSED_EXPERTS, expert_factor_names, projection_names

_RANK_MULTIPLE = 8  # the grouped product takes only rows of a multiple of 16 bytes


def install(model: PreTrainedModel) -> None:
    """Use this implementation wherever transformers would have used its own grouped products."""
    config = model.config.get_text_config()
    if config._experts_implementation in ("auto", "grouped_mm"):
        config._experts_implementation = FUSED_EXPERTS


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is (tokens, width). The experts that each token chose, and their weights, are (tokens, top k)."""
    if experts.has_post_expert_norm:  # the weight must come after that norm
        return grouped_mm_experts_forward(experts, hidden, chosen, weights)
    count, top_k = experts.num_experts, chosen.shape[1]
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(count, device=owners.device), right=True, out_int32=True)
    sources = order // top_k  # each copy's token
    places = order.argsort().view(-1, top_k)  # each token's copies

    up, down = projection_names(experts)
    inner = _project(experts, up, _Spread.apply(hidden, sources, places), ends)
    if experts.has_bias:
        inner = inner + _BiasOf.apply(getattr(experts, f"{up}_bias"), owners)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    inner = (inner * weights.flatten().gather(0, order)[:, None]).to(inner.dtype)
    outputs = _project(experts, down, inner, ends)
    output = _Collect.apply(outputs, sources, places)
    if experts.has_bias:
        shares = weights.new_zeros((len(hidden), count)).scatter_add(1, chosen, weights)
        output = output + shares.to(output.dtype) @ experts.down_proj_bias
    return output.to(hidden.dtype)


def _project(experts: Any, name: str, copies: Tensor, ends: Tensor) -> Tensor:
    weight = getattr(experts, name)
    copies = copies.to(weight.dtype).contiguous()
    outputs = _GroupedLinear.apply(copies, weight, ends, experts.is_transposed)
    if not hasattr(experts, "lora_scale"):
        return outputs
    a, b = (getattr(experts, factor) for factor in expert_factor_names(name))
    if missing := -a.shape[1] % _RANK_MULTIPLE:
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
    narrow = _GroupedLinear.apply(copies, a, ends, False) * experts.lora_scale
    return outputs + _GroupedLinear.apply(narrow, b, ends, False)


class _GroupedLinear(torch.autograd.Function):
    """`weight` is (experts, inputs, outputs) if `inputs_first`, and otherwise (experts, outputs, inputs)."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, weight: Tensor, ends: Tensor, inputs_first: bool) -> Tensor:
        ctx.save_for_backward(copies, weight, ends)
        ctx.inputs_first = inputs_first
        return _grouped_product(copies, weight if inputs_first else weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (copies, weight, ends), gradient = ctx.saved_tensors, gradient.contiguous()
        of_copies = _grouped_product(gradient, weight.mT if ctx.inputs_first else weight, ends)
        if not ctx.needs_input_grad[1]:
            return of_copies, None, None, None
        left, right = (copies, gradient) if ctx.inputs_first else (gradient, copies)
        return of_copies, _grouped_product(left.T, right, ends), None, None


@torch.library.custom_op("megatune::grouped_product", mutates_args=())
def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """An operator of our own keeps its arguments' strides.

    Given torch's, the compiler may lay a matrix out along the tokens, and the kernel then refuses most counts of them.
    """
    return F.grouped_mm(left, right, offs=ends).contiguous()


@_grouped_product.register_fake
def _grouped_product_output(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    experts = (ends.shape[0],) if right.ndim == 2 else ()
    return left.new_empty((*experts, left.shape[0], right.shape[-1]))


class _Spread(torch.autograd.Function):
    """A copy of each token for each of its experts."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens[sources]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


class _Collect(torch.autograd.Function):
    """The sum of each token's copies: the transpose of `_Spread`."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return copies[places].sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]], None, None


class _BiasOf(torch.autograd.Function):
    """Each copy's bias. Its gradient is a matrix product, which sums in fp32."""

    @staticmethod
    def forward(ctx: Any, biases: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(owners)
        ctx.count = len(biases)
        return biases[owners]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        owned = ctx.saved_tensors[0][:, None] == torch.arange(ctx.count, device=gradient.device)
        return owned.to(gradient.dtype).T @ gradient, None


ExpertsInterface.register(FUSED_EXPERTS, _run_experts)
