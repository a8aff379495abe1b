"""The check must catch a kernel or a compiled graph that is wrong, and must let rounding pass.

A job on a CPU is never checked. These tests check it there too, in bf16, so that they also run without a GPU.
"""

import dataclasses

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from megatune_engine.errors import ModelError
from megatune_engine.layers import attention, templates
from megatune_engine.layers.kernels import experts, fused_attention, recurrence
from megatune_engine.layers.trees import map_leaves
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.spec import Lora
from megatune_engine.streaming.checks import kernel_check, layer_comparison
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system import compiler
from megatune_engine.system.streams import open_streams
from testkit.loaded_models import load
from testkit.plain_pytorch import as_defined, engine_for, in_dtype, plain_scores, random_rows, warnings_in
from testkit.tiny_models import save_tiny_model, tiny_model

PLAN = StepPlan(micro_batch_tokens=512)
ROWS = random_rows([60, 31, 31, 9])
NO_KERNELS = "The fused kernels failed their check, so the job goes on without them"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(kernel_check, "applies_to", lambda device: True)
    return request.param


def small_model(family="llama", **overrides):
    return tiny_model(family, num_hidden_layers=1, **overrides)


def train_a_step(model, device, plan=PLAN):
    """Returns the warnings, once it is sure that the step had the model's own gradients."""
    reports, streams = [], open_streams(device)
    model.load_state_dict({name: each.bfloat16() for name, each in model.state_dict().items()})
    with engine_for(model, plan, dtype=torch.bfloat16, streams=streams, report=reports.append) as engine:
        warned_at_the_start = warnings_in(reports)
        engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0)
    names = [name for name, _ in model.named_parameters()]

    def plain(dtype):
        resident = in_dtype(as_defined(model), dtype)
        (-plain_scores(resident, ROWS).mean()).backward()
        return torch.cat([resident.get_parameter(name).grad.flatten().float() for name in names])

    found, truth = (
        torch.cat([engine.store.read(name, "gradient").flatten() for name in names]),
        plain(torch.float32),
    )
    assert (found - truth).norm() < 2 * (plain(torch.bfloat16) - truth).norm() + 0.01 * truth.norm()
    assert warnings_in(reports) == warned_at_the_start
    return warned_at_the_start


def spoil_attention(monkeypatch, spoil):
    """`spoil` changes the query and the mask, only in bf16, where the check in fp32 cannot see it."""
    attend = attention.AttentionInterface()[attention.FUSED]

    def spoiled(module, query, key, value, mask, **options):
        if query.dtype == torch.bfloat16:
            query, mask = spoil(module, query, mask)
        return attend(module, query, key, value, mask, **options)

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.FUSED, spoiled)


def with_wrong_gradient(tensor):
    """The same values, and a gradient that is a fifth too small."""
    return tensor.detach() + 0.8 * (tensor - tensor.detach())


def scale_backward(monkeypatch, function, index):
    backward = function.backward

    def scaled(*arguments):
        gradients = list(backward(*arguments))
        gradients[index] = 0.5 * gradients[index]
        return tuple(gradients)

    monkeypatch.setattr(function, "backward", staticmethod(scaled))


def warnings_at_the_start(model, device):
    reports = []
    engine_for(model, PLAN, dtype=torch.bfloat16, streams=open_streams(device), report=reports.append).close()
    return warnings_in(reports)


@pytest.mark.parametrize("family", ["gpt2", "gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_right_kernels_raise_no_alarm(device, family):
    assert not warnings_at_the_start(tiny_model(family), device)


def test_a_tensor_that_is_off_on_one_set_of_rows_alone_is_no_fault(device, monkeypatch):
    def spoil(module, query, mask):
        return query if torch.initial_seed() else with_wrong_gradient(query), mask

    spoil_attention(monkeypatch, spoil)
    assert not warnings_at_the_start(small_model(), device)


def test_a_wrong_gradient_is_caught_though_the_output_is_right(device, monkeypatch):
    spoil_attention(monkeypatch, lambda module, query, mask: (with_wrong_gradient(query), mask))
    (warning,) = train_a_step(small_model(), device)
    assert warning.startswith(NO_KERNELS)
    assert "in layer 0, the gradient of model.layers.0.self_attn.q_proj.weight is off by 20" in warning


def test_each_kind_of_layer_is_checked(device, monkeypatch):
    def spoil(module, query, mask):
        return query if module.is_sliding else with_wrong_gradient(query), mask

    spoil_attention(monkeypatch, spoil)
    layer_types = ["sliding_attention"] * 2 + ["full_attention"]
    (warning,) = train_a_step(tiny_model("gemma3_text", num_hidden_layers=3, layer_types=layer_types), device)
    assert "in layer 2" in warning


def test_an_ignored_window_is_caught_though_it_is_longer_than_the_rows(device, monkeypatch):
    def spoil(module, query, mask):
        layout = mask.layout * torch.tensor([1, 0, 1])
        return query, dataclasses.replace(mask, window=None, layout=layout)

    spoil_attention(monkeypatch, spoil)
    (warning,) = train_a_step(small_model("mistral", window=4096), device)
    assert warning.startswith(NO_KERNELS)


def test_the_kernel_for_equal_rows_is_checked_too(device, monkeypatch):
    def spoil(module, query, mask):
        return with_wrong_gradient(query) if mask.equal_rows else query, mask

    spoil_attention(monkeypatch, spoil)
    (warning,) = train_a_step(small_model(), device)
    assert warning.startswith(NO_KERNELS)


def test_a_kernel_that_cannot_run_is_given_up(device, monkeypatch):
    def spoil(*_):
        raise RuntimeError("no kernel image is available")

    spoil_attention(monkeypatch, spoil)
    (warning,) = train_a_step(small_model(), device)
    assert warning.startswith(NO_KERNELS)
    assert "no kernel image is available" in warning


def test_values_that_are_not_finite_are_caught(device, monkeypatch):
    spoil_attention(monkeypatch, lambda module, query, mask: (query * torch.nan, mask))
    (warning,) = train_a_step(small_model(), device)
    assert "off by nan" in warning


def test_a_model_that_fails_on_the_plain_path_too_is_refused(device, monkeypatch):
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda self, hidden: self.down_proj(self.up_proj(hidden).float())
    )
    with pytest.raises(ModelError, match=r"even without fused kernels: RuntimeError: .*(dtype|type)"):
        warnings_at_the_start(small_model(), device)


def test_wrong_experts_are_caught(device, monkeypatch):
    scale_backward(monkeypatch, experts._BiasOf, 0)
    (warning,) = warnings_at_the_start(small_model("gpt_oss"), device)
    assert "the gradient of model.layers.0.mlp.experts.gate_up_proj_bias" in warning


def test_wrong_linear_attention_is_caught_and_rows_are_then_padded(device, monkeypatch):
    scale_backward(monkeypatch, recurrence.Scan, 0)
    kernels, padding = train_a_step(
        tiny_model("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
        device,
    )
    assert "linear_attn" in kernels
    assert "padded, not packed" in padding


@pytest.mark.cuda
def test_a_wrong_gradient_of_the_sinks_is_caught(monkeypatch):
    scale_backward(monkeypatch, fused_attention._Attention, 3)
    (warning,) = warnings_at_the_start(small_model("gpt_oss"), "cuda")
    assert "self_attn.sinks" in warning


def test_both_factors_of_a_new_adapter_are_compared_and_the_stored_ones_stay(device, monkeypatch, tmp_path):
    compared, comparison = [], layer_comparison.Comparison
    monkeypatch.setattr(
        layer_comparison, "Comparison", lambda *parts: compared.append(comparison(*parts)) or compared[-1]
    )
    loaded = load(save_tiny_model(tmp_path, "llama", torch.bfloat16), torch.bfloat16, lora=Lora(rank=4))
    Engine(loaded.skeleton, loaded.store, open_streams(device), PLAN).close()
    assert min(each.rounding for each in compared if "lora_A" in each.name) > 0  # a gradient of zero has none
    assert not any(loaded.store.read(name).any() for name in loaded.trainable if "lora_B" in name)


def test_a_wrong_compiled_graph_costs_only_the_compiler(device, monkeypatch):
    def miscompiled(function):
        run = compiled(function) if device == "cuda" else function  # a CPU would take minutes

        def recompute(module, parts, weights, *others):
            return run(module, parts, map_leaves(with_wrong_gradient, weights), *others)

        return recompute if function is templates._recompute else run

    compiled = compiler._compiled
    monkeypatch.setattr(compiler, "_compiled", miscompiled)
    (warning,) = train_a_step(small_model(), device, dataclasses.replace(PLAN, compiled=True))
    assert "the job goes on uncompiled and slower: in layer 0, the gradient of" in warning
