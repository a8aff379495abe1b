"""LoRA: which modules get it, what its tensors are called, and how it is merged into a weight."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from megatune_engine.errors import ConfigError
from megatune_engine.models.experts import (
    add_expert_factors,
    expert_factor_names,
    find_experts,
    is_expert_factor,
)
from megatune_engine.spec import Lora

_TARGETS = "lora.target_modules"


def inject_lora(model: PreTrainedModel, layers_path: str, lora: Lora, dtype: torch.dtype) -> Lora:
    """Freezes `model` and adds peft's modules. Returns `lora` with its alpha and its targets' full paths."""
    paths = _select_targets(model, layers_path, lora.target_modules)
    lora = replace(lora, alpha=lora.alpha or 2 * lora.rank, target_modules=paths)
    transposed = is_transposed(model.get_submodule(paths[0]))
    _inject(
        model, paths, r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, fan_in_fan_out=transposed
    )
    for path in paths:
        for name in factor_names(path):
            factor = model.get_parameter(name)
            factor.data = factor.data.to(dtype)
    if lora.experts:
        _adapt_experts(model.get_submodule(layers_path), lora, dtype)
    return lora


def factor_names(path: str) -> tuple[str, str]:
    """What a skeleton calls A and B of the module at `path`."""
    return f"{path}.lora_A.default.weight", f"{path}.lora_B.default.weight"


def is_factor(name: str) -> bool:
    return name.endswith(factor_names("")) or is_expert_factor(name)


def factors_of(weight: str) -> tuple[str, str]:
    """What A and B of a skeleton's tensor would be called, if it had them."""
    if weight.endswith(".weight"):
        return factor_names(plain_name(weight).removesuffix(".weight"))
    return expert_factor_names(weight)


def plain_name(name: str) -> str:
    """What a skeleton's tensor is called in the same model without LoRA."""
    return name.replace(".base_layer.", ".")


def is_transposed(module: nn.Module) -> bool:
    """Whether the module keeps its weights as (inputs, outputs)."""
    inner = getattr(module, "base_layer", module)
    return isinstance(inner, Conv1D) or getattr(module, "is_transposed", False)


def merge_factors(weight: Tensor, a: Tensor, b: Tensor, lora: Lora, *, transposed: bool) -> Tensor:
    """`weight + alpha / rank * B A`, in fp32. All three may be stacks of experts."""
    assert lora.alpha is not None
    if weight.ndim == 3:
        merged = torch.empty(weight.shape)
        for expert, matrix in enumerate(weight):
            merged[expert] = merge_factors(matrix, a[expert], b[expert], lora, transposed=transposed)
        return merged
    left, right = (a.T, b.T) if transposed else (b, a)
    return torch.addmm(weight.float(), left.float(), right.float(), alpha=lora.alpha / lora.rank)


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def matches(path: str, target: str) -> bool:
    return f".{path}".endswith(f".{target}")


def _adapt_experts(layers: nn.Module, lora: Lora, dtype: torch.dtype) -> None:
    assert lora.alpha is not None
    if not (found := find_experts(layers)):
        raise ConfigError(
            "lora.experts is set, but this model has no routed experts that can be adapted. Leave it out.",
            param="lora.experts",
        )
    for experts in found.values():
        add_expert_factors(experts, lora.rank, lora.alpha / lora.rank, dtype)


def _inject(model: nn.Module, paths: tuple[str, ...], **settings: object) -> None:
    import peft  # takes seconds, which a full fine-tune need not spend

    config = peft.LoraConfig(target_modules=list(paths), init_lora_weights=False, **settings)
    peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)


def _select_targets(
    model: PreTrainedModel, layers_path: str, targets: tuple[str, ...] | None
) -> tuple[str, ...]:
    modules = model.get_submodule(layers_path).named_modules(prefix=layers_path)
    linear = [path for path, module in modules if _is_plain_linear(module)]
    names = sorted(name for name in set(map(last_name, linear)) if _peft_accepts(model, name))
    linear = [path for path in linear if last_name(path) in names]
    if not linear:
        raise ConfigError("This model's layers have no linear module for LoRA to adapt.", param="lora")
    if targets is None:
        return tuple(linear)
    if unknown := [target for target in targets if not any(matches(path, target) for path in linear)]:
        raise ConfigError(
            f"{_TARGETS} names {', '.join(unknown)}, but in this model LoRA can adapt only "
            f"{', '.join(names)}.",
            param=_TARGETS,
        )
    return tuple(path for path in linear if any(matches(path, target) for target in targets))


def _peft_accepts(model: PreTrainedModel, name: str) -> bool:
    """peft refuses modules that a family never calls because a fused kernel reads their weight, as in Mamba."""
    stand_in = nn.Module()
    stand_in.config = model.config
    stand_in.add_module(name, nn.Linear(1, 1, device="meta"))
    try:
        _inject(stand_in, (name,))
    except ValueError as refusal:
        return "incompatible" not in str(refusal)
    return True


def _is_plain_linear(module: nn.Module) -> bool:
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    # A subclass may route, scale or group its product, and then no adapter on it could be merged.
    weight, inputs = torch.arange(6.0).view(2, 3), torch.ones(1, 3)
    bias = None if module.bias is None else torch.ones(2)
    try:
        outputs = functional_call(module, {"weight": weight, "bias": bias}, inputs)
        return torch.equal(outputs, F.linear(inputs, weight, bias))
    except (RuntimeError, TypeError, ValueError):
        return False
