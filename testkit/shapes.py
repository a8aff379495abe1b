"""Real models' shapes, and the work of training them."""

from collections.abc import Sequence
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig, Qwen2Config, Qwen3MoeConfig

from megatune_engine.data.examples import Row
from megatune_engine.models.skeleton import Skeleton

# width, MLP width, layers, heads, key-value heads
_QWEN2_5 = {
    "tiny": (64, 128, 2, 4, 2),  # for trying a benchmark on a CPU
    "1.5b": (1536, 8960, 28, 12, 2),
    "3b": (2048, 11008, 36, 16, 2),
    "7b": (3584, 18944, 28, 28, 4),
    "14b": (5120, 13824, 48, 40, 8),
    "32b": (5120, 27648, 64, 40, 8),
    "72b": (8192, 29568, 80, 64, 8),
    "120b": (12288, 28672, 88, 96, 8),  # Mistral Large 2's layers
}
_COMMON = {"max_position_embeddings": 2**20, "dtype": "bfloat16", "tie_word_embeddings": False}

_GEMMA = {
    "num_hidden_layers": 6,  # five with a window, and one without
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "sliding_window": 1024,
}
# Each has its model type, and where it differs from that type's defaults.
_RECENT = {
    "gemma3-27b": ("gemma3_text", _GEMMA | {"head_dim": 128}),
    "gemma4-31b": (
        "gemma4_text",
        _GEMMA
        | {
            "num_global_key_value_heads": 4,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
        },
    ),
    "qwen3.5-27b": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 4,  # three with linear attention, and one without
            "hidden_size": 5120,
            "intermediate_size": 17_408,
            "num_attention_heads": 24,
            "linear_num_value_heads": 48,
        },
    ),
    "qwen3-235b": (
        "qwen3_moe",
        {
            "num_hidden_layers": 2,
            "hidden_size": 4096,
            "num_attention_heads": 64,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1536,
            "norm_topk_prob": True,
        },
    ),
    "gpt-oss-120b": ("gpt_oss", {"num_hidden_layers": 2}),
}
RECENT_MODELS = tuple(_RECENT)
_LARGE = {
    "gpt-oss-120b": ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),
    "llama-70b": (
        "llama",
        {
            "num_hidden_layers": 80,
            "hidden_size": 8192,
            "intermediate_size": 28_672,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "vocab_size": 128_256,
            "max_position_embeddings": 131_072,
        },
    ),
    "qwen3-235b": ("qwen3_moe", _RECENT["qwen3-235b"][1] | {"num_hidden_layers": 94}),
    "deepseek-v3": (
        "deepseek_v3",
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    ),
}


def recent_shape(name: str, layers: int | None = None) -> PreTrainedConfig:
    """A few layers at their real width, and a small vocabulary so that the head does not outweigh them."""
    model_type, sizes = _RECENT[name]
    depth = {"num_hidden_layers": layers} if layers else {}
    return CONFIG_MAPPING[model_type](**sizes | depth, vocab_size=16_384, dtype="bfloat16")


def large_shape(name: str, layers: int | None = None, **changes: Any) -> PreTrainedConfig:
    """A whole model, quantized as it is published."""
    model_type, sizes = _LARGE[name]
    depth = {"num_hidden_layers": layers} if layers else {}
    return CONFIG_MAPPING[model_type](**sizes | depth | changes, dtype="bfloat16")


def shape(name: str, layers: int | None = None) -> PreTrainedConfig:
    if name == "30b-a3b":
        return Qwen3MoeConfig(
            hidden_size=2048,
            num_hidden_layers=layers or 48,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            norm_topk_prob=True,
            vocab_size=151_936,
            **_COMMON,
        )
    width, mlp_width, depth, heads, key_value_heads = _QWEN2_5[name]
    return Qwen2Config(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        vocab_size={"tiny": 512, "120b": 32_768}.get(name, 152_064),
        **_COMMON,
    )


def training_flops(skeleton: Skeleton, rows: Sequence[Row]) -> float:
    """Useful work only: no recompute, no padding, and the head only where it is applied.

    A token costs 6 FLOPs for each trained parameter of a matrix product that it meets, 4 for each frozen one, and
    6 x attention width x its row's length for each layer whose attention is not linear.
    """
    config = skeleton.model.config
    head = f"{skeleton.head_path}.weight"
    in_layers = in_head = 0.0
    for name, tensor in skeleton.tensors.items():
        cost = (6 if tensor.trainable else 4) * tensor.shape.numel()
        if name == skeleton.aliases.get(head, head):
            in_head += cost
        elif name.startswith(skeleton.layers_path) and len(tensor.shape) >= 2 and "bias" not in name:
            is_experts = len(tensor.shape) == 3 and "conv" not in name
            in_layers += cost * (config.num_experts_per_tok / tensor.shape[0] if is_experts else 1)
    attention = sum(
        6 * config.num_attention_heads * _head_size(layer.self_attn)
        for layer in skeleton.model.get_submodule(skeleton.layers_path)
        if hasattr(layer, "self_attn")
    )
    return sum(len(row) * (in_layers + attention * len(row)) + in_head * row.trained_tokens for row in rows)


def _head_size(attention: Any) -> float:
    """Latent attention has wider keys than values."""
    is_latent = hasattr(attention, "qk_head_dim")
    return (attention.qk_head_dim + attention.v_head_dim) / 2 if is_latent else attention.head_dim
