import dataclasses

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

from megatune_engine.errors import ModelError
from megatune_engine.layers import templates
from megatune_engine.layers.expert_groups import Dispatch
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.streaming.checks import reference
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import Fp32Feed, WeightFeed
from testkit.plain_pytorch import (
    as_defined,
    assert_same_gradients,
    assert_same_weights,
    engine_for,
    plain_adamw,
    plain_scores,
    random_rows,
    warnings_in,
)
from testkit.tiny_models import tiny_model

ROWS = random_rows([17, 5, 9, 2, 30, 9])
GROUPED = StepPlan(micro_batch_tokens=31, expert_group=2)
PLANS = {
    "one at a time": StepPlan(expert_group=1),
    "uneven": StepPlan(micro_batch_tokens=31, expert_group=4),
    "all in one group": StepPlan(expert_group=6),
    "a few copies at once": StepPlan(micro_batch_tokens=3, expert_group=3),
    "spilled": dataclasses.replace(GROUPED, activation_bytes=0),
    "cached": dataclasses.replace(GROUPED, cached_units=3),
    "shared update": dataclasses.replace(GROUPED, update_window=1024, deferred_units=2, routed_tokens=31),
}
# Each of these does more with its experts' output than to add it.
NOT_ADDING = {
    "granitemoe": {"residual_multiplier": 0.5},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, "num_hidden_layers": 4},
}


def sparse_model(family="qwen3_moe", **overrides):
    return as_defined(tiny_model(family, **{"num_hidden_layers": 2, "router_aux_loss_coef": 0.0} | overrides))


def assert_a_step_matches(model, plan, rows=ROWS):
    reports = []
    with engine_for(model, plan, report=reports.append) as engine:
        result = engine.step(rows, CrossEntropy(rows), learning_rate=0)
        loss = -plain_scores(model, rows).mean()
        loss.backward()
        assert result.loss == pytest.approx(loss.item(), rel=1e-5)
        assert_same_gradients(engine, model)
    assert not warnings_in(reports)


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_any_split_into_groups_trains_every_weight_as_plain_pytorch_does(plan):
    model = sparse_model(num_experts=6)
    optimizer = plain_adamw(model.parameters(), 1e-3, 0.1)
    with engine_for(model, plan) as engine:
        for _ in range(2):
            torch.testing.assert_close(engine.score(ROWS), plain_scores(model, ROWS).detach())
            result = engine.step(
                ROWS, CrossEntropy(ROWS), learning_rate=1e-3, weight_decay=0.1, max_grad_norm=0.3
            )
            optimizer.zero_grad()
            (-plain_scores(model, ROWS).mean()).backward()
            if not plan.cached_units:
                assert_same_gradients(engine, model)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            assert result.grad_norm == pytest.approx(norm.item(), rel=1e-5)
            optimizer.step()
        assert_same_weights(engine, model)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "mixtral", "qwen3_next", *NOT_ADDING])
def test_each_kind_of_layer_gives_its_own_gradients_in_groups(family):
    full_attention = {"layer_types": ["full_attention"] * 2} if family == "qwen3_next" else {}
    assert_a_step_matches(sparse_model(family, **NOT_ADDING.get(family, full_attention)), GROUPED)


def test_a_layer_wrongly_taken_to_add_its_experts_would_show(monkeypatch):
    monkeypatch.setattr(reference, "_only_adds", lambda *_: True)
    with pytest.raises((AssertionError, ModelError), match="off by"):
        assert_a_step_matches(sparse_model("granitemoe", **NOT_ADDING["granitemoe"]), GROUPED)


def test_experts_that_no_token_chose_get_no_gradient_from_an_earlier_step():
    model, rows = sparse_model(num_experts=16), random_rows([2])
    with engine_for(model, StepPlan(expert_group=2)) as engine:
        for each in (ROWS, rows):
            engine.step(each, CrossEntropy(each), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert_same_gradients(engine, model)


def test_the_routers_loss_is_the_same_in_groups():
    model, gradients = sparse_model(router_aux_loss_coef=0.5, output_router_logits=True), []
    for plan in (StepPlan(), GROUPED):
        with engine_for(model, plan) as engine:
            result = engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0)
            gradients.append(
                (result.router_loss, engine.store.read("model.layers.0.mlp.gate.weight", "gradient"))
            )
    assert gradients[0][0] > 0.5
    torch.testing.assert_close(*gradients)


def test_a_recomputation_that_lists_the_chosen_experts_in_another_order_changes_nothing(monkeypatch):
    inject = templates._inject_into_routed

    def reordered(routed, gradients):
        return inject(
            routed._replace(chosen=routed.chosen.flip(1), weights=routed.weights.flip(1)), gradients
        )

    monkeypatch.setattr(templates, "_inject_into_routed", reordered)
    assert_a_step_matches(sparse_model(), GROUPED)


def test_neither_a_step_nor_the_checks_before_it_ever_hold_a_layers_experts(monkeypatch):
    model, held = sparse_model(num_experts=8), set()
    monkeypatch.setattr("megatune_engine.streaming.experts_on_demand._GROUP_PARAMETERS", 1)
    monkeypatch.setattr("megatune_engine.streaming.checks.kernel_check.applies_to", lambda device: True)

    def noting(fetch):
        def fetch_and_note(*arguments):
            weights = fetch(*arguments)
            held.update(len(weight) for name, weight in weights.items() if ".experts." in name)
            return weights

        return fetch_and_note

    monkeypatch.setattr(WeightFeed, "_receive", noting(WeightFeed._receive))
    monkeypatch.setattr(Fp32Feed, "hold", noting(Fp32Feed.hold))
    assert_a_step_matches(model, GROUPED)
    assert held == {1, 2}


def test_running_out_of_memory_in_a_group_repeats_the_step_in_smaller_ones(monkeypatch):
    def copies(self, group, most):
        if len(group) == 2 and group[0] == 2 and most == 31:
            raise torch.OutOfMemoryError
        return own(self, group, most)

    own, model = Dispatch.copies, sparse_model()
    monkeypatch.setattr(Dispatch, "copies", copies)
    with engine_for(model, GROUPED, shrink=lambda plan: StepPlan(expert_group=1)) as engine:
        engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0)
        (-plain_scores(model, ROWS).mean()).backward()
        assert engine.plan.expert_group == 1
        assert_same_gradients(engine, model)


def test_compiled_groups_share_their_graphs_and_give_the_same_gradients(monkeypatch):
    torch.compiler.reset()
    counters.clear()
    # The same graphs, without minutes of C++ compilation.
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: aot_eager(graph, inputs)
    )
    plan = StepPlan(micro_batch_tokens=1000, expert_group=2, compiled=True)
    assert_a_step_matches(sparse_model(), plan, random_rows([23, 23, 23]))
    assert counters["stats"]["unique_graphs"] == 6  # two each for layers, groups and the head


def test_a_token_that_names_an_expert_twice_gives_its_router_the_same_gradient():
    sizes = {
        "head_dim": 8,
        "num_layers": 1,
        "zero_expert_num": 4,
        "moe_topk": 3,
        "expert_ffn_hidden_size": 16,
    }
    model, gradients = tiny_model("longcat_flash", ffn_hidden_size=32, **sizes), []
    for plan in (StepPlan(), GROUPED):
        with engine_for(model, plan) as engine:
            engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0)
            assert engine.store.units.layers[0].expert_count
            gradients.append(
                {name: engine.store.read(name, "gradient") for name, _ in model.named_parameters()}
            )
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
