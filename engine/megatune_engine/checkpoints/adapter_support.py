"""Which adapters vLLM and SGLang can load. These rules follow the source of the releases named here."""

from collections.abc import Collection, Mapping
from typing import Any

from megatune_engine.models.lora import last_name
from megatune_engine.models.skeleton import Skeleton

VLLM = "vLLM 0.35"
SGLANG = "SGLang 1.0"

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
VLLM_TYPES_WITHOUT_LORA = ("gpt2", "gemma3n", "gemma3n_text")

_ATTENTION = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"}
_LATENT_ATTENTION = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
_MLP = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
# SGLang fuses some modules into one. It fails on, or skips, one whose partner in the layer has no LoRA.
_PARTNERS = {
    "q_proj": "v_proj",
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "kv_a_proj_with_mqa": "q_a_proj",
}
# SGLang has code of its own to size the modules of these model types. For Gemma 4 that code expects a list
# of MLP widths and one size of attention head, and the model has neither.
_SIZED_BY_TYPE = {
    "qwen3_5": {*_ATTENTION, *_MLP, "out_proj"},
    "qwen3_5_moe": {*_ATTENTION, *_MLP, "out_proj"},
    "gemma3n": {*_ATTENTION, *_MLP},
    "gemma4": set(),
    "gemma4_unified": set(),
}


def vllm_rank(rank: int) -> int | None:
    """The least `--max-lora-rank` that holds an adapter of this rank."""
    return next((allowed for allowed in VLLM_RANKS if allowed >= rank), None)


def sglang_modules(skeleton: Skeleton, model_type: str) -> set[str]:
    """The names among the adapter's targets that SGLang can load, were the adapter to have no others."""
    assert skeleton.lora
    paths = skeleton.lora.target_modules or ()
    names = _SIZED_BY_TYPE[model_type] if model_type in _SIZED_BY_TYPE else _sized_by_config(skeleton)
    kept = {path for path in paths if last_name(path) in names}
    while alone := {last_name(path) for path in kept if _lacks_partner(path, kept)}:
        kept = {path for path in kept if last_name(path) not in alone}
    return set(map(last_name, kept))


def _lacks_partner(path: str, paths: Collection[str]) -> bool:
    parent, _, name = path.rpartition(".")
    return name in _PARTNERS and f"{parent}.{_PARTNERS[name]}" not in paths


def _sized_by_config(skeleton: Skeleton) -> set[str]:
    """The modules that have, in every layer, the width that SGLang computes from the config."""
    config = skeleton.model.config.get_text_config().to_dict()
    names = _ATTENTION | _MLP | (_LATENT_ATTENTION if "kv_lora_rank" in config else set())
    for index, layer in enumerate(skeleton.model.get_submodule(skeleton.layers_path).children()):
        assumed = _attention_widths(config) | _mlp_widths(config, index)
        for path, module in layer.named_modules():
            name = last_name(path)
            if name in assumed and hasattr(module, "in_features"):
                width = module.in_features if name in ("o_proj", "down_proj") else module.out_features
                if width != assumed[name]:
                    names.discard(name)
    return names


def _attention_widths(config: Mapping[str, Any]) -> dict[str, int]:
    """The widths that SGLang assumes. They miss the gate in Qwen3-Next's queries, and Gemma 4's two head sizes."""
    heads = config.get("num_attention_heads") or 1
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // heads
    queries, keys = heads * head_size, (config.get("num_key_value_heads") or 0) * head_size
    values = heads * (config.get("v_head_dim") or head_size)
    return {
        "q_proj": queries,
        "k_proj": keys,
        "v_proj": keys,
        "qkv_proj": queries + 2 * keys,
        "o_proj": values,
    }


def _mlp_widths(config: Mapping[str, Any], layer: int) -> dict[str, int]:
    """The widths that SGLang assumes. It knows DeepSeek's shared experts, and so misses Qwen3-Next's."""
    width = config.get("intermediate_size") or 0
    first_sparse_layer = config.get("first_k_dense_replace")
    if first_sparse_layer is not None and layer >= first_sparse_layer and config.get("n_shared_experts"):
        width = config.get("moe_intermediate_size", 0) * config["n_shared_experts"]
    return {"gate_proj": width, "up_proj": width, "gate_up_proj": 2 * width, "down_proj": width}
