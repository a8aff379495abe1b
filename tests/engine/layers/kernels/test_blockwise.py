import pytest
import torch

from megatune_engine.layers.kernels.blockwise import attend_in_blocks


def defined(query, key, value, is_causal):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = query @ key.mT
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1, keepdim=True)


@pytest.mark.parametrize("length", [1, 16, 17, 48, 61])
@pytest.mark.parametrize("spread", [1, 30], ids=["usual scores", "scores that would overflow"])
def test_blocks_give_the_output_and_the_denominators_of_the_whole_row(length, spread):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, length, heads, 8).transpose(1, 2) for heads in (6, 2, 2))
    found = attend_in_blocks(defined, spread * query, key, value, longest_block=16)
    torch.testing.assert_close(found, defined(spread * query, key, value, True), rtol=1e-4, atol=1e-4)


def test_blocks_are_of_about_one_size_and_only_those_on_the_diagonal_are_causal():
    def kernel(query, key, value, is_causal):
        calls.append((query.shape[2], key.shape[2], is_causal))
        return defined(query, key, value, is_causal)

    calls, row = [], torch.randn(1, 1, 17, 8)
    attend_in_blocks(kernel, row, row, row, longest_block=16)
    assert calls == [(9, 9, True), (8, 8, True), (8, 9, False)]
