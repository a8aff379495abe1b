"""How much memory a forward pass over a batch takes, and which layers must stream to leave room for it."""

import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from megatune_engine.errors import CapacityError

_SAMPLING_BYTES = 48  # for each word of the vocabulary: logits, probabilities, their order and their totals
_UNKNOWN_CONTEXT = 1 << 20
_BUFFERS = 2  # of the weight feed
_GPU_TO_BUS_SPEED = 40  # reading a weight from GPU memory, against fetching it from the host
_USABLE_SHARE = 0.9
CPU_WORKING_BYTES = 1 << 30  # fixed, because batches that follow free memory would not repeat bit for bit


def context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNKNOWN_CONTEXT


@dataclass(frozen=True)
class InferenceMemory:
    cache_bytes: int  # a token
    activation_bytes: int  # a token, in the one layer that is running
    attention_bytes: int  # a pair of tokens, likewise
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig, itemsize: int) -> "InferenceMemory":
        text = config.get_text_config()
        cached = widest = heads = 0
        for layer in text.per_layer_config:
            heads = getattr(layer, "num_attention_heads", 1)
            key_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            cached += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * key_size
            inner = getattr(layer, "intermediate_size", None)
            inner = inner if isinstance(inner, int) else 4 * layer.hidden_size
            widest = max(widest, 8 * layer.hidden_size + 3 * inner)
        # Fused attention holds only its mask. Eager attention holds every head's scores, in fp32 too.
        attention = 1 + itemsize if text._attn_implementation == "sdpa" else heads * (4 + 2 * itemsize)
        return cls(cached * itemsize, widest * itemsize, attention, getattr(text, "vocab_size", 0))

    def reading(self, rows: int, length: int) -> int:
        """One pass over whole rows, with no cache."""
        return rows * length * (self.activation_bytes + length * self.attention_bytes)

    def generating(self, *, prompts: int, prompt_length: int, replies: int, reply_length: int) -> int:
        """`replies` in all, to `prompts` distinct prompts."""
        cache = replies * (prompt_length + reply_length) * self.cache_bytes
        return cache + self.reading(prompts, prompt_length) + replies * self.vocabulary * _SAMPLING_BYTES


@dataclass(frozen=True)
class Placement:
    streamed_layers: tuple[int, ...]
    working_bytes: int  # what the weights leave for caches and activations


def place_layers(
    sizes: dict[int, int], total: int, device: torch.device, *, least: int, wanted: int, budget: int | None
) -> Placement:
    """Choose which layers to stream, of those whose `sizes` are given, in a model of `total` bytes.

    Streaming one more layer slows every pass, but the room that it frees may save whole batches.
    """
    if budget is None and device.type == "cpu":
        return Placement((), max(least, CPU_WORKING_BYTES))
    budget = _free_gpu_bytes(device) if budget is None else budget
    layers = list(sizes)
    costs: dict[Placement, int] = {}
    for count in (0, *range(_BUFFERS + 1, len(layers) + 1)):
        # Spread evenly, so that resident layers compute while streamed ones arrive.
        chosen = tuple(layers[number * len(layers) // count] for number in range(count))
        streamed = [sizes[index] for index in chosen]
        working = budget - (total - sum(streamed)) - _BUFFERS * max(streamed, default=0)
        if working >= least:
            batches = math.ceil(wanted / working)
            costs[Placement(chosen, working)] = batches * (total + _GPU_TO_BUS_SPEED * sum(streamed))
    if not costs:
        raise CapacityError(
            f"One sequence needs {least / 1e9:.1f} GB beside the model's embeddings and two layers, and the GPU has "
            f"{budget / 1e9:.1f} GB free. Use shorter prompts or replies."
        )
    return min(costs, key=costs.__getitem__)


def _free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    return int(min(free, allowed) * _USABLE_SHARE)
