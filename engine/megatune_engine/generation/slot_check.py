"""Checks that a model gives the same logits with `SlotDecoder` as with its own attention and cache."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatune_engine.generation.decoder import Decoder, PaddedDecoder
from megatune_engine.generation.slot_decoder import SlotDecoder
from megatune_engine.system.failures import first_line

_PROMPT_LENGTHS, _PASSES = (6, 3, 2), 3
# As shares of the logits' standard deviation. In bf16, two right answers from a deep model differ by up to a tenth.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.25}


def why_not_in_slots(model: PreTrainedModel, device: torch.device, *, graphed: bool) -> str | None:
    """None if the model passes. Its code was not written for slots, so any exception counts as a reason."""
    length = max(_PROMPT_LENGTHS) + _PASSES
    expected = _logits(PaddedDecoder(model, device), model)
    try:
        found = _logits(
            SlotDecoder(model, device, slots=len(expected[0]), length=length, graphed=graphed), model
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        text = first_line(failure)
        return "it computes with a dense mask" if "SlotMask" in text else text
    errors = (found - expected).std(-1) / expected.std(-1)
    # Rounding can tip a router's choice in one row, so a pass is judged by its median row.
    error = errors.median(-1).values.max().item()
    if error > _TOLERANCES[model.dtype] or found.isnan().any() > expected.isnan().any():
        return f"its logits would be off by {error:.2g} of their spread"
    return None


def _logits(decoder: Decoder, model: PreTrainedModel) -> Tensor:
    """The logits of a few passes over random tokens, as (passes, rows, vocabulary)."""
    size, random = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)

    def draw(count: int) -> tuple[int, ...]:
        """From the middle of the vocabulary, where there are no special tokens."""
        return tuple(torch.randint(size // 4, size // 2, (count,), generator=random).tolist())

    decoder.add([draw(length) for length in _PROMPT_LENGTHS])
    return torch.stack([decoder.advance(draw(len(_PROMPT_LENGTHS))).float() for _ in range(_PASSES)])
