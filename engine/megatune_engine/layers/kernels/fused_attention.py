"""Causal attention over packed rows in one fused kernel, with windows, soft caps, sinks and heads of any width.

The kernel is chosen inside a custom operator, which the compiler does not look into. So one compiled graph serves
rows of any number and length, with a window or without.
"""

import functools
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from megatune_engine.layers.kernels.attention_results import AttentionResults
from megatune_engine.layers.kernels.blockwise import attend_in_blocks

_WIDEST_FLASH, _WIDEST = 256, 512  # heads
# On longer rows cuDNN's forward kernel draws more power for the same work, and the GPU lowers its clock by up to a
# fifth. Its backward kernel is as fast at any length.
_LONGEST_CUDNN_BLOCK = 2**16

aten = torch.ops.aten


class RowLayout(NamedTuple):
    """The shape of a micro-batch's rows. It is passed as a CPU tensor: each value of an int would be compiled anew."""

    longest: int
    window: int  # 0 if every token sees all of its row so far
    equal_rows: int  # how many there are if they form a rectangle with no window, and otherwise 0


def supports(query: Tensor, value: Tensor) -> bool:
    width = max(query.shape[-1], value.shape[-1])
    return query.is_cuda and query.dtype == torch.bfloat16 and width <= _WIDEST


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    boundaries: Tensor,
    layout: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    results: AttentionResults | None,
) -> Tensor:
    """Takes and returns (tokens, heads, width). Heads are filled with zeros up to a width that the kernel has."""
    value_width = value.shape[-1]
    width = max(query.shape[-1], value_width)
    width = max(16, 1 << (width - 1).bit_length()) if _needs_triton(width, softcap) else -(-width // 8) * 8
    query, key, value = (_widened(part, width) for part in (query, key, value))
    softcap, compiled = softcap or 0.0, torch.compiler.is_compiling()
    output = _Attention.apply(query, key, value, sinks, boundaries, layout, scale, softcap, compiled, results)
    return output[..., :value_width]


def _needs_triton(width: int, softcap: float | None) -> bool:
    return bool(softcap) or width > _WIDEST_FLASH


def _choose_kernel(
    query: Tensor, key: Tensor, value: Tensor, rows: RowLayout, softcap: float, compiled: bool
) -> Literal["triton", "cudnn", "flash"]:
    """An uncompiled job avoids Triton where it can: it is too short to repay the build, or building has failed."""
    if _needs_triton(query.shape[-1], softcap):
        return "triton"
    if rows.equal_rows:
        queries, keys, values = _rectangles(rows, query, key, value)
        causal_and_grouped = SDPAParams(queries, keys, values, None, 0.0, True, True)
        if can_use_cudnn_attention(causal_and_grouped):
            return "cudnn"
    return "triton" if compiled and _triton().is_tuned_for(query) else "flash"


def _triton() -> ModuleType:
    """Only a CUDA build of PyTorch comes with Triton."""
    from megatune_engine.layers.kernels import triton_attention

    return triton_attention


def _widened(heads: Tensor, width: int) -> Tensor:
    missing = width - heads.shape[-1]
    return (F.pad(heads, (0, missing)) if missing else heads).contiguous()


class _Attention(torch.autograd.Function):
    """A sink is one more term in the softmax's denominator, with no value.

    So the kernel runs without it, and its output is scaled down afterwards. Given that output and the larger
    denominator, the kernel's own backward pass is exact.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        boundaries: Tensor,
        layout: Tensor,
        scale: float,
        softcap: float,
        compiled: bool,
        results: AttentionResults | None,
    ) -> Tensor:
        arguments = query, key, value, boundaries, layout, scale, softcap, compiled
        output, normalizer = _forward(*arguments) if results is None else results.call(_forward, *arguments)
        if sinks is not None:
            with_sinks = torch.logaddexp(normalizer, sinks.float()[:, None])
            kept = (normalizer - with_sinks).exp()
            output, normalizer = (output * kept.T[:, :, None]).to(output.dtype), with_sinks
        ctx.save_for_backward(query, key, value, sinks, output, normalizer, boundaries, layout)
        ctx.settings = scale, softcap, compiled
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, normalizer, boundaries, layout = ctx.saved_tensors
        gradient = gradient.contiguous()
        of_query, of_key, of_value = _backward(
            gradient, query, key, value, output, normalizer, boundaries, layout, *ctx.settings
        )
        of_sinks = None
        if sinks is not None and ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - normalizer).exp()
            of_sinks = -(shares.T * (gradient.float() * output).sum(-1)).sum(0).to(sinks.dtype)
        return of_query, of_key, of_value, of_sinks, None, None, None, None, None, None


@torch.library.custom_op("megatune::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    layout: Tensor,
    scale: float,
    softcap: float,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator as (heads, tokens)."""
    rows = RowLayout(*layout.tolist())
    kernel = _choose_kernel(query, key, value, rows, softcap, compiled)
    if kernel == "triton":
        return _triton().forward(query, key, value, boundaries, rows.longest, rows.window, scale, softcap)
    if kernel == "cudnn":
        queries, keys, values = _rectangles(rows, query, key, value)
        cudnn = functools.partial(_cudnn_forward, scale=scale)
        output, normalizer = attend_in_blocks(cudnn, queries, keys, values, _LONGEST_CUDNN_BLOCK)
        return _packed(output), normalizer.transpose(0, 1).reshape(query.shape[1], -1).contiguous()
    output, normalizer, *_ = aten._flash_attention_forward(
        query, key, value, return_debug_mask=False, scale=scale, **_flash_arguments(boundaries, rows)
    )
    return output, normalizer


@torch.library.custom_op("megatune::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    normalizer: Tensor,
    boundaries: Tensor,
    layout: Tensor,
    scale: float,
    softcap: float,
    compiled: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = RowLayout(*layout.tolist())
    output, normalizer = output.contiguous(), normalizer.contiguous()
    kernel = _choose_kernel(query, key, value, rows, softcap, compiled)
    if kernel == "triton":
        tensors = gradient, query, key, value, output, normalizer, boundaries
        return _triton().backward(*tensors, rows.longest, rows.window, scale, softcap)
    no_seed = torch.empty((), dtype=torch.int64, device=query.device)  # there is no dropout
    if kernel == "cudnn":
        of_query, of_key, of_value = aten._scaled_dot_product_cudnn_attention_backward(
            *_rectangles(rows, gradient, query, key, value, output),
            logsumexp=normalizer.view(-1, rows.equal_rows, rows.longest, 1).transpose(0, 1).contiguous(),
            philox_seed=no_seed,
            philox_offset=no_seed,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=rows.longest,
            max_k=rows.longest,
            dropout_p=0.0,
            is_causal=True,
            scale=scale,
        )
        return _packed(of_query), _packed(of_key), _packed(of_value)
    return aten._flash_attention_backward(
        gradient,
        query,
        key,
        value,
        output,
        normalizer,
        rng_state=torch.empty(2, dtype=torch.uint64, device=query.device),
        unused=no_seed,
        scale=scale,
        **_flash_arguments(boundaries, rows),
    )


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _cudnn_forward(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, *, scale: float
) -> tuple[Tensor, Tensor]:
    output, normalizer, *_ = aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, compute_log_sumexp=True, is_causal=is_causal, scale=scale
    )
    return output, normalizer.view(*query.shape[:3], 1)


def _flash_arguments(boundaries: Tensor, rows: RowLayout) -> dict[str, Any]:
    return {
        "cum_seq_q": boundaries,
        "cum_seq_k": boundaries,
        "max_q": rows.longest,
        "max_k": rows.longest,
        "dropout_p": 0.0,
        "is_causal": True,
        "window_size_left": rows.window - 1,  # -1 is no window
        "window_size_right": 0,
    }


def _rectangles(rows: RowLayout, *packed: Tensor) -> list[Tensor]:
    """Each from (tokens, heads, width) to (rows, heads, length, width).

    cuDNN takes fewer shapes when it must also go backward, and `requires_grad` is how it is told. Both passes have to
    get the same answer.
    """
    shape = rows.equal_rows, rows.longest
    return [each.unflatten(0, shape).transpose(1, 2).detach().requires_grad_() for each in packed]


def _packed(rectangle: Tensor) -> Tensor:
    return rectangle.transpose(1, 2).flatten(0, 1).contiguous()
