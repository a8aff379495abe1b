"""A layer's experts, run a group at a time.

A group is the model's own module with fewer experts, called on one copy of a token for each of the group's experts that
the token chose. The sum over all groups is what the whole module gives.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routed(NamedTuple):
    """What a layer gives its experts."""

    hidden: Tensor  # (tokens, width)
    chosen: Tensor  # (tokens, top k)
    weights: Tensor  # (tokens, top k)


@dataclass(frozen=True)
class Copies:
    """Some copies of tokens, all for one group, in the order of their experts."""

    places: Tensor  # in the flattened `chosen`
    tokens: Tensor
    members: Tensor  # each one's expert, numbered within the group
    counts: list[int]  # of each expert's

    def of(self, routed: Routed) -> Routed:
        weights = routed.weights.flatten()[self.places]
        return Routed(
            routed.hidden.index_select(0, self.tokens), self.members[:, None].clone(), weights[:, None]
        )

    def add_to(self, total: Tensor, values: Tensor) -> None:
        """Add each copy's value to its token's row of `total`.

        One expert never has a token twice, so adding an expert at a time makes the GPU's sums deterministic.
        """
        for tokens, piece in zip(self.tokens.split(self.counts), values.split(self.counts), strict=True):
            total.index_add_(0, tokens, piece.to(total.dtype))


class Dispatch:
    """The copies of some tokens, sorted by expert. Making one waits for the GPU, to learn each expert's count."""

    def __init__(self, chosen: Tensor, count: int, group_size: int, *, only_chosen: bool = False) -> None:
        """With `only_chosen`, the groups leave out the experts that no token chose."""
        owners, self._places = chosen.flatten().sort(stable=True)
        self._tokens = self._places // chosen.shape[1]
        self._starts = torch.searchsorted(owners, torch.arange(count + 1, device=owners.device)).tolist()
        if self._starts[0] or self._starts[-1] < len(owners):
            raise NotImplementedError("its routers choose experts that do not exist")
        experts = [e for e in range(count) if not only_chosen or self._starts[e] < self._starts[e + 1]]
        if only_chosen:
            owners = torch.searchsorted(torch.tensor(experts, device=owners.device), owners)
        self._members = owners % group_size
        self.groups = in_groups(experts, group_size)

    def copies(self, group: Sequence[int], most: int) -> Iterator[Copies]:
        """The group's copies, in pieces of about equal size, none larger than `most`."""
        first, end = self._starts[group[0]], self._starts[group[-1] + 1]
        pieces = -(-(end - first) // most)
        cuts = [first + (end - first) * piece // pieces for piece in range(pieces)]
        for start, stop in itertools.pairwise([*cuts, end]):
            overlaps = (min(stop, self._starts[e + 1]) - max(start, self._starts[e]) for e in group)
            own = slice(start, stop)
            yield Copies(
                self._places[own], self._tokens[own], self._members[own], [n for n in overlaps if n > 0]
            )


def in_groups(experts: Iterable[int], size: int) -> list[tuple[int, ...]]:
    listed = tuple(experts)
    return [listed[start : start + size] for start in range(0, len(listed), size)]


@contextlib.contextmanager
def as_group(experts: Any, size: int) -> Iterator[None]:
    """Inside, the module takes stacks of this many experts."""
    count, experts.num_experts = experts.num_experts, size
    # Left to choose, transformers may copy an expert's weights for each token, which no plan has room for.
    if chooses := experts.config._experts_implementation == "auto":
        experts.config._experts_implementation = "grouped_mm"
    try:
        yield
    finally:
        experts.num_experts = count
        if chooses:
            experts.config._experts_implementation = "auto"
