"""Causal attention over a very long row, as a sum over square blocks of queries and keys.

A kernel gives each block's output and the logarithm of its softmax's denominator, and those are all that it takes to
join the blocks. Nothing is left out, so only the rounding differs from one call over the whole row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# From query, key, value and whether it is causal, to the output and the logarithms of the denominators.
Kernel = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


def attend_in_blocks(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, longest_block: int
) -> tuple[Tensor, Tensor]:
    """Tensors are (rows, heads, length, width), and the logarithms are (rows, heads, length, 1)."""
    count = -(-query.shape[2] // longest_block)
    if count == 1:
        return kernel(query, key, value, True)
    output, normalizers = torch.empty_like(query), []
    # Blocks of about one size, so that the last is never a sliver.
    queries, keys, values, outputs = (part.tensor_split(count, dim=2) for part in (query, key, value, output))
    for own in range(count):
        total, normalizer = kernel(queries[own], keys[own], values[own], True)
        total = total.float()
        for earlier in range(own):
            part, of_part = kernel(queries[own], keys[earlier], values[earlier], False)
            of_both = torch.logaddexp(normalizer, of_part)
            total.mul_((normalizer - of_both).exp()).addcmul_(part, (of_part - of_both).exp())
            normalizer = of_both
        outputs[own].copy_(total)
        normalizers.append(normalizer)
    return output, torch.cat(normalizers, dim=2)
