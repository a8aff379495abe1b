import numpy as np
import pytest
import torch

from megatune_engine.data.examples import Row
from megatune_engine.layers.projections import SavingLinear
from megatune_engine.layers.trace import EMBEDDING
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.streaming.objectives import RowObjective
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.seeds import derive_seed
from testkit.plain_pytorch import (
    as_defined,
    assert_same_gradients,
    assert_same_weights,
    engine_for,
    plain_adamw,
    plain_scores,
    random_rows,
)
from testkit.tiny_models import tiny_model

RAGGED = [17, 5, 9, 2, 30, 9, 12]
PLANS = {
    "one micro-batch": StepPlan(),
    "a row each": StepPlan(micro_batch_tokens=1, head_chunk_tokens=3),
    "uneven": StepPlan(micro_batch_tokens=31, head_chunk_tokens=7),
    "all spilled": StepPlan(micro_batch_tokens=31, activation_bytes=0),
    "some spilled": StepPlan(micro_batch_tokens=31, activation_bytes=20_000),
    "projections kept": StepPlan(micro_batch_tokens=31, layers_keeping_projections=3),
    "tiled": StepPlan(micro_batch_tokens=10, tile_tokens=10, activation_bytes=20_000),
    "some cached": StepPlan(micro_batch_tokens=31, cached_units=4),
    "embedding cached, others spilled": StepPlan(
        micro_batch_tokens=31, cached_units=2, activation_bytes=20_000, update_window=1024, deferred_units=4
    ),
    "cache spread": StepPlan(cached_units=5, spread_cache=True, update_window=1024),
    "moments deferred": StepPlan(micro_batch_tokens=31, update_window=1024, deferred_units=4),
    "all cached": StepPlan(cached_units=99),
}


def train_beside(engine, model, lengths=RAGGED, steps=4, gradients=True):
    optimizer = plain_adamw(model.parameters(), 1e-3, 0.1)
    for step in range(steps):
        rows = random_rows(lengths, seed=step)
        result = engine.step(
            rows, CrossEntropy(rows), learning_rate=1e-3, weight_decay=0.1, max_grad_norm=0.3
        )
        optimizer.zero_grad()
        loss = -plain_scores(model, rows).mean()
        loss.backward()
        if gradients:
            assert_same_gradients(engine, model)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        assert norm > 0.3, "clipping must be active"
        assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert_same_weights(engine, model)
    for name, weight in model.named_parameters():
        if weight.requires_grad:  # Adam's weights hardly notice the scale of a gradient; its moments do
            expected = optimizer.state[weight]["exp_avg"]
            torch.testing.assert_close(engine.store.read(name, "mean"), expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_gradients_and_weights_follow_plain_pytorch(plan, tied):
    model = tiny_model(tie_word_embeddings=tied)
    with engine_for(model, plan) as engine:
        train_beside(engine, model, gradients=not plan.cached_units)


def test_rows_of_one_length_train_as_a_rectangle():
    model = tiny_model()
    with engine_for(model, StepPlan(micro_batch_tokens=24)) as engine:
        train_beside(engine, model, lengths=[12] * 5)


@pytest.mark.parametrize("frozen", [("embed_tokens", "norm", "lm_head"), ("layers.1.", "mlp.up")], ids=str)
def test_frozen_tensors_have_no_state_and_stay_put(frozen):
    model = tiny_model()
    names = [name for name, _ in model.named_parameters() if any(part in name for part in frozen)]
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    with engine_for(model, frozen=frozen) as engine:
        train_beside(engine, model)
        assert {tuple(engine.store.arrays[engine.store.block_of(name)].present) for name in names} == {
            ("weight",)
        }


def test_a_row_with_nothing_to_train_adds_nothing():
    model = tiny_model()
    rows = [*random_rows([9]), Row(np.arange(4, 16, dtype=np.int32), np.zeros(12, np.bool_))]
    with engine_for(model, StepPlan(micro_batch_tokens=1)) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert_same_gradients(engine, model)


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_forward_pass_scores_tokens_in_row_order(plan):
    model, rows = tiny_model(), random_rows(RAGGED)
    with engine_for(model, plan) as engine:
        torch.testing.assert_close(
            engine.score(rows, temperature=0.7), plain_scores(model, rows, 0.7).detach()
        )


@pytest.mark.parametrize("cached_units", [0, 4])
def test_a_frozen_copy_scores_as_the_model_did_when_it_was_taken(cached_units):
    model, rows = tiny_model(), random_rows(RAGGED)
    with engine_for(model, StepPlan(cached_units=cached_units)) as engine:
        before, frozen = engine.score(rows), engine.frozen_copy()
        engine.step(rows, CrossEntropy(rows), learning_rate=1e-2)
        assert torch.equal(engine.score(rows, frozen=frozen), before)
        assert engine.score(rows).mean() > before.mean() + 0.1


class Contrast(RowObjective):
    temperature = 1.3

    def loss(self, scores):
        return torch.sigmoid(scores[:20].mean() - scores[20:].mean())


@pytest.mark.parametrize("plan", ["one micro-batch", "a row each", "all spilled"])
def test_an_objective_may_score_whole_rows_first(plan):
    model, rows = tiny_model(), random_rows(RAGGED)
    with engine_for(model, PLANS[plan]) as engine:
        result = engine.step(rows, Contrast(), learning_rate=0)
        loss = Contrast().loss(plain_scores(model, rows, Contrast.temperature))
        loss.backward()
        assert result.loss == pytest.approx(loss.item())
        assert_same_gradients(engine, model)


def test_the_recompute_draws_the_same_dropout():
    model, rows = as_defined(tiny_model("gpt2", dropout=0.2, attn_pdrop=0.0)), random_rows([14])
    for layer, module in [(EMBEDDING, model), *enumerate(model.transformer.h)]:
        seed = derive_seed(7, 0, layer)
        module.register_forward_pre_hook(lambda *_, seed=seed: torch.manual_seed(seed) and None)
    with engine_for(model) as engine:
        without = -engine.score(rows).mean()
        result = engine.step(rows, CrossEntropy(rows), learning_rate=0, dropout_seed=7)
        (-plain_scores(model, rows).mean()).backward()
        assert result.loss != pytest.approx(without.item(), abs=1e-3)
        assert_same_gradients(engine, model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("micro_batch_tokens", [12, 100])
def test_the_routers_loss_is_the_models_own_over_the_whole_step(family, micro_batch_tokens):
    model, rows = as_defined(tiny_model(family, router_aux_loss_coef=0.5)), random_rows([12, 7, 10])
    tokens = torch.nested.nested_tensor(
        [torch.from_numpy(row.tokens).long() for row in rows], layout=torch.jagged
    )
    padded = tokens.to_padded_tensor(0)
    router_loss = 0.5 * model(padded, attention_mask=padded > 0, output_router_logits=True).aux_loss
    (router_loss - plain_scores(model, rows).mean()).backward()
    with engine_for(model, StepPlan(micro_batch_tokens=micro_batch_tokens)) as engine:
        result = engine.step(rows, CrossEntropy(rows), learning_rate=0)
        assert result.router_loss == pytest.approx(router_loss.item(), rel=1e-5)
        assert_same_gradients(engine, model)


def test_a_step_that_is_not_finite_changes_nothing():
    class Overflowing(CrossEntropy):
        def token_losses(self, scores, index):
            return scores * torch.inf

    model, rows = tiny_model(), random_rows(RAGGED)
    with engine_for(model) as engine:
        assert not engine.step(rows, Overflowing(rows), learning_rate=1e-3, max_grad_norm=1.0).applied
        assert_same_weights(engine, model, atol=0)
        train_beside(engine, model)


def test_running_out_of_memory_repeats_the_step_under_a_smaller_plan():
    class Starved(CrossEntropy):
        def token_losses(self, scores, index):
            if engine.plan.micro_batch_tokens > 20 and index.max() > 25:  # some gradients are summed by now
                raise torch.OutOfMemoryError
            return super().token_losses(scores, index)

    model, rows = tiny_model(), random_rows(RAGGED)
    first = StepPlan(head_chunk_tokens=4, cached_units=3)
    with engine_for(model, first, shrink=lambda plan: StepPlan(micro_batch_tokens=20)) as engine:
        engine.step(rows, Starved(rows), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert engine.plan.micro_batch_tokens == 20
        assert_same_gradients(engine, model)


def test_a_repeated_step_meets_no_projection_that_was_kept_for_the_broken_one(monkeypatch):
    def starve_the_first_recompute(module, hidden):
        if module.saved is not None and engine.plan.layers_keeping_projections:
            raise torch.OutOfMemoryError
        return project(module, hidden)

    project = SavingLinear.forward
    monkeypatch.setattr(SavingLinear, "forward", starve_the_first_recompute)
    model, rows = tiny_model(), random_rows([9, 9, 9])
    first = StepPlan(micro_batch_tokens=9, layers_keeping_projections=1)
    with engine_for(model, first, shrink=lambda plan: StepPlan(micro_batch_tokens=18)) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert engine.plan.micro_batch_tokens == 18
        assert_same_gradients(engine, model)


def test_under_longrope_a_short_row_is_not_turned_like_the_long_one_beside_it():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=20, rope_parameters=rope, window=64)
    with engine_for(model) as engine:
        train_beside(engine, model, lengths=[30, 20, 21, 9], steps=1)
