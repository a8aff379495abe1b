"""Steps that keep attention's results. A CPU has no fused kernel, so the definition stands in for it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.layers.kernels import fused_attention
from megatune_engine.layers.kernels.attention_results import AttentionResults
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import open_streams
from testkit.plain_pytorch import (
    as_defined,
    assert_same_gradients,
    assert_same_weights,
    engine_for,
    plain_adamw,
    plain_scores,
    random_rows,
)
from testkit.shapes import shape
from testkit.tiny_models import tiny_model

LENGTHS, ALL = [23, 23, 6], 10**9  # two rows that run in tiles, and one that does not


def tiled(attention_bytes, **changes):
    return StepPlan(micro_batch_tokens=7, tile_tokens=7, attention_bytes=attention_bytes, **changes)


class PlainKernel:
    """Like a real one, its backward pass trusts the output and the denominators that it is given."""

    calls = 0

    def forward(self, query, key, value, *settings):
        self.calls += 1
        scores = self._scores(query, key, *settings)
        return self._mixed(scores.softmax(-1), value), scores.logsumexp(-1)

    def backward(self, gradient, query, key, value, output, normalizer, *settings):
        *_, scale, softcap = settings
        scores, group = self._scores(query, key, *settings), query.shape[1] // key.shape[1]
        shares = (scores - normalizer[..., None]).exp()
        of_shares = torch.einsum("qhw,khw->hqk", gradient, value.repeat_interleave(group, 1))
        slope = 1 - (scores.nan_to_num(neginf=0) / softcap) ** 2 if softcap else 1
        of_products = shares * (of_shares - (gradient * output).sum(-1).T[..., None]) * slope * scale
        of_key, of_value = self._mixed(of_products.mT, query), self._mixed(shares.mT, gradient)
        return self._mixed(of_products, key), *(
            each.unflatten(1, (-1, group)).sum(2) for each in (of_key, of_value)
        )

    def _scores(self, query, key, boundaries, longest, window, scale, softcap):
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = torch.einsum("qhw,khw->hqk", query, key) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        row = torch.repeat_interleave(boundaries.diff())
        return scores.masked_fill(~(row[:, None] == row).tril().triu(1 - (window or longest)), -torch.inf)

    def _mixed(self, shares, heads):
        heads = heads.repeat_interleave(len(shares) // heads.shape[1], 1)
        return torch.einsum("hqk,khw->qhw", shares, heads).contiguous()


@pytest.fixture
def kernel(monkeypatch):
    plain = PlainKernel()
    monkeypatch.setattr(fused_attention, "supports", lambda *_: True)
    monkeypatch.setattr(fused_attention, "_choose_kernel", lambda *_: "triton")
    monkeypatch.setattr(fused_attention, "_triton", lambda: plain)
    return plain


def calls_in_a_checked_step(kernel, model, plan):
    rows = random_rows(LENGTHS)
    with engine_for(model, plan) as engine:
        kernel.calls = 0
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        calls = kernel.calls
        model.zero_grad()
        (-plain_scores(model, rows).mean()).backward()
        assert_same_gradients(engine, model)
    return calls


@pytest.mark.parametrize("activation_bytes", [None, 20_000, 0], ids=["none spills", "some", "all"])
def test_gradients_and_weights_follow_plain_pytorch(kernel, activation_bytes):
    model = tiny_model()
    optimizer = plain_adamw(model.parameters(), 1e-3, 0.1)
    with engine_for(model, tiled(ALL, activation_bytes=activation_bytes)) as engine:
        for step in range(3):
            rows = random_rows(LENGTHS, seed=step)
            engine.step(rows, CrossEntropy(rows), learning_rate=1e-3, weight_decay=0.1)
            optimizer.zero_grad()
            (-plain_scores(model, rows).mean()).backward()
            assert_same_gradients(engine, model)
            optimizer.step()
        assert_same_weights(engine, model)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3n_text", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_other_kinds_of_attention_run_less_often_for_the_same_gradients(kernel, family):
    model = as_defined(tiny_model(family))
    model.config.router_aux_loss_coef = 0.0
    keeping, recomputing = (calls_in_a_checked_step(kernel, model, tiled(size)) for size in (ALL, 0))
    assert keeping < recomputing


@pytest.mark.parametrize(("room", "kept"), [(0, 0), (0.9, 0), (1, 1), (3.5, 3), (99, 6)])
def test_tiled_rows_keep_as_many_results_as_the_plan_has_room_for(kernel, room, kept):
    model = tiny_model(num_hidden_layers=3)
    a_result = 23 * model.config.num_attention_heads * (model.config.head_dim + 1) * 4
    assert calls_in_a_checked_step(kernel, model, tiled(int(room * a_result))) == 2 * 3 * 3 - kept


def test_attention_within_a_window_is_not_kept(kernel):
    model = as_defined(tiny_model("gemma2", num_hidden_layers=2))
    assert model.config.layer_types == ["sliding_attention", "full_attention"]
    assert calls_in_a_checked_step(kernel, model, tiled(ALL)) == 2 * 3 * 2 - 2


def test_a_layer_that_attends_twice_gets_each_result_back_in_its_turn():
    first = AttentionResults()
    made = [first.call(lambda: (torch.rand(2), torch.rand(1))) for _ in range(2)]
    second = AttentionResults(first.tensors)
    torch.testing.assert_close([second.call(pytest.fail) for _ in range(2)], made)


@pytest.mark.parametrize("spoiled", [0, 1], ids=["output", "denominators"])
def test_a_wrong_result_would_show(kernel, monkeypatch, spoiled):
    def spoil(self, tensors=()):
        start(self, [each * 1.01 if index == spoiled else each for index, each in enumerate(tensors)])

    start = AttentionResults.__init__
    monkeypatch.setattr(AttentionResults, "__init__", spoil)
    with pytest.raises(AssertionError):
        calls_in_a_checked_step(kernel, tiny_model(), tiled(ALL))


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gemma2", "gpt_oss", "deepseek_v3", "7b"])
def test_a_kept_result_is_to_the_bit_what_the_recomputation_would_give(monkeypatch, family):
    def call_and_compare(self, kernel, *arguments):
        found = call(self, kernel, *arguments)
        same.append(all(map(torch.equal, found, kernel(*arguments))))
        return found

    call, same = AttentionResults.call, []
    monkeypatch.setattr(AttentionResults, "call", call_and_compare)
    if family == "7b":
        config = shape("7b", layers=2)
        config.vocab_size = 256
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config)
    else:
        model = tiny_model(family)
    rows = random_rows([9001, 700] if family == "7b" else [200, 90])
    tile = 512 if family == "7b" else 64
    plan = StepPlan(micro_batch_tokens=tile, tile_tokens=tile, attention_bytes=ALL, activation_bytes=0)
    with engine_for(model, plan, dtype=torch.bfloat16, streams=open_streams("cuda")) as engine:
        assert engine.step(rows, CrossEntropy(rows), learning_rate=0).applied
    assert same
    assert all(same)
