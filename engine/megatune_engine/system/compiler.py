"""`torch.compile`, where it is wanted and for as long as it works."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatune_engine.reports import Message, Reporter

Result = TypeVar("Result")

_OPTIONS: dict[str, Any] = {
    # With torch's own random kernels, a layer's forward graph and its recompute draw the same dropout.
    "fallback_random": True,
    # These two depend on the number of tokens, so a smaller micro-batch would be compiled again.
    "shape_padding": False,
    "triton.mix_order_reduction": False,
    "dynamic_scale_rblock": False,  # it builds most reductions twice, one after the other
}


class Compiler:
    def __init__(self, enabled: bool, report: Reporter) -> None:
        self.enabled = enabled
        self._report = report
        self._announced = False

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        then: Callable[[Any], Result] = lambda result: result,
    ) -> Result:
        """`then(function(*args))`. If compiling fails, say so and do it without.

        A backward graph is compiled when it first runs, so a backward pass belongs in `then`.
        """
        if self.enabled:
            from torch._dynamo import config, exc  # slow to import
            from torch._functorch import config as autograd_config

            if not self._announced:
                self._announced = True
                self._report(
                    Message("Compiling the model's layers. Later jobs on this model reuse the result.")
                )
            try:
                with (
                    # Past its limit, dynamo would stop compiling without telling the user.
                    config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True),
                    # Our autograd functions are traced whole, so the cache's key covers them.
                    autograd_config.patch(autograd_cache_allow_custom_autograd_functions=True),
                ):
                    return then(_compiled(function)(*args))
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as failure:
                self.give_up(" ".join(str(failure).strip().splitlines()[:2]))
        return then(function(*args))

    def give_up(self, cause: str) -> None:
        self.enabled = False
        self._report(Message(f"Compiling failed, so the job goes on uncompiled and slower: {cause}", "warn"))

    def mark_dynamic(self, tensor: Tensor, size: int) -> Tensor:
        """Announce that the dimension of this size will differ next time, which saves compiling again."""
        if self.enabled and size in tensor.shape:
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.shape.index(size))
        return tensor


UNCOMPILED = Compiler(False, lambda report: None)


@contextlib.contextmanager
def warming_up_compiler(enabled: bool) -> Iterator[None]:
    """Start the compiler's imports and worker processes, which take seconds, on a thread beside the enclosed work.

    A failure is left for `Compiler.run` to meet again and report.
    """
    with ThreadPoolExecutor(1, "compiler-warm-up") as thread:
        if enabled:
            thread.submit(_warm_up)
        yield


def _warm_up() -> None:
    from torch._inductor import async_compile, codecache, compile_fx  # noqa: F401

    async_compile.maybe_warm_pool()
    # The cache's keys include these two, which hash all of a package's files.
    codecache.torch_key()
    codecache.triton_key()


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    _fence_read_backs()
    return torch.compile(function, options=_OPTIONS)


@functools.cache
def _fence_read_backs() -> None:
    """Make a generated kernel wait for all of its warps before it reads what an earlier loop of its own has stored.

    Triton may give the store and the load to different warps, and Inductor puts no barrier between them
    (triton-lang/triton#10924). The norm of Qwen3.5's queries then gets a gradient that is up to a quarter wrong.
    """
    from torch._inductor.codegen.triton import TritonKernel

    load = TritonKernel.load

    def fenced_load(kernel: TritonKernel, name: str, index: Any) -> Any:
        if name in kernel.cse.invalidated_stores:
            kernel.body.writeline("tl.debug_barrier()")  # the body ends with the last finished loop
        return load(kernel, name, index)

    TritonKernel.load = fenced_load  # type: ignore[method-assign, assignment]
