"""Real models' shapes, and the work of training them."""

from collections.abc import Sequence

from transformers import PreTrainedConfig, Qwen2Config, Qwen3MoeConfig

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

    A token costs 6 for each trained parameter of a matrix product that it meets, 4 for each frozen one, and
    6 x layers x attention width x its row's length.
    """
    config = skeleton.model.config
    in_layers = in_head = 0.0
    for name, tensor in skeleton.tensors.items():
        cost = (6 if tensor.trainable else 4) * tensor.shape.numel()
        if name.startswith(skeleton.head_path):
            in_head += cost
        elif name.startswith(skeleton.layers_path) and len(tensor.shape) >= 2:
            in_layers += cost * (
                config.num_experts_per_tok / tensor.shape[0] if len(tensor.shape) == 3 else 1
            )
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = 6 * config.num_hidden_layers * config.num_attention_heads * head_width
    return sum(
        len(row) * (in_layers + attention * len(row)) + in_head * int(row.trained.sum()) for row in rows
    )
