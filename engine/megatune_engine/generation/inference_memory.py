"""How much memory a forward pass over a batch takes."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from megatune_engine.generation.requests import Request

_SAMPLING_BYTES = 48  # for each token of the vocabulary: logits, probabilities, their order and their totals
_UNKNOWN_CONTEXT = 1 << 20
CPU_WORKING_BYTES = 1 << 30  # fixed, because batches that follow free memory would not repeat bit for bit


def context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNKNOWN_CONTEXT


@dataclass(frozen=True)
class InferenceMemory:
    key_value_bytes: dict[int, int]  # per token, summed over the layers that have each size of window
    state_bytes: int  # per sequence, in recurrent layers
    activation_bytes: int  # per token, in the one layer that is running
    attention_bytes: int  # per pair of tokens, likewise
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig, itemsize: int) -> "InferenceMemory":
        text = config.get_text_config()
        cached: Counter[int] = Counter()
        states = widest = heads = 0
        kinds = itertools.chain(getattr(text, "layer_types", None) or (), itertools.repeat(None))
        for layer, kind in zip(text.per_layer_config, kinds, strict=False):
            heads = getattr(layer, "num_attention_heads", 1)
            key_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            if kind == "linear_attention" and hasattr(layer, "linear_num_value_heads"):
                state_size = layer.linear_key_head_dim * layer.linear_value_head_dim
                states += 4 * layer.linear_num_value_heads * state_size  # in fp32
            else:
                window = layer.sliding_window if kind == "sliding_attention" else _UNKNOWN_CONTEXT
                key_value_heads = getattr(layer, "num_key_value_heads", None) or heads
                cached[window] += 2 * key_value_heads * key_size * itemsize
            inner = getattr(layer, "intermediate_size", None)
            inner = inner if isinstance(inner, int) else 4 * layer.hidden_size
            widest = max(widest, 8 * layer.hidden_size + 3 * inner)
        # Fused attention holds only its mask. Eager attention holds every head's scores, in fp32 too.
        attention = 1 + itemsize if text._attn_implementation == "sdpa" else heads * (4 + 2 * itemsize)
        return cls(cached, states, widest * itemsize, attention, getattr(text, "vocab_size", 0))

    def reading(self, rows: int, length: int) -> int:
        """The bytes for one pass over whole rows, with no cache."""
        return rows * length * (self.activation_bytes + length * self.attention_bytes)

    def cache(self, rows: int, length: int) -> int:
        keys = sum(min(length, window) * size for window, size in self.key_value_bytes.items())
        return rows * (keys + self.state_bytes)

    def generating(self, *, prompts: int, prompt_length: int, replies: int, reply_length: int) -> int:
        """The bytes to generate `replies` replies at once, which share `prompts` distinct prompts."""
        # Prompts are read into a cache of their own, which trims its windows only afterwards.
        prefill = self.reading(prompts, prompt_length) + prompts * self.state_bytes
        prefill += prompts * prompt_length * sum(self.key_value_bytes.values())
        return (
            self.cache(replies, prompt_length + reply_length)
            + prefill
            + replies * self.vocabulary * _SAMPLING_BYTES
        )

    def answering(self, requests: Sequence[Request]) -> int:
        """The bytes to run all of `requests` as one batch."""
        prompt_length = max(len(request.prompt) for request in requests)
        return self.generating(
            prompts=len({request.prompt for request in requests}),
            prompt_length=prompt_length,
            replies=len(requests),
            reply_length=max(request.length for request in requests) - prompt_length,
        )

    def fitting(self, requests: Sequence[Request], working_bytes: int) -> int:
        """How many of the first requests can run at once. It is at least one."""
        sizes = range(1, len(requests) + 1)
        return max(1, bisect.bisect(sizes, working_bytes, key=lambda size: self.answering(requests[:size])))
