"""`torch.compile`, where it is wanted and for as long as it works."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatune_engine.reports import Message, Reporter

Result = TypeVar("Result")


class Compiler:
    def __init__(self, enabled: bool, report: Reporter) -> None:
        self.enabled = enabled
        self._report = report

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        dynamic: bool = False,
        then: Callable[[Any], Result] = lambda result: result,
    ) -> Result:
        """`then(function(*args))`. If compiling fails, say so and do it without.

        A backward graph is compiled when it first runs, so a backward pass belongs in `then`.
        """
        if self.enabled:
            from torch._dynamo import config, exc  # slow to import

            try:
                # Past its limit, dynamo would stop compiling without telling the user.
                with config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
                    return then(_compiled(function, dynamic)(*args))
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as failure:
                self.enabled = False
                cause = " ".join(str(failure).strip().splitlines()[:2])
                self._report(
                    Message(f"Compiling failed, so the job goes on uncompiled and slower: {cause}", "warn")
                )
        return then(function(*args))

    def mark_dynamic(self, tensor: Tensor, size: int) -> Tensor:
        """Announce that the dimension of this size will differ next time, which saves compiling again."""
        if self.enabled and size in tensor.shape:
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.shape.index(size))
        return tensor


UNCOMPILED = Compiler(False, lambda report: None)


@functools.cache
def _compiled(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    # With torch's own random kernels, a layer's forward graph and its recompute draw the same dropout.
    return torch.compile(function, dynamic=dynamic or None, options={"fallback_random": True})
