"""The probability of each answer from a model that can write nothing else, as under constrained decoding.

The answers' tokens form a tree. Where it forks, the model's probabilities are scaled to sum to 1 over the branches.
Where it does not, the model has no choice, so a long answer costs nothing for its length. Where one answer ends and a
longer one goes on, as `1` and `10` do, the short one gets all the probability that the longer ones leave.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from megatune_engine.generation.loaded_model import Query

Tokens = tuple[int, ...]


class AnswerTree:
    def __init__(self, answers: Mapping[Tokens, str]) -> None:
        """Several sequences of tokens may spell one answer."""
        self._answers = answers
        branches: dict[Tokens, set[int]] = defaultdict(set)
        reachable: dict[Tokens, set[str]] = defaultdict(set)
        for tokens, answer in answers.items():
            reachable[tokens].add(answer)
            for length, token in enumerate(tokens):
                branches[tokens[:length]].add(token)
                reachable[tokens[:length]].add(answer)
        self._branches = {node: sorted(tokens) for node, tokens in branches.items()}
        # A node is settled once only one answer can follow it. A fork is a node at which the model has a choice.
        self._settled = {node: found.pop() for node, found in reachable.items() if len(found) == 1}
        self._forks = {
            node
            for node, tokens in branches.items()
            if node not in self._settled and (len(tokens) > 1 or node in answers)
        }
        self._paths = _paths_through(self._forks)
        self._candidates = sorted({token for fork in self._forks for token in branches[fork]})
        self._columns = {token: column for column, token in enumerate(self._candidates)}
        self.depth = max(map(len, self._forks), default=0)  # the most tokens that a query adds to its prompt

    def queries(self, prompt: Sequence[int]) -> list[Query]:
        return [
            Query(
                tokens=np.array([*prompt, *path[-1]], np.int32),
                lengths=np.array([len(prompt) + len(fork) for fork in path]),
                candidates=np.tile(self._candidates, (len(path), 1)),
            )
            for path in self._paths
        ]

    def probabilities(self, results: Sequence[Tensor]) -> dict[str, float]:
        """From the results of one prompt's `queries`. They sum to 1."""
        log_probs = {
            fork: row
            for path, result in zip(self._paths, results, strict=True)
            for fork, row in zip(path, result, strict=True)
        }
        totals = dict.fromkeys(self._answers.values(), 0.0)
        waiting: list[tuple[Tokens, float]] = [((), 1.0)]
        while waiting:
            node, probability = waiting.pop()
            if node in self._settled:
                totals[self._settled[node]] += probability
                continue
            shares = self._shares(node, log_probs[node]) if node in self._forks else [1.0]
            if node in self._answers:
                totals[self._answers[node]] += probability * max(1 - sum(shares), 0)
            for token, share in zip(self._branches[node], shares, strict=True):
                waiting.append(((*node, token), probability * share))
        return totals

    def _shares(self, fork: Tokens, log_probs: Tensor) -> list[float]:
        of_branches = log_probs[[self._columns[token] for token in self._branches[fork]]]
        return (of_branches.exp() if fork in self._answers else of_branches.softmax(0)).tolist()


def _paths_through(forks: set[Tokens]) -> list[list[Tokens]]:
    """Groups the forks by forward pass: the pass that reaches one also gives the logits at those on its way."""
    paths = []
    unread = set(forks)
    for fork in sorted(forks, key=lambda node: (-len(node), node)):
        if fork in unread:
            paths.append([fork[:n] for n in range(len(fork) + 1) if fork[:n] in unread])
            unread.difference_update(paths[-1])
    return paths
