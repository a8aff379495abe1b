"""Routed experts, and LoRA for them.

transformers keeps a layer's experts in one module, whose weights are stacks: tensors with one matrix for each expert.
peft adds B A to a stack before each call, which in bf16 rounds a small update away. Here the factors are applied
separately. They are stacks too, so that they are uploaded with their experts, and take peft's shapes only in a file.
"""

import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Experts = slice | EllipsisType  # an index: some experts of a stack, or `...` for the whole of any tensor

FACTOR_SUFFIXES = ("_lora_A", "_lora_B")
FUSED_EXPERTS = "megatune"  # the name under which `layers.kernels.experts` is registered with transformers


def find_experts(layer: nn.Module) -> dict[str, Any]:
    """The modules that take (tokens, the experts that each chose, their weights), by their paths."""
    return {
        path: module
        for path, module in layer.named_modules()
        if hasattr(module, "has_gate") and hasattr(module, "num_experts") and _holds_only_stacks(module)
    }


def find_stacks(layer: nn.Module) -> dict[str, nn.Module]:
    """The names of all stacks of matrices, each with its module. Some are of experts that `find_experts` cannot use."""
    modules = ((path, each) for path, each in layer.named_modules() if not isinstance(each, nn.Conv1d))
    return {
        f"{path}.{name}": module
        for path, module in modules
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and min(weight.shape) > 1 and not is_expert_factor(name)
    }


def separable_experts(layer: nn.Module) -> str | None:
    """The path of the layer's experts, if they can run apart from the rest of it."""
    paths = list(find_experts(layer))
    return paths[0] if len(paths) == 1 else None


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def add_expert_factors(experts: Any, rank: int, scale: float, dtype: torch.dtype) -> None:
    """A is (experts, rank, inputs) and B is (experts, outputs, rank), whichever way the weight lies."""
    for name in projection_names(experts):
        weight = getattr(experts, name)
        count, outputs, inputs = (weight.mT if experts.is_transposed else weight).shape
        for suffix, shape in zip(FACTOR_SUFFIXES, [(rank, inputs), (outputs, rank)], strict=True):
            factor = torch.empty((count, *shape), dtype=dtype, device="meta")
            experts.register_parameter(name + suffix, nn.Parameter(factor))
    experts.lora_scale = scale
    experts.__class__ = _adapted(experts.__class__)


def expert_factor_names(weight: str) -> tuple[str, str]:
    return weight + FACTOR_SUFFIXES[0], weight + FACTOR_SUFFIXES[1]


def is_expert_factor(name: str) -> bool:
    return name.endswith(FACTOR_SUFFIXES)


def to_peft(name: str, factor: Tensor) -> Tensor:
    """peft's A is (experts x rank, inputs), and its B is (outputs, rank x experts): the orders differ."""
    return factor.flatten(0, 1) if name.endswith(FACTOR_SUFFIXES[0]) else factor.permute(1, 2, 0).flatten(1)


def from_peft(name: str, factor: Tensor, count: int) -> Tensor:
    if name.endswith(FACTOR_SUFFIXES[0]):
        return factor.unflatten(0, (count, -1))
    return factor.unflatten(1, (-1, count)).permute(2, 0, 1)


def peft_nesting(experts: Any) -> Sequence[str]:
    """peft wraps the module once for each weight. These are the weights, from the outermost wrapper inwards."""
    own = [name for name, _ in experts.named_parameters(recurse=False)]
    return [name for name in reversed(own) if name in projection_names(experts)]


def _holds_only_stacks(experts: Any) -> bool:
    stacks = all(tensor.shape[:1] == (experts.num_experts,) for tensor in experts.state_dict().values())
    return stacks and not experts.has_post_expert_norm


@functools.cache
def _adapted(experts_class: Any) -> type[nn.Module]:
    """A subclass whose forward pass applies the LoRA factors."""

    class AdaptedExperts(experts_class):
        def forward(self, *args: Any, **kwargs: Any) -> Tensor:
            if self.config._experts_implementation == FUSED_EXPERTS:  # which applies them itself
                return super().forward(*args, **kwargs)
            return _run_one_by_one(self, *args, *kwargs.values())

    return AdaptedExperts


def _run_one_by_one(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Experts with LoRA in plain PyTorch. It is the fallback, and the reference for the fused kernel."""

    def project(name: str, expert: int, inputs: Tensor) -> Tensor:
        weight, a, b = (getattr(experts, each)[expert] for each in (name, *expert_factor_names(name)))
        bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None
        outputs = F.linear(inputs, weight.T if experts.is_transposed else weight, bias)
        return outputs + experts.lora_scale * F.linear(F.linear(inputs, a), b)

    up, down = projection_names(experts)
    output = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = project(up, expert, hidden[tokens])
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        weighted = project(down, expert, inner) * weights[tokens, ranks, None]
        output.index_add_(0, tokens, weighted.to(output.dtype))
    return output
