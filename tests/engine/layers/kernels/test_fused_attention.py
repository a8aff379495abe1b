"""Each fused kernel against attention as it is defined, in fp32, on outputs and on every gradient."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from megatune_engine.data.examples import Row
from megatune_engine.layers import attention
from megatune_engine.layers.batches import make_micro_batches
from megatune_engine.layers.kernels import fused_attention
from megatune_engine.layers.masks import AttentionSpan, RowMask

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda:0")
RAGGED, EQUAL = (333, 130, 64, 17, 1), (200, 200, 200)


def defined(query, key, value, sinks, lengths, window, softcap):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    row = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    seen = (row[:, None] == row).tril().triu(1 - (window or len(row)))
    weights = scores.masked_fill(~seen.to(GPU), -torch.inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / total @ value).transpose(1, 2)


@pytest.mark.parametrize("lengths", [RAGGED, EQUAL], ids=["ragged", "equal"])
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(
    ("width", "value_width", "softcap", "has_sinks"),
    [
        pytest.param(128, 128, None, False, id="usual", marks=pytest.mark.quick),
        pytest.param(256, 256, None, False, id="256 wide"),
        pytest.param(36, 36, None, False, id="odd width"),
        pytest.param(64, 64, None, True, id="sinks", marks=pytest.mark.quick),
        pytest.param(192, 128, None, False, id="latent"),
        pytest.param(128, 128, 2.0, False, id="soft cap"),
        pytest.param(256, 256, 2.0, True, id="soft cap and sinks"),
        pytest.param(512, 512, None, False, id="512 wide"),
    ],
)
def test_it_is_within_bf16_error(monkeypatch, lengths, window, width, value_width, softcap, has_sinks):
    check(monkeypatch, lengths, window, width, value_width, softcap, has_sinks)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(("width", "has_sinks"), [(64, True), (128, False), (256, False)])
def test_a_compiled_job_on_hopper_gets_the_triton_kernel(monkeypatch, window, width, has_sinks):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.delattr(fused_attention, "_flash_arguments")
    check(monkeypatch, RAGGED, window, width, width, None, has_sinks)


@pytest.mark.parametrize("width", [128, 256, 512])
def test_the_blocks_for_smaller_cards_give_the_same(monkeypatch, width):
    monkeypatch.setattr(fused_attention._triton(), "_is_hopper", lambda device: False)
    check(monkeypatch, RAGGED, 70, width, width, 2.0, False)


@pytest.mark.quick
@pytest.mark.parametrize(("width", "has_sinks"), [(128, False), (64, True)])
def test_equal_rows_in_blocks_give_the_same(monkeypatch, width, has_sinks):
    monkeypatch.setattr(fused_attention, "_LONGEST_CUDNN_BLOCK", 70)
    monkeypatch.delattr(fused_attention, "_flash_arguments")
    check(monkeypatch, EQUAL, None, width, width, None, has_sinks)


def test_a_row_of_several_real_blocks_is_within_bf16_error():
    """Only a few queries get a gradient, so that the definition has room for their scores."""
    torch.manual_seed(0)
    length = 2 * fused_attention._LONGEST_CUDNN_BLOCK + 1001
    inputs = [torch.randn(length, heads, 128, device=GPU).bfloat16().requires_grad_() for heads in (4, 2, 2)]
    exact = query, key, value = [each.detach().float().requires_grad_() for each in inputs]
    chosen = torch.linspace(length // 10, length - 1, 500, device=GPU).long()
    found = fused_attention.attend(
        *inputs,
        boundaries=torch.tensor([0, length], dtype=torch.int32, device=GPU),
        layout=torch.tensor(fused_attention.RowLayout(length, window=0, equal_rows=1)),
        scale=0.25,
        softcap=None,
        sinks=None,
        results=None,
    )[chosen]
    scores = 0.25 * torch.einsum("qhw,khw->hqk", query[chosen], key.repeat_interleave(2, dim=1))
    shares = scores.masked_fill(chosen[:, None] < torch.arange(length, device=GPU), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khw->qhw", shares, value.repeat_interleave(2, dim=1))
    assert_within_bf16_error(found, inputs, expected, exact)


def check(monkeypatch, lengths, window, width, value_width, softcap, has_sinks):
    monkeypatch.delattr(attention, "_row_by_row")  # so that only a fused kernel can answer
    monkeypatch.delattr(attention, "_causal")
    torch.manual_seed(0)
    tokens = sum(lengths)
    shapes = [(1, 8, tokens, width), (1, 2, tokens, width), (1, 2, tokens, value_width), (8,)]
    inputs = [torch.randn(shape, device=GPU).bfloat16().requires_grad_() for shape in shapes[: 3 + has_sinks]]
    exact = [each.detach().float().requires_grad_() for each in inputs]
    rows = [Row(np.zeros(length, np.int32), np.zeros(length, np.bool_)) for length in lengths]
    (batch,) = make_micro_batches(rows, capacity=tokens, packing=True, last_token_only=False, device=GPU)
    mask = RowMask.of(batch, AttentionSpan(window=window))

    attend = AttentionInterface()[attention.FUSED]
    found, _ = attend(None, *inputs[:3], mask, softcap=softcap, s_aux=inputs[3] if has_sinks else None)
    expected = defined(*exact[:3], exact[3] if has_sinks else None, lengths, window, softcap)
    assert_within_bf16_error(found, inputs, expected, exact)


def assert_within_bf16_error(found, inputs, expected, exact):
    gradient = torch.randn_like(found)
    for ours, true in zip(
        (found, *torch.autograd.grad(found, inputs, gradient)),
        (expected, *torch.autograd.grad(expected, exact, gradient.float())),
        strict=True,
    ):
        assert (ours - true).norm() < 0.01 * true.norm()
