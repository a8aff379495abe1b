"""The many ways in which peft saves an adapter: which of them amount to plain LoRA, and why the others are refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatune_engine.errors import ModelError
from megatune_engine.models.tensor_files import StoredTensor

MERGE_IT = (
    "Merge it into its base with peft's merge_and_unload(), save that model and its tokenizer, and name their "
    "folder."
)

# Any other setting that is switched on is refused: like use_dora and lora_bias, it may change what the factors mean.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_parameters", "trainable_token_indices", "init_lora_weights"),
    # These only decide which tensors were saved, and the tensors themselves are checked.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_save", "bias", "ensure_weight_tying"),
    # These matter only to training, or only beside another setting.
    *("inference_mode", "lora_dropout", "merge_weights", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config"),
}
# The others, such as pissa, olora and loftq, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class Scaling(NamedTuple):
    """A module adds `alpha / rank` times B A."""

    rank: int
    alpha: float


@dataclass(frozen=True)
class PaddedFactor:
    """A factor that is padded with zeros to its adapter's rank, and scaled. The zeros get no gradient."""

    stored: StoredTensor
    shape: torch.Size
    scale: float

    def read(self) -> Tensor:
        rows, columns = (wanted - had for wanted, had in zip(self.shape, self.stored.shape, strict=True))
        return F.pad(self.stored.read().float() * self.scale, (0, columns, 0, rows))


def refusal(cause: str, advice: str = MERGE_IT) -> ModelError:
    return ModelError(f"The adapter {cause}. {advice}", param="model")


def require_plain_lora(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        advice = (
            f"If peft can merge that type: {MERGE_IT}" if kind else "Save it with peft's save_pretrained()."
        )
        raise refusal(f"has the peft_type {kind}, and only LORA can be loaded", advice)
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM", "SEQ_CLS"):
        raise refusal(
            f"is for the task {task}", "Choose one for CAUSAL_LM, or for SEQ_CLS as a reward model."
        )
    if unusual := [key for key, value in config.items() if value and key not in _UNDERSTOOD]:
        raise refusal(f"uses {', '.join(unusual)}, which plain LoRA cannot reproduce")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        raise refusal(
            f"was initialised with {start}, so it is not plain LoRA on the base model's own weights"
        )


def scaling_of(config: Mapping[str, Any], path: str) -> Scaling:
    """The rank and alpha at `path`. rsLoRA divides by the root of the rank, which equals a larger alpha."""
    rank = _by_pattern(config, "rank_pattern", path, config.get("r", _DEFAULT_RANK))
    alpha = _by_pattern(config, "alpha_pattern", path, config.get("lora_alpha", _DEFAULT_ALPHA))
    if not (type(rank) is int and 0 < rank <= 4096 and type(alpha) in (int, float) and 0 < alpha < 2**63):
        raise refusal(
            f"gives {path} the rank {rank!r} and the alpha {alpha!r}",
            "A rank is a whole number from 1 to 4096, and an alpha is above 0.",
        )
    return Scaling(rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha)


def rescaled(
    a: StoredTensor, b: StoredTensor, own: Scaling, shared: Scaling
) -> tuple[PaddedFactor, PaddedFactor]:
    """A and B, changed to give the same update with the `shared` rank and alpha as they gave with their `own`."""
    scale = own.alpha / own.rank / (shared.alpha / shared.rank)
    return (
        PaddedFactor(a, torch.Size([shared.rank, a.shape[1]]), 1.0),
        PaddedFactor(b, torch.Size([b.shape[0], shared.rank]), scale),
    )


def _by_pattern(config: Mapping[str, Any], setting: str, path: str, default: Any) -> Any:
    """As peft does it: the first key that, as a regular expression, matches the end of `path`."""
    try:
        patterns = (config.get(setting) or {}).items()
        return next((value for key, value in patterns if re.match(rf"(.*\.)?({key})$", path)), default)
    except (AttributeError, re.error):
        raise refusal(f"has a damaged {setting}", "It must map regular expressions to numbers.") from None
