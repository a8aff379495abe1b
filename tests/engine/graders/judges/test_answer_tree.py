import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.graders.judges.answer_tree import AnswerTree

SPELLINGS = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


def next_token(tokens):
    """Log-probabilities that depend on every token so far."""
    random = torch.Generator().manual_seed(hash(tuple(map(int, tokens))) % 2**31)
    return torch.randn(4, generator=random, dtype=torch.float64).log_softmax(0)


def by_constrained_decoding(spelling, answers):
    probability = 1.0
    for length in range(len(spelling) + 1):
        so_far = spelling[:length]
        allowed = {other[length] for other in answers if other[:length] == so_far and len(other) > length}
        chances = next_token((3, *so_far)).exp()
        going_on = math.fsum(chances[token] for token in allowed)
        if length == len(spelling):
            return probability * (1 - going_on)
        probability *= chances[spelling[length]].item() / (1 if so_far in answers else going_on)
    raise AssertionError


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.dictionaries(SPELLINGS, st.sampled_from("abcd"), min_size=1, max_size=8))
def test_any_answers_get_the_probabilities_of_decoding_a_token_at_a_time(answers):
    tree = AnswerTree(answers)
    results = [
        torch.stack(
            [
                next_token(query.tokens[:n])[row]
                for n, row in zip(query.lengths, query.candidates, strict=True)
            ]
        )
        for query in tree.queries([3])
    ]
    expected = dict.fromkeys(answers.values(), 0.0)
    for spelling, answer in answers.items():
        expected[answer] += by_constrained_decoding(spelling, answers)
    assert tree.probabilities(results) == pytest.approx(expected)
    assert sum(expected.values()) == pytest.approx(1)
