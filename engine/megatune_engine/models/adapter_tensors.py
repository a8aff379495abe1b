"""What peft calls the tensors in an adapter's file, and which of them a model can take."""

import re
from collections.abc import Iterable

from torch import nn
from transformers.pytorch_utils import Conv1D

from megatune_engine.models.adapter_variants import MERGE_IT, refusal
from megatune_engine.models.lora import is_transposed
from megatune_engine.models.tensor_files import StoredTensor

KEY_PREFIX = "base_model.model."
ROWS_KEY = "token_adapter.trainable_tokens_delta"  # ends the key of the trained tokens' rows
NESTED = ".base_layer"  # the path from a wrapper of peft's to the module inside it
_A, _B = ".lora_A.weight", ".lora_B.weight"
_LAYER_KEY = re.compile(rf"{re.escape(KEY_PREFIX)}(?P<layers>\D+)(?P<rest>\.\d+\..+)")
# peft saves a classifier's head whole. An encoder's may have a hidden layer.
_HEAD = re.compile(
    r"((?P<outputs>score|classifier(\.out_proj)?)|classifier\.dense|pre_classifier|.*pooler\.dense)\.(weight|bias)"
)


def factor_keys(path: str) -> tuple[str, str]:
    return f"{KEY_PREFIX}{path}{_A}", f"{KEY_PREFIX}{path}{_B}"


def factor_paths(keys: Iterable[str]) -> list[str]:
    return [key.removeprefix(KEY_PREFIX).removesuffix(_A) for key in keys if key.endswith(_A)]


def expert_paths(keys: Iterable[str]) -> set[str]:
    """The adapted modules of experts. They are the only ones that peft wraps twice, once for each weight."""
    return {path.removesuffix(NESTED) for path in factor_paths(keys) if path.endswith(NESTED)}


def require_known_kinds(tensors: dict[str, StoredTensor], has_scalar_head: bool) -> None:
    """Refuses any tensor but pairs of LoRA factors, single tokens' rows, and the head of a reward model."""
    factors = {key for path in factor_paths(tensors) for key in factor_keys(path)}
    for key in sorted(tensors.keys() | factors):
        name = key.removeprefix(KEY_PREFIX)
        if key not in tensors or (key in factors and len(tensors[key].shape) != 2):
            raise refusal(f"has no matrix {key}", "Save it again with peft's save_pretrained().")
        if has_scalar_head and (head := _HEAD.fullmatch(name)):
            if head["outputs"] and tensors[key].shape[:1] != (1,):
                raise refusal("is a classifier of several labels, where a reward model has one output")
        elif key not in factors and not key.endswith(ROWS_KEY):
            raise refusal(
                f"holds {name} beside its LoRA factors, as after modules_to_save, trained biases, or a resized or "
                "adapted embedding"
            )
    if not factors:
        raise refusal("holds no LoRA factors", "Save it again with peft's save_pretrained().")


def in_layers(key: str, layers_path: str) -> str:
    """`key` under `layers_path`, if it belongs to a decoder layer.

    A multimodal model's layers may have been saved under `model.layers`, `model.language_model.layers` or
    `language_model.model.layers`, depending on the class and the release of transformers that loaded it.
    """

    def core(path: str) -> list[str]:
        return [part for part in path.split(".") if part not in ("model", "language_model")]

    found = _LAYER_KEY.fullmatch(key)
    if found and core(found["layers"]) == core(layers_path):
        return f"{KEY_PREFIX}{layers_path}{found['rest']}"
    return key


def require_fit(path: str, module: nn.Module | None, *, inputs: int, outputs: int) -> None:
    if isinstance(module, nn.Linear | Conv1D):
        weight = module.weight.mT if is_transposed(module) else module.weight
        if weight.shape == (outputs, inputs):
            return
    raise refusal(
        f"adapts {path} as a linear map of {inputs} inputs and {outputs} outputs, which its base model does not have",
        f"Check the base that its config names. If that is right: {MERGE_IT}",
    )
