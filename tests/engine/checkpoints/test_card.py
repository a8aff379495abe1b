import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from megatune_engine.checkpoints.card import render_card
from megatune_engine.models.hub import locate
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.spec import Lora, ModelSource
from testkit.loaded_models import Loaded, edit_json, load, load_files, logits_of
from testkit.packed_models import save_packed_model
from testkit.tiny_models import VOCAB_SIZE, save_tiny_model, tiny_config, tiny_tokenizer


def export_of(folder, family="llama", scalar_head=False, **lora):
    """A card needs no weights."""
    tiny_config(family).save_pretrained(folder)
    files = locate(ModelSource(location=str(folder), name="my-base"))
    skeleton = build_skeleton(files.config, torch.float32, lora=Lora(**lora), scalar_head=scalar_head)
    return Loaded(files, skeleton, store=None).export(tiny_tokenizer(), stop_token_ids=(3,))


def commands(card):
    """Each server's command as words, by the first of them."""
    words = map(shlex.split, re.findall("```bash\n(.*?)\n```", card))
    return {command[0]: command for command in words}


def run_code_of_card():
    """The one in the working directory. Returns the names that it defines."""
    (usage,) = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    exec(usage, names := {})
    return names


def value_of(flag, command):
    return command[command.index(flag) + 1]


@pytest.mark.parametrize(
    ("lora", "merge", "title"),
    [
        (None, False, "# A fine-tune of ft:first\n"),
        (Lora(), True, "# A fine-tune of ft:first\n"),
        (Lora(), False, "# A LoRA adapter of tiny-base\n"),
    ],
)
def test_a_job_from_an_adapter_names_that_adapter_and_the_base_that_it_loaded(
    tmp_path, tiny_model_folder, lora, merge, title
):
    first = load(tiny_model_folder, lora=Lora()).save(tmp_path / "first")
    edit_json(first / "adapter_config.json", base_model_name_or_path="/where/it/once/lay")
    loaded = load(tiny_model_folder, lora=lora, adapter=first, name="tiny-base", adapter_name="ft:first")
    card = render_card(loaded.export(merge=merge))
    for text in (title, "Base model | `tiny-base`", "Earlier adapter | `ft:first`"):
        assert text in card


def test_the_commands_give_each_server_the_adapters_template_and_stop_tokens(tmp_path):
    card = render_card(export_of(tmp_path))
    vllm, sglang = commands(card)["vllm"], commands(card)["sglang"]
    assert vllm[2] == value_of("--model-path", sglang) == "my-base"
    assert "`my-base` is not on the Hugging Face hub" in card
    assert value_of("--chat-template", vllm) == value_of("--chat-template", sglang) == "chat_template.jinja"
    assert value_of("--generation-config", vllm) == "."
    assert json.loads(value_of("--json-model-override-args", sglang)) == {"eos_token_id": [3, 2]}


def test_no_command_puts_one_template_in_the_place_of_several(tmp_path):
    export = export_of(tmp_path)
    export.tokenizer.chat_template = {"default": "plain", "tool_use": "tools"}
    assert len(commands(card := render_card(export))) == 2
    assert "--chat-template" not in card


@pytest.mark.parametrize(("rank", "flag"), [(1, "1"), (4, "8"), (16, "16"), (24, "32"), (300, "320")])
def test_vllm_is_given_a_rank_that_it_takes(tmp_path, rank, flag):
    assert value_of("--max-lora-rank", commands(render_card(export_of(tmp_path, rank=rank)))["vllm"]) == flag


@pytest.mark.parametrize(
    ("family", "rank", "cause"), [("llama", 513, "of a rank above 512"), ("gpt2", 8, "on a gpt2 model")]
)
def test_where_vllm_cannot_load_an_adapter_the_card_says_why(tmp_path, family, rank, cause):
    card = render_card(export_of(tmp_path, family, rank=rank))
    assert "vllm" not in commands(card)
    assert f"loads no adapter {cause}. Merge it with `megatune export" in card


@pytest.mark.parametrize(
    ("family", "targets", "refused"),
    [
        ("qwen3_5", None, "in_proj_a in_proj_b in_proj_qkv in_proj_z"),
        ("qwen3_next", ("q_proj", "v_proj", "o_proj"), "q_proj v_proj"),  # its queries come with a gate
        ("qwen3_next", ("gate_proj", "down_proj", "o_proj"), "down_proj gate_proj"),  # a narrow shared expert
        ("gemma4_text", None, "k_proj o_proj per_layer_input_gate per_layer_projection q_proj v_proj"),
        ("llama", ("q_proj", "k_proj", "o_proj"), "k_proj q_proj"),
        ("llama", ("up_proj", "down_proj"), "up_proj"),
    ],
)
def test_the_card_names_what_sglang_cannot_load_and_targets_that_it_can(tmp_path, family, targets, refused):
    card = render_card(export_of(tmp_path, family, target_modules=targets))
    assert commands(card).keys() == {"vllm"}
    names, advice = re.search(r"cannot load this adapter's (.*?)\. .* set to `(.*)`", card).groups()
    assert re.findall(r"\w+", names) == refused.split()
    advised = export_of(tmp_path, family, target_modules=tuple(json.loads(advice)))
    assert "sglang" in commands(render_card(advised))


def test_of_qwen3_nexts_default_targets_sglang_loads_one(tmp_path):
    assert 'set to `["o_proj"]`' in render_card(export_of(tmp_path, "qwen3_next"))


def test_where_sglang_can_load_no_module_the_card_offers_only_a_merge(tmp_path):
    card = render_card(export_of(tmp_path, "gemma4"))
    assert "`v_proj`. Merge it with `megatune export" in card
    assert "lora.target_modules" not in card


@pytest.mark.parametrize("family", ["qwen3", "phi3", "deepseek_v3", "gpt_oss", "gemma3"])
def test_both_servers_load_the_default_adapter_of_most_families(tmp_path, family):
    assert commands(render_card(export_of(tmp_path, family))).keys() == {"vllm", "sglang"}


def test_an_adapter_that_holds_more_than_factors_gets_no_command(tmp_path):
    export = export_of(tmp_path)
    tensors = export.skeleton.tensors
    tensors["lm_head.weight"] = replace(tensors["lm_head.weight"], trainable=True)
    assert not commands(card := render_card(export))
    assert "not `lm_head.weight`. Merge it with `megatune export" in card


def test_only_an_adapter_that_writes_text_has_commands(tmp_path):
    assert "## Serve" not in render_card(export_of(tmp_path, scalar_head=True))
    assert "## Serve" not in render_card(replace(export_of(tmp_path), merge=True))


def test_an_adapter_that_is_loaded_as_its_card_says_stops_where_it_was_trained_to(
    tiny_model_folder, tmp_path, monkeypatch
):
    loaded = load(tiny_model_folder, lora=Lora(rank=2), name=str(tiny_model_folder))
    monkeypatch.chdir(loaded.save(tmp_path / "step", stop_token_ids=(77,)))
    assert 77 in run_code_of_card()["model"].generation_config.eos_token_id


@pytest.mark.parametrize("lora", [None, Lora(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_vl"])  # the last two are no causal LMs
def test_the_cards_code_loads_a_multimodal_model(tmp_path, monkeypatch, family, lora):
    source = save_tiny_model(tmp_path / "source", family)
    loaded = load(source, lora=lora, name=str(source)).disturb()
    monkeypatch.chdir(loaded.save(tmp_path / "step"))
    torch.testing.assert_close(logits_of(run_code_of_card()["model"]), loaded.logits())


def test_the_cards_code_loads_an_adapter_that_has_new_tokens(tiny_model_folder, tmp_path, monkeypatch):
    files = locate(ModelSource(location=str(tiny_model_folder), name=str(tiny_model_folder)))
    grown = files.with_vocab_size(VOCAB_SIZE + 1)
    loaded = load_files(grown, lora=Lora(rank=2), token_ids=[VOCAB_SIZE]).disturb()
    monkeypatch.chdir(loaded.save(tmp_path / "step"))
    torch.testing.assert_close(logits_of(run_code_of_card()["model"]), loaded.logits())


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_the_cards_code_loads_an_adapter_of_experts_on_its_packed_base(family, tmp_path, monkeypatch):
    packed, _ = save_packed_model(tmp_path, family)
    loaded = load(packed, lora=Lora(rank=2, experts=True), name=str(packed)).disturb()
    monkeypatch.chdir(loaded.save(tmp_path / "step"))
    card = Path("README.md").read_text()
    torch.testing.assert_close(logits_of(run_code_of_card()["model"].float()), loaded.logits())
    assert "| Frozen weights in training | `" in card
    assert not commands(card)
