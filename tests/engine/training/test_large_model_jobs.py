"""Packed weights and adapted experts, from a model's files to an adapter or a merge, held to stock peft."""

import dataclasses
import functools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.errors import CheckpointError, ConfigError, ModelError
from megatune_engine.generation import placement
from megatune_engine.generation.chat import ChatModel
from megatune_engine.graders.classifier import Classifier
from megatune_engine.graders.models import model_bytes
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.models.base_precision import expected_packings, packed_as, with_packing
from megatune_engine.models.conversion import Conversion
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.planning import planner
from megatune_engine.planning.lora_warnings import lora_warnings
from megatune_engine.reports import Planned
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import open_streams
from megatune_engine.training.preview import preview
from testkit.loaded_models import TOKENS, assert_same_bits, edit_json, ignore, load, logits_of, stored_tensors
from testkit.packed_models import peft_errors, save_packed_model, with_stock_peft
from testkit.plain_pytorch import random_rows, warnings_in
from testkit.tiny_models import save_tiny_model, tiny_config
from tests.engine.jobs import run_job, supervised_spec, write_jsonl

FAMILIES = ("gpt_oss", "qwen3_moe", "deepseek_v3")
WITH_EXPERTS = Lora(rank=3, experts=True)
ROWS = random_rows([31, 6, 25, 9])
PLANS = [
    StepPlan(micro_batch_tokens=40),
    StepPlan(expert_group=1),
    StepPlan(micro_batch_tokens=31, expert_group=3, routed_tokens=31, activation_bytes=0),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's packed folder, and its plain one."""
    return functools.cache(
        lambda family, block=(8, 16): save_packed_model(tmp_path_factory.mktemp(family), family, block)
    )


def assert_matches_peft(loaded, model, plans=PLANS[:1]):
    for plan in plans:
        reports = []
        with Engine(
            loaded.skeleton, loaded.store, open_streams("cpu"), plan, report=reports.append
        ) as engine:
            result = engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0)
        errors = peft_errors(loaded, model, ROWS, result.loss)
        assert all(error < 1e-4 for error in errors.values()), max(errors, key=errors.get)
        assert not warnings_in(reports)


def frozen_bytes(loaded):
    arrays = loaded.store.arrays
    return sum(arrays[block].weight.nbytes for block in arrays if block.of_experts and not block.trainable)


@pytest.mark.parametrize("family", FAMILIES)
def test_adapted_experts_on_a_packed_base_have_stock_pefts_loss_and_gradients_in_any_groups(
    saved, family, tmp_path
):
    packed, plain = saved(family)
    loaded = load(packed, lora=WITH_EXPERTS).disturb()
    assert packed_as(loaded.skeleton) == ("mxfp4" if family == "gpt_oss" else "fp8")
    assert frozen_bytes(loaded) < 0.3 * frozen_bytes(load(plain, lora=WITH_EXPERTS))
    assert_matches_peft(loaded, with_stock_peft(plain, loaded.save(tmp_path / "step")), PLANS)


@pytest.mark.parametrize("precision", ["fp8", "nf4"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_a_base_quantized_on_loading_trains_as_peft_does_on_its_unpacked_weights(
    saved, family, precision, tmp_path
):
    _, plain = saved(family)
    loaded = load(plain, lora=Lora(rank=4, base_precision=precision)).disturb()
    specs = loaded.skeleton.tensors
    assert {name for name in specs if specs[name].packing} == {
        name for name in specs if "proj" in name and "bias" not in name and "lora" not in name
    }
    adapter = loaded.save(tmp_path / "step")
    assert_matches_peft(loaded, with_stock_peft(plain, adapter, quantized=loaded), PLANS[:2])
    assert f"trained on the base model quantized to {precision}" in (adapter / "README.md").read_text()
    change = (logits_of(with_stock_peft(plain, adapter)) - loaded.logits()).norm() / loaded.logits().norm()
    assert 1e-3 < change < {"fp8": 0.1, "nf4": 0.3}[precision]


# A block of 12 divides few of the model's sides, as 128 does not divide DeepSeek-V3's 576.
@pytest.mark.parametrize("block", [(8, 16), (12, 12), None], ids=["blocks", "partial blocks", "one scale"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_staying_packed_changes_no_bit_of_a_weight(saved, block, dtype):
    packed, _ = saved("deepseek_v3", block)
    kept, unpacked = (load(packed, dtype, lora=Lora(base_precision=each)) for each in ("auto", "bf16"))
    assert packed_as(unpacked.skeleton) is None
    assert all(spec.packing for name, spec in kept.skeleton.tensors.items() if name.endswith("_proj"))
    for name in kept.skeleton.tensors:
        assert_same_bits(kept.store.read(name), unpacked.store.read(name))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_alone_foretells_what_the_files_hold(saved, family):
    skeleton = load(saved(family)[0], lora=Lora()).skeleton
    assert expected_packings(skeleton) == {
        name: spec.packing for name, spec in skeleton.tensors.items() if spec.packing
    }


@pytest.mark.parametrize(
    ("family", "precision", "formats"),
    [("qwen3_moe", "fp8", {"fp8"}), ("qwen3_moe", "nf4", {"nf4"}), ("gpt_oss", "nf4", {"mxfp4", "nf4"})],
)
def test_a_packed_tensor_is_packed_again_only_to_make_it_smaller(saved, family, precision, formats):
    as_stored, loaded = (
        load(saved(family)[0], lora=Lora(base_precision=each)) for each in ("auto", precision)
    )
    specs = loaded.skeleton.tensors
    assert {str(spec.packing) for spec in specs.values() if spec.packing} == formats
    stack = next(name for name in specs if name.endswith("experts.gate_up_proj"))
    is_kept = torch.equal(loaded.store.read(stack), as_stored.store.read(stack))
    assert is_kept == (formats != {"nf4"})


def test_tensors_that_cannot_stay_packed_are_unpacked_with_a_warning(saved, monkeypatch):
    monkeypatch.setattr(Conversion, "_only_joins", lambda self: False)
    (packed, plain), reports = saved("qwen3_moe"), []
    loaded = load(packed, lora=Lora(), report=reports.append)
    assert warnings_in(reports)[0].startswith(
        "4 tensors are rearranged as they load, and so cannot stay packed"
    )
    assert_same_bits(loaded.logits(), load(plain, lora=Lora()).logits())
    assert load(packed, lora=Lora(base_precision="fp8"), report=reports.append).skeleton.quantized_to == "fp8"
    assert warnings_in(reports)[1].endswith("They are quantized again, to fp8.")


def test_experts_that_cannot_be_adapted_are_still_packed_and_told_of(tmp_path):
    plain = save_tiny_model(tmp_path / "model", "llama4_text", num_hidden_layers=2, router_aux_loss_coef=0.0)
    loaded = load(plain, lora=Lora(rank=2, base_precision="nf4")).disturb()
    assert loaded.skeleton.tensors["model.layers.1.feed_forward.experts.gate_up_proj"].packing
    assert lora_warnings(loaded.skeleton)[0].endswith("LoRA cannot adapt this family's.")
    adapter = loaded.save(tmp_path / "step")
    torch.testing.assert_close(loaded.logits(), logits_of(with_stock_peft(plain, adapter, quantized=loaded)))


def test_a_router_of_several_modules_is_not_quantized():
    skeleton = with_packing(
        build_skeleton(tiny_config("hunyuan_v1_moe"), torch.float32, lora=Lora(base_precision="nf4"))
    )
    routers = [spec for name, spec in skeleton.tensors.items() if ".gate." in name]
    assert routers
    assert not any(spec.packing for spec in routers)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merge_of_a_quantized_base_is_pefts_merge_of_the_sources_own_weights(saved, family, tmp_path):
    _, plain = saved(family)
    loaded = load(plain, lora=dataclasses.replace(WITH_EXPERTS, base_precision="nf4")).disturb()
    adapter, merged = loaded.save(tmp_path / "adapter"), loaded.save(tmp_path / "merged", merge=True)
    expected = with_stock_peft(plain, adapter).merge_and_unload().state_dict()
    assert stored_tensors(merged).keys() == stored_tensors(plain).keys()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged).state_dict(), expected)
    on_loading = load(plain, adapter=adapter)
    torch.testing.assert_close({name: on_loading.store.read(name) for name in expected}, expected)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_merge_of_a_packed_checkpoint_is_a_plain_model(saved, family, tmp_path):
    packed, plain = saved(family)
    loaded = load(packed, lora=WITH_EXPERTS).disturb()
    expected = with_stock_peft(plain, loaded.save(tmp_path / "adapter")).merge_and_unload().state_dict()
    merged = AutoModelForCausalLM.from_pretrained(
        loaded.save(tmp_path / "merged", merge=True), dtype=torch.float32
    )
    torch.testing.assert_close(merged.state_dict(), expected, rtol=2**-8, atol=1e-6)


def test_an_adapter_of_experts_trains_on_and_cannot_gain_them_later(saved, tmp_path):
    packed, _ = saved("deepseek_v3")
    first = load(packed, lora=WITH_EXPERTS).disturb()
    second = load(packed, lora=Lora(rank=3), adapter=first.save(tmp_path / "first"))
    assert second.skeleton.lora.experts
    assert_same_bits(second.logits(), first.logits())
    without = load(packed, lora=Lora(rank=3)).save(tmp_path / "without")
    with pytest.raises(ConfigError, match="adapter whose experts is false"):
        load(packed, lora=WITH_EXPERTS, adapter=without)
    edit_json(without / "adapter_config.json", target_parameters=["mlp.gate.weight"])
    with pytest.raises(ModelError, match="target_parameters are not both weights of its experts"):
        load(packed, adapter=without)


def test_settings_that_cannot_work_are_refused(saved):
    with pytest.raises(ConfigError, match="no routed experts"):
        load(saved("llama")[1], lora=WITH_EXPERTS)
    with pytest.raises(ConfigError, match="dropout"):
        Lora(experts=True, dropout=0.1)
    with pytest.raises(ConfigError, match=r"lora\.base_precision must be one of auto, bf16, fp8, nf4"):
        Lora(base_precision="int8")


@pytest.mark.parametrize(
    ("family", "precision"), [("gpt_oss", "auto"), ("qwen3_moe", "nf4"), ("deepseek_v3", "auto")]
)
def test_such_a_job_resumes_bit_for_bit(saved, family, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "StepPlan", lambda: StepPlan(expert_group=2))
    lora = dataclasses.replace(WITH_EXPERTS, base_precision=precision)
    spec = supervised_spec(saved(family)[0], tmp_path, lora=lora, max_steps=3, learning_rate=1e-2)
    whole, first = run_job(spec, tmp_path / "whole"), run_job(spec, tmp_path / "first", stop_after=1)
    rest = run_job(spec, tmp_path / "rest", resume_from=first.last_checkpoint)
    assert_same_bits(rest.weights(), whole.weights())
    assert first.curve("train_loss") | rest.curve("train_loss") == whole.curve("train_loss")
    assert all(weight.any() for weight in whole.weights().values())
    memory = whole.of(Planned)[0].memory
    assert (memory["expert_group"], memory["packed_as"]) == (
        2,
        {"gpt_oss": "mxfp4", "qwen3_moe": "nf4"}.get(family, "fp8"),
    )
    assert any("quantized to nf4" in warning for warning in whole.warnings) == (precision == "nf4")

    other = dataclasses.replace(spec.hyperparameters, lora=dataclasses.replace(lora, base_precision="bf16"))
    with pytest.raises(CheckpointError, match=r"lora\.base_precision"):
        run_job(
            dataclasses.replace(spec, hyperparameters=other),
            tmp_path / "other",
            resume_from=first.last_checkpoint,
        )


@pytest.mark.parametrize("experts", [False, True])
def test_the_preview_says_what_share_of_the_model_no_adapter_touches(saved, tmp_path, experts):
    packed, plain = saved("qwen3_moe")
    found = preview(supervised_spec(packed, tmp_path, lora=Lora(rank=1, experts=experts)), folder=tmp_path)
    stacks = sum(tensor.numel() for key, tensor in stored_tensors(plain).items() if ".experts." in key)
    said = f"routed experts, which are {stacks / found['memory']['parameters']:.0%} of this model's"
    assert [said in warning for warning in found["warnings"] if "routed experts" in warning] == [True] * (
        not experts
    )
    assert found["estimated_seconds"] > found["steps"] * found["memory"]["step_seconds"] > 0


@pytest.fixture
def stays_packed(monkeypatch):
    """As in a model that is too large to decode once."""
    monkeypatch.setattr(placement, "CPU_WORKING_BYTES", 0)


@pytest.mark.usefixtures("stays_packed")
def test_chat_runs_on_the_weights_that_the_adapter_was_trained_on(saved, tmp_path):
    _, plain = saved("qwen3_moe")
    loaded = load(plain, lora=dataclasses.replace(WITH_EXPERTS, base_precision="nf4")).disturb()
    adapter = loaded.save(tmp_path / "step")
    chat = ChatModel(ModelSource(location=str(plain), adapter=adapter), "cpu")
    assert chat._model.module.model.layers[0].mlp.experts.down_proj.is_meta
    expected = logits_of(with_stock_peft(plain, adapter, quantized=loaded))
    torch.testing.assert_close(logits_of(chat._model.module), expected)
    assert list(chat.reply([{"role": "user", "content": "Hi"}], max_tokens=3))[-1].finish_reason
    chat.close()


@pytest.mark.usefixtures("stays_packed")
def test_a_reward_model_scores_on_a_packed_base(saved, tmp_path):
    packed, _ = saved("qwen3_moe")
    loaded = load(packed, lora=WITH_EXPERTS, scalar_head=True).disturb()
    source = ModelSource(location=str(packed), adapter=loaded.save(tmp_path / "step"))
    scores = Classifier(source, "cpu", ignore, None).score(TOKENS.tolist(), None)
    assert scores == pytest.approx([loaded.logits(row[None]).item() for row in TOKENS], abs=1e-5)
    assert model_bytes(source, torch.float32) < 4 * loaded.skeleton.parameters


@pytest.mark.usefixtures("stays_packed")
def test_rollouts_come_from_the_packed_model_that_trains(saved, tmp_path):
    spec = supervised_spec(saved("gpt_oss")[0], tmp_path, lora=WITH_EXPERTS, max_steps=2, learning_rate=0.05)
    settings = dataclasses.replace(spec.hyperparameters, batch_size=2, group_size=4, max_new_tokens=4)
    source = "def grade(sample, item):\n    return sum(map(ord, sample['output_text'])) % 7"
    spec = dataclasses.replace(
        spec,
        method="reinforcement",
        hyperparameters=settings,
        training_file=write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}, {"prompt": "b"}]),
        validation_file=None,
        grader={"type": "python", "name": "sum", "source": source},
        allow_python_graders=True,
    )
    run = run_job(spec, tmp_path / "job")
    assert max(run.curve("train_logprob_gap").values()) < 1e-4
    assert run.curve("train_kl")[2] > 1e-4
    assert (
        len(json.loads((run.last_checkpoint / "model/adapter_config.json").read_text())["target_parameters"])
        == 4
    )
