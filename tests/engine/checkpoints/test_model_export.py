import re

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from megatune_engine.checkpoints import shards
from megatune_engine.spec import Lora
from testkit.loaded_models import assert_same_bits, load, logits_of, store_tensors, stored_tensors
from testkit.tiny_models import FAMILIES, MULTIMODAL_FAMILIES, save_tiny_model, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_load_then_save_gives_back_the_hubs_keys_and_bits(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family, torch.bfloat16)
    exported = load(source, torch.bfloat16).save(tmp_path / "step")
    assert_same_bits(stored_tensors(exported), stored_tensors(source))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3", "gpt_oss"])
def test_transformers_reads_the_source_and_the_export_as_the_engine_does(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family)
    loaded = load(source)
    torch.testing.assert_close(loaded.logits(), logits_of(AutoModelForCausalLM.from_pretrained(source)))
    exported = loaded.disturb().save(tmp_path / "step")
    torch.testing.assert_close(loaded.logits(), logits_of(AutoModelForCausalLM.from_pretrained(exported)))


def test_frozen_weights_that_were_rounded_to_bf16_are_exported_as_they_came(tmp_path, tiny_model_folder):
    loaded = load(tiny_model_folder, torch.bfloat16, lora=Lora())
    exported = loaded.save(tmp_path / "step", merge=True)
    assert_same_bits(stored_tensors(exported), stored_tensors(tiny_model_folder))


def test_keys_without_the_base_models_prefix_and_tensors_without_a_use_come_back(tmp_path):
    source = save_tiny_model(tmp_path / "source", "gpt2")
    tensors = {key.removeprefix("transformer."): value for key, value in stored_tensors(source).items()}
    tensors |= {"h.0.attn.bias": torch.ones(3, 3, dtype=torch.bool), "mtp.scale": torch.tensor(2.0)}
    store_tensors(source, tensors)
    assert_same_bits(stored_tensors(load(source).save(tmp_path / "step")), tensors)


def test_a_tied_head_that_the_source_repeats_is_trained_in_both_places(tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen2")
    tensors = stored_tensors(source)
    store_tensors(source, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    exported = stored_tensors(
        load(source, torch.bfloat16, layout="compact").disturb().save(tmp_path / "step")
    )
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])
    assert not torch.equal(exported["lm_head.weight"], tensors["model.embed_tokens.weight"])


def test_experts_that_span_shards_load_and_a_sharded_export_has_an_index(tmp_path, monkeypatch):
    model = tiny_model("qwen3_moe", num_experts=12)
    model.save_pretrained(source := tmp_path / "source", max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(source)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    exported = load(source).save(tmp_path / "step")
    assert len(list(exported.glob("model-*-of-*.safetensors"))) > 2
    assert_same_bits(stored_tensors(exported), stored_tensors(source))
    assert_same_bits(AutoModelForCausalLM.from_pretrained(exported).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", MULTIMODAL_FAMILIES)
def test_a_multimodal_model_trains_its_text_and_keeps_its_sight(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family)
    (source / "preprocessor_config.json").write_text("{}")
    loaded = load(source).disturb()
    exported = loaded.save(tmp_path / "step")

    before, after = stored_tensors(source), stored_tensors(exported)
    sight = {key for key in before if re.search("vision|visual|projector", key)}
    assert sight
    assert not any(re.search("vision|visual|projector", name) for name in loaded.skeleton.tensors)
    buffers = {key for key in before if key.endswith("layer_scalar")}
    assert {key for key in before if torch.equal(before[key], after[key])} == sight | buffers
    assert (exported / "preprocessor_config.json").is_file()
    torch.testing.assert_close(
        logits_of(AutoModelForImageTextToText.from_pretrained(exported)), loaded.logits()
    )


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_the_export_stops_on_the_end_of_turn_and_on_what_the_source_stopped_on(
    tmp_path, has_generation_config
):
    source = save_tiny_model(tmp_path / "source", eos_token_id=3)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    model = AutoModelForCausalLM.from_pretrained(load(source).save(tmp_path / "step", stop_token_ids=(2,)))
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [2, 3]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma3", "qwen3_5"])
def test_a_reward_model_loads_as_a_sequence_classifier(tmp_path, family):
    loaded = load(save_tiny_model(tmp_path / "source", family), scalar_head=True).disturb()
    exported = loaded.save(tmp_path / "step")
    model, info = AutoModelForSequenceClassification.from_pretrained(exported, output_loading_info=True)
    assert not any(info.values())
    assert loaded.logits().shape == (2, 1)
    torch.testing.assert_close(logits_of(model), loaded.logits())
    torch.testing.assert_close(load(exported, scalar_head=True, frozen=True).logits(), loaded.logits())


def test_a_reward_model_scores_the_end_token_even_where_the_source_pads_with_it(tmp_path):
    loaded = load(save_tiny_model(tmp_path / "source", pad_token_id=2), scalar_head=True)
    tokenizer = loaded.files.load_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|im_end|>", "unk_token": "<|endoftext|>"})
    exported = loaded.save(tmp_path / "step", tokenizer=tokenizer)

    model = AutoModelForSequenceClassification.from_pretrained(exported)
    batch = AutoTokenizer.from_pretrained(exported)(
        ["a<|im_end|>", "abc<|im_end|>"], padding=True, return_tensors="pt"
    )
    every_token = model.score(model.model(**batch).last_hidden_state)
    torch.testing.assert_close(model(**batch).logits, every_token[[0, 1], [1, 3]])
    assert tokenizer.pad_token_id == 2
