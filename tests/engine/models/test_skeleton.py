import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.spec import Lora
from testkit.tiny_models import save_tiny_model, tiny_config


def adapted(family, lora=None):
    skeleton = build_skeleton(tiny_config(family), torch.float32, lora=lora or Lora())
    return {path.split(".", 3)[3] for path in skeleton.lora.target_modules}


def test_a_model_of_hundreds_of_billions_is_built_without_memory():
    config = AutoConfig.for_model("deepseek_v3")
    skeleton = build_skeleton(config, torch.bfloat16)
    assert round(sum(spec.shape.numel() for spec in skeleton.tensors.values()) / 1e9) == 671
    assert all(tensor.is_meta for tensor in skeleton.model.state_dict().values())
    assert (skeleton.layers_path, skeleton.head_path) == ("model.layers", "lm_head")


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_next"])
def test_dtypes_and_buffers_are_those_of_from_pretrained(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, family), dtype=torch.bfloat16)
    skeleton = build_skeleton(tiny_config(family), torch.bfloat16)
    dtypes = {
        name: tensor.dtype for name, tensor in model.state_dict().items() if name not in skeleton.aliases
    }
    assert {name: spec.dtype for name, spec in skeleton.tensors.items()} == dtypes
    torch.testing.assert_close(
        dict(skeleton.model.named_non_persistent_buffers()), dict(model.named_non_persistent_buffers())
    )


def test_a_routers_bias_streams_in_fp32_and_is_not_trained():
    skeleton = build_skeleton(tiny_config("deepseek_v3"), torch.bfloat16)
    spec = skeleton.tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert (spec.dtype, spec.trainable) == (torch.float32, False)


def test_a_tied_head_is_an_alias_of_the_embedding():
    skeleton = build_skeleton(tiny_config("qwen2"), torch.float32, lora=Lora())
    assert skeleton.aliases == {"lm_head.weight": "model.embed_tokens.weight"}
    assert "lm_head.weight" not in skeleton.tensors


def test_with_lora_only_its_factors_and_a_scalar_head_train_in_the_compute_dtype():
    skeleton = build_skeleton(tiny_config(), torch.bfloat16, lora=Lora(), scalar_head=True)
    trainable = {name for name, spec in skeleton.tensors.items() if spec.trainable}
    assert len(trainable) == 4 * 7 * 2 + 1
    assert {name for name in trainable if ".lora_" not in name} == {f"{skeleton.head_path}.weight"}
    assert {spec.dtype for spec in skeleton.tensors.values()} == {torch.bfloat16}


def test_a_frozen_skeleton_trains_nothing():
    skeleton = build_skeleton(tiny_config(), torch.float32, lora=Lora(), scalar_head=True, frozen=True)
    assert not any(spec.trainable for spec in skeleton.tensors.values())


def test_building_leaves_the_config_and_the_random_numbers_alone():
    config, random_state = tiny_config(), torch.get_rng_state()
    build_skeleton(config, torch.bfloat16, lora=Lora(), scalar_head=True)
    assert config == tiny_config()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_lora_takes_subclasses_that_are_plain_products_and_no_routers():
    assert "self_attention.query_key_value" in adapted("falcon")
    assert "feed_forward.shared_expert.up_proj" in adapted("llama4_text")
    assert "feed_forward.router" not in adapted("llama4_text")


def test_lora_leaves_out_what_peft_would_refuse():
    assert adapted("mamba2") == {"mixer.in_proj"}


def test_a_target_is_a_whole_name_at_the_end_of_a_path():
    assert adapted("gpt2", Lora(target_modules=("c_proj",))) == {"attn.c_proj", "mlp.c_proj"}
    assert adapted("gpt2", Lora(target_modules=("mlp.c_proj",))) == {"mlp.c_proj"}


@pytest.mark.parametrize("target", ["proj", "lm_head", "embed_tokens", "input_layernorm"])
def test_a_target_that_is_no_linear_module_of_a_layer_is_refused_with_the_choices(target):
    with pytest.raises(ConfigError, match=f"names {target}, but .* down_proj, gate_proj, k_proj") as refusal:
        adapted("llama", Lora(target_modules=("q_proj", target)))
    assert refusal.value.param == "lora.target_modules"


@pytest.mark.parametrize(
    ("family", "scalar_head", "cause"),
    [
        ("bart", False, "encoder-decoder"),
        ("vit", False, "no causal language model"),
        ("cohere", True, "no sequence classifier"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(family, scalar_head, cause):
    with pytest.raises(ModelError, match=cause):
        build_skeleton(AutoConfig.for_model(family), torch.float32, scalar_head=scalar_head)
