import pytest
import torch

from megatune_engine.generation.sampling import Sampling

PROBS = torch.tensor([0.1, 0.0, 0.6, 0.3])
DRAWS = torch.arange(1000, dtype=torch.float64) / 1000


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 0, 36 / 46, 9 / 46]),
        ({"temperature": 0}, [0, 0, 1, 0]),
        ({"temperature": 1e-30}, [0, 0, 1, 0]),
        ({"top_p": 0.7}, [0, 0, 2 / 3, 1 / 3]),
        ({"top_p": 0}, [0, 0, 1, 0]),
    ],
)
def test_tokens_come_in_the_right_shares(settings, shares):
    tokens, _ = Sampling(stop_token_ids=(), **settings).pick(PROBS.log().expand(len(DRAWS), -1), DRAWS)
    counts = tokens.bincount(minlength=len(PROBS))
    assert (counts / len(DRAWS)).tolist() == pytest.approx(shares, abs=2e-3)
    assert counts[1] == 0
