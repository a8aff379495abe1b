"""Very long rows: the parts of a model that treat each token alone run a tile at a time.

Only a tile's input is kept, and its backward pass recomputes the rest, so a row's length costs a few hidden states
a token and never the width of an MLP.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

_token_wise: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def in_tiles(parent: nn.Module, tokens: int, routers: Sequence[str] = ()) -> Iterator[None]:
    """Tile those of `parent`'s children that turn out to be token-wise, such as norms and MLPs.

    A child that holds one of the `routers` runs whole, since their loss needs all of a row's logits at once.
    """
    whole = {path.partition(".")[0] for path in routers}
    children = [child for name, child in parent.named_children() if name not in whole]
    for child in children:
        child.forward = functools.partial(_forward, child, tokens)
    try:
        yield
    finally:
        for child in children:
            del child.forward


def _forward(module: nn.Module, tile: int, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if len(args) == 1 and not kwargs else None
    is_long = isinstance(hidden, Tensor) and hidden.ndim == 3 and hidden.shape[1] > tile
    if hidden is None or not is_long or not _is_token_wise(module, hidden):
        return type(module).forward(module, *args, **kwargs)

    bound = module.state_dict(keep_vars=True)
    # Through an fp32 copy, so that the tiles' gradients are summed in fp32.
    wide = {name: weight.float() if weight.requires_grad else weight for name, weight in bound.items()}

    def run(piece: Tensor) -> Tensor:
        return functional_call(module, {name: wide[name].to(bound[name].dtype) for name in bound}, (piece,))

    return torch.cat(
        [checkpoint(run, piece, use_reentrant=False) for piece in hidden.split(tile, dim=1)], dim=1
    )


@torch.no_grad()
def _is_token_wise(module: nn.Module, hidden: Tensor) -> bool:
    """Whether two tokens come out the same without the one before them and the one after."""
    if module not in _token_wise:
        _token_wise[module] = False  # which lets the trial itself through, whatever the tile
        weights = {
            name: each.float() if each.is_floating_point() else each
            for name, each in module.state_dict().items()
        }
        trial, was_training = hidden[:1, :4].float(), module.training
        module.eval()
        together, alone = (functional_call(module, weights, (tokens,)) for tokens in (trial, trial[:, 1:3]))
        module.train(was_training)
        if isinstance(together, Tensor) and together.shape[:2] == trial.shape[:2]:
            _token_wise[module] = bool((together[:, 1:3] - alone).norm() <= 1e-5 * alone.norm())
    return _token_wise[module]
