"""Linear attention by the gated delta rule, and the short convolution before it, over packed rows.

transformers' own functions for these would carry one row's state into the next. Ours take their place in any call
that has each token's position in its row, as the keyword `row_positions`. In decoding, the keyword
`state_in_place` asks for a fused step that overwrites the cache's state. Other calls are left as they were.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from megatune_engine.layers.kernels.recurrence import Scan, UnitLowerInverse

_CHUNK = 64
_DELTA_RULE, _CONVOLUTION = "torch_chunk_gated_delta_rule", "causal_conv1d_forward"
_DELTA_RULE_STEP = "torch_recurrent_gated_delta_rule"


def install(layer: nn.Module) -> bool:
    """Redirect the layer's calls to this module's functions. Returns whether it has linear attention at all."""
    forwards = [inspect.unwrap(type(module).forward) for module in layer.modules()]
    homes = {
        each.__module__ for each in forwards if {_DELTA_RULE, _CONVOLUTION} <= set(each.__code__.co_names)
    }
    for home in homes:
        _redirect(home)
    return bool(homes)


@functools.cache
def _redirect(home: str) -> None:
    module = sys.modules[home]
    setattr(module, _DELTA_RULE, _on_packed_rows(_delta_rule, getattr(module, _DELTA_RULE)))
    setattr(module, _CONVOLUTION, _on_packed_rows(_convolve, getattr(module, _CONVOLUTION)))
    if hasattr(module, _DELTA_RULE_STEP):
        theirs = getattr(module, _DELTA_RULE_STEP)
        setattr(module, _DELTA_RULE_STEP, functools.partial(_delta_rule_step, theirs))


def _on_packed_rows(ours: Callable, theirs: Callable) -> Callable:
    def either(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs) if "row_positions" in kwargs else theirs(*args, **kwargs)

    return either


def _delta_rule_step(theirs: Callable, *heads: Tensor, state_in_place: bool = False, **options: Any) -> Any:
    """`heads` are the queries, keys and values, as (batch, 1, heads, width)."""
    if not (state_in_place and heads[0].is_cuda):
        return theirs(*heads, **options)
    from megatune_engine.layers.kernels import triton_slots  # only a CUDA build of PyTorch has Triton

    query, key, value, log_decay, beta = (part[:, 0] for part in (*heads, options["g"], options["beta"]))
    state, normalize = options["initial_state"], options.get("use_qk_l2norm_in_kernel", False)
    return triton_slots.delta_rule_step(query, key, value, log_decay, beta, state, normalize)[:, None], state


def _convolve(
    convolution: nn.Conv1d,
    hidden: Tensor,
    *_: Any,
    row_positions: Tensor,
    activation: str | None = None,
    **__: Any,
) -> Tensor:
    """A causal convolution of each channel by itself. Takes and returns (batch, channels, tokens)."""
    hidden, taps = hidden.mT, convolution.weight[:, 0].T.flip(0)
    output = hidden * taps[0]
    for back in range(1, len(taps)):
        earlier = F.pad(hidden, (0, 0, back, 0))[:, :-back]
        output = output.addcmul(torch.where(row_positions[..., None] >= back, earlier, 0), taps[back])
    if convolution.bias is not None:
        output = output + convolution.bias
    return (ACT2FN[activation](output) if activation else output).mT


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    row_positions: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes and returns (batch, tokens, heads, width). `g`, the logarithm of the decay, and `beta` have no width.

    Each token decays the state S, adds k (beta (v - k S)) to it, and reads q S. Within a chunk of tokens that is a few
    matrix products (Yang et al., "Gated Delta Networks"), so only the chunks need a scan. Chunks take no notice of
    rows: the start of a row is a decay to zero.
    """
    shape, dtype, repeats = value.shape, value.dtype, value.shape[2] // key.shape[2]
    if use_qk_l2norm_in_kernel:
        query, key = _unit_length(query), _unit_length(key)
    query, key, value = (_in_chunks(part.to(dtype)) for part in (query * query.shape[-1] ** -0.5, key, value))
    # Only small differences of these large sums are used, so they need more digits than the model has.
    wide = torch.float64 if dtype == torch.float32 else torch.float32
    log_decay, beta = _in_chunks(g.to(wide)).cumsum(-1), _in_chunks(beta.float())

    # The rows of a chunk are numbered from 1, and 0 is the one that goes on from the chunk before.
    row = _in_chunks(row_positions[..., None] == 0).cumsum(-1)
    index = torch.arange(_CHUNK, device=row.device)
    sees = (row[..., :, None] == row[..., None, :]) & (index[:, None] >= index)
    between = torch.where(sees, log_decay[..., :, None] - log_decay[..., None, :], -torch.inf).float().exp()
    since_start = log_decay.float().exp() * (row == 0)
    until_end = (log_decay[..., -1:] - log_decay).float().exp() * (row == row[..., -1:])

    def for_each_value_head(part: Tensor) -> Tensor:
        return part.repeat_interleave(repeats, dim=1)

    overlaps = for_each_value_head(key @ key.mT) * between * beta[..., None]
    attention = (for_each_value_head(query @ key.mT) * between).to(dtype)
    query, key = for_each_value_head(query), for_each_value_head(key)
    mixing = UnitLowerInverse.apply(overlaps.tril(-1), dtype) * beta[..., None, :]
    states, written = Scan.apply(
        mixing.to(dtype) @ value,
        (-mixing * since_start[..., None, :]).to(dtype) @ key,
        (key * until_end[..., None]).to(dtype),
        since_start[..., -1],
    )
    output = (query * since_start[..., None]).to(dtype) @ states + attention @ written
    return output.transpose(1, 2).flatten(0, 1)[: shape[0] * shape[1]].reshape(shape), None


def _unit_length(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _in_chunks(tensor: Tensor) -> Tensor:
    """From (batch, tokens, heads, ...) to (chunks, heads, tokens, ...), filled up with zeros.

    There is always some filling and more than one chunk, or the compiler would make graphs for those cases too.
    """
    tensor = tensor.flatten(0, 1)
    chunks = len(tensor) // _CHUNK + 2
    filled = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, chunks * _CHUNK - len(tensor)))
    return filled.unflatten(0, (chunks, _CHUNK)).transpose(1, 2).contiguous()
