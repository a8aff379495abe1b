"""Packed weights, adapted experts and groups as a GPU runs them: in bf16, and behind the kernel check."""

import dataclasses

import pytest
import torch
from transformers.integrations import moe

from megatune_engine.errors import ModelError
from megatune_engine.generation.inference_model import InferenceModel, forward_only
from megatune_engine.generation.placement import Placement
from megatune_engine.generation.requests import Request
from megatune_engine.generation.sampler import Sampler
from megatune_engine.generation.sampling import Sampling
from megatune_engine.layers.expert_groups import Copies
from megatune_engine.layers.kernels import experts
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.reports import Message
from megatune_engine.spec import Lora
from megatune_engine.streaming.checks import kernel_check
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import open_streams
from testkit.loaded_models import TOKENS, load, logits_of
from testkit.packed_models import peft_errors, save_packed_model, with_stock_peft
from testkit.plain_pytorch import random_rows, warnings_in

WHOLE = StepPlan(micro_batch_tokens=512)
GROUPED = StepPlan(micro_batch_tokens=128, expert_group=4, routed_tokens=128, activation_bytes=0)
ROWS = random_rows([120, 61, 61, 9])
LORA = Lora(rank=4, experts=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(kernel_check, "applies_to", lambda device: True)
    return request.param


def small_model(folder, family, top_k=2):
    names = {"gpt_oss": "num_local_experts", "qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts"}
    sizes = {
        names[family]: 6,
        "num_experts_per_tok": top_k,
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
    }
    return save_packed_model(folder, family, **sizes)


def warnings_at_the_start(loaded, device, plan):
    reports = []
    Engine(loaded.skeleton, loaded.store, open_streams(device), plan, report=reports.append).close()
    return warnings_in(reports)


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        ("gpt_oss", WHOLE),
        ("gpt_oss", GROUPED),
        ("deepseek_v3", GROUPED),
        ("qwen3_moe", dataclasses.replace(GROUPED, compiled=True)),
    ],
    ids=["whole", "grouped", "fp8", "compiled"],
)
def test_gradients_are_stock_pefts_but_for_rounding(device, family, plan, tmp_path):
    if plan.compiled and device == "cpu":
        pytest.skip("a CPU would take minutes")
    # Every token takes every expert, so that rounding changes no choice.
    packed, plain = small_model(tmp_path, family, top_k=6)
    loaded, reports = load(packed, torch.bfloat16, lora=LORA).disturb(), []
    model = with_stock_peft(plain, loaded.save(tmp_path / "step"))
    with Engine(loaded.skeleton, loaded.store, open_streams(device), plan, report=reports.append) as engine:
        result = engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0)
    assert not warnings_in(reports)
    assert all(error < 0.04 for error in peft_errors(loaded, model, ROWS, result.loss).values())


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_right_groups_raise_no_alarm(device, lora, tmp_path):
    loaded = load(small_model(tmp_path, "qwen3_moe")[0], torch.bfloat16, lora=lora)
    assert not warnings_at_the_start(loaded, device, GROUPED)


@pytest.mark.parametrize("plan", [WHOLE, GROUPED], ids=["whole", "grouped"])
def test_a_wrong_gradient_of_the_experts_factors_is_caught(device, plan, tmp_path, monkeypatch):
    def halved(ctx, gradient):
        of_copies, of_weight, *rest = backward(ctx, gradient)
        return of_copies, None if of_weight is None else of_weight / 2, *rest

    backward = experts._GroupedLinear.backward
    monkeypatch.setattr(experts._GroupedLinear, "backward", staticmethod(halved))
    loaded = load(small_model(tmp_path, "qwen3_moe")[0], torch.bfloat16, lora=LORA)
    (warning,) = warnings_at_the_start(loaded, device, plan)
    assert "_proj_lora_" in warning


def test_groups_that_lose_a_tokens_gradient_are_caught(device, tmp_path, monkeypatch):
    def only_forward(self, total, values):
        if not torch.is_grad_enabled():
            add_to(self, total, values)

    add_to = Copies.add_to
    monkeypatch.setattr(Copies, "add_to", only_forward)
    loaded = load(small_model(tmp_path, "gpt_oss")[0], torch.bfloat16, lora=LORA)
    with pytest.raises(ModelError, match=r"even without fused kernels: in layer 0, the gradient of"):
        warnings_at_the_start(loaded, device, GROUPED)


@pytest.mark.parametrize(
    "placement",
    [
        Placement(),
        Placement(streamed_layers=(0,)),
        Placement(packed_layers=(0,)),
        Placement(packed_layers=(0,), decodes_all_experts=True),
    ],
    ids=["decoded", "streamed", "packed", "packed, all experts"],
)
def test_inference_gives_stock_pefts_logits_wherever_a_layer_lives(device, placement, tmp_path):
    packed, plain = small_model(tmp_path, "gpt_oss", top_k=6)
    loaded, streams = load(packed, torch.bfloat16, lora=LORA).disturb(), open_streams(device)
    expected = logits_of(with_stock_peft(plain, loaded.save(tmp_path / "step")))
    model = InferenceModel(loaded.skeleton, streams.device)
    with model.loaded(WeightFeed(loaded.store, streams), placement), forward_only():
        found = logits_of(model.module, TOKENS.to(streams.device)).cpu()
    streams.close()
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_layers_that_stay_packed_generate_the_bits_of_decoded_ones(device, family, tmp_path, monkeypatch):
    loaded = load(save_packed_model(tmp_path, family)[0], torch.bfloat16, lora=LORA).disturb()
    requests = [Request(tuple(range(40, 43 + seed)), 12 - seed, seed) for seed in range(8)]
    layers, streams, reports = tuple(range(len(loaded.store.units.layers))), open_streams(device), []
    model = InferenceModel(loaded.skeleton, streams.device)

    def generate(placement):
        assert model.can_replay(placement)
        monkeypatch.setattr(model, "place", lambda **_: dataclasses.replace(placement, working_bytes=10**9))
        feed = WeightFeed(loaded.store, streams)
        return Sampler(model, reports.append).generate(feed, requests, Sampling(stop_token_ids=()))

    assert generate(Placement(packed_layers=layers, decodes_all_experts=True)) == generate(Placement())
    streams.close()
    assert not any(isinstance(report, Message) and "padded" in report.text for report in reports)


def test_no_group_copies_an_experts_weights_for_each_token(device, tmp_path, monkeypatch):
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm")
    monkeypatch.setattr(moe, "batched_mm_experts_forward", lambda *_: pytest.fail("it copied them"))
    loaded = load(small_model(tmp_path, "qwen3_moe")[0], torch.bfloat16)
    assert loaded.skeleton.model.config._experts_implementation == "auto"
    assert not warnings_at_the_start(loaded, device, GROUPED)
