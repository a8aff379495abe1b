"""What the attention kernel returned in one pass through a layer, so that a second pass need not run it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class AttentionResults:
    """It records the kernel's calls. Given the `tensors` of an earlier pass, it answers the same calls from them."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors, self._is_replaying = list(tensors), bool(tensors)

    def call(self, kernel: Callable[..., tuple[Tensor, Tensor]], *arguments: Any) -> tuple[Tensor, Tensor]:
        if self._is_replaying:
            return self.tensors.pop(0), self.tensors.pop(0)
        output, normalizer = kernel(*arguments)
        self.tensors += [output, normalizer]
        return output, normalizer
