import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from megatune_engine.layers.outer_model import working_copy
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.reports import Message
from megatune_engine.streaming.checks import kernel_check
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import open_streams
from testkit.plain_pytorch import (
    CPU,
    assert_same_gradients,
    engine_for,
    plain_scores,
    random_rows,
    store_for,
    warnings_in,
)
from testkit.tiny_models import tiny_model


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_one_graph_each_way_serves_every_layer_and_replays_dropout(device, monkeypatch):
    if device == "cpu":  # the same graphs, without a minute of C++ compilation
        monkeypatch.setattr(
            "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: aot_eager(graph, inputs)
        )
    # In fp32 there is no fused attention, so the check's ragged rows would break the graph.
    monkeypatch.setattr(kernel_check, "applies_to", lambda device: False)
    model, rows = tiny_model("gpt2", dropout=0.2, attn_pdrop=0.0, num_hidden_layers=3), random_rows([12, 12])
    gradients, reports = [], []
    for compiled in (False, True):
        streams = open_streams(device)
        with engine_for(model, StepPlan(compiled=compiled), streams=streams, report=reports.append) as engine:
            engine.step(rows, CrossEntropy(rows), learning_rate=0, dropout_seed=3)
            gradients.append(
                {name: engine.store.read(name, "gradient") for name, _ in model.named_parameters()}
            )
    assert [report.text.partition(".")[0] for report in reports if isinstance(report, Message)] == [
        "Compiling the model's layers"
    ]
    assert counters["stats"]["unique_graphs"] == 4  # two for layers, two for the head
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("reusing", "handing_on"), [(0, False), (2, True)])
def test_layers_hand_on_their_keys_only_if_a_later_one_reuses_them(reusing, handing_on):
    skeleton, _ = store_for(tiny_model("gemma4_text", num_kv_shared_layers=reusing))
    attentions = [layer.self_attn for layer in working_copy(skeleton, None, CPU).model.layers]
    assert any(attention.store_full_length_kv for attention in attentions) == handing_on


def test_the_recompute_skips_the_last_projection_and_those_that_were_kept(monkeypatch):
    products = []

    def counting(graph, _):
        products.append(sum(node.target is torch.ops.aten.mm.default for node in graph.graph.nodes))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=counting, bw_compiler=lambda graph, _: make_boxed_func(graph))
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: backend(graph, inputs)
    )
    model, rows = tiny_model(num_hidden_layers=2), random_rows([12, 12])
    with engine_for(model, StepPlan(compiled=True, layers_keeping_projections=1)) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert_same_gradients(engine, model)
    assert [count for count in products if count] == [7, 6]  # forward; layer 0 again, and none for layer 1


def test_a_failure_to_compile_is_reported_once_and_training_goes_on(monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", no_compiler)
    model, rows, reports = tiny_model(), random_rows([12, 12]), []
    with engine_for(model, StepPlan(compiled=True), report=reports.append) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert_same_gradients(engine, model)
    (warning,) = warnings_in(reports)
    assert "uncompiled" in warning
    assert "no C++ compiler" in warning
    assert not engine.plan.compiled


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("family", "first"),
    [
        ("gemma3_text", "sliding_attention"),
        ("gpt_oss", "sliding_attention"),
        ("qwen3_5_text", "linear_attention"),
    ],
)
def test_rows_of_any_number_and_length_need_no_more_compiling(family, first):
    model, reports = (
        tiny_model(family, window=40, num_hidden_layers=2, layer_types=[first, "full_attention"]),
        [],
    )
    plan = StepPlan(micro_batch_tokens=1024, compiled=True)
    with engine_for(
        model, plan, dtype=torch.bfloat16, streams=open_streams("cuda"), report=reports.append
    ) as engine:
        graphs = []
        for lengths in ([300, 200, 90], [64] * 16, [1500, 9], [2], [33] * 3, [128], [700, 600, 500, 20]):
            rows = random_rows(lengths)
            assert engine.step(rows, CrossEntropy(rows), learning_rate=1e-5).applied
            graphs.append(counters["stats"]["unique_graphs"])
    assert not warnings_in(reports)
    assert min(graphs) == max(graphs) > 0


@pytest.mark.cuda
def test_a_second_start_finds_every_graph_in_the_cache():
    model, rows = tiny_model(num_hidden_layers=2), random_rows([40, 24, 9])
    plan, gradients = StepPlan(compiled=True, layers_keeping_projections=1), []
    with fresh_cache():
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            with engine_for(model, plan, dtype=torch.bfloat16, streams=open_streams("cuda")) as engine:
                engine.step(rows, CrossEntropy(rows), learning_rate=0)
                gradients.append(
                    [engine.store.read(name, "gradient") for name, _ in model.named_parameters()]
                )
    assert counters["aot_autograd"]["autograd_cache_hit"] == counters["stats"]["unique_graphs"] > 0
    torch.testing.assert_close(*gradients)
