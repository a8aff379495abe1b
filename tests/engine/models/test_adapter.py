"""An adapter from elsewhere gives peft's logits, or is refused with what to do."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification

from megatune_engine.checkpoints.loading import load_frozen
from megatune_engine.errors import ModelError
from megatune_engine.graders import Completion, GradingContext, parse_grader
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.hub import locate
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.spec import Lora, ModelSource
from testkit.loaded_models import Loaded, ignore, load, load_files, logits_of
from testkit.tiny_models import save_tiny_model, seeded_model, tiny_config, tiny_tokenizer
from tests.engine.jobs import run_job, supervised_spec
from tests.engine.models.peft_adapters import peft_model, save_peft_adapter

PATTERNS = {
    "target_modules": "all-linear",
    "rank_pattern": {"v_proj": 8, r"layers\.1\.mlp\..*": 2},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20, "v_proj": 3},
}
LOADED = {
    "defaults": ("llama", {}),
    "all-linear": ("qwen2", {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "lora_dropout": 0.1}),
    "regex": ("llama", {"target_modules": r".*\.[01]\.mlp\.(up|down)_proj"}),
    "some layers": ("llama", {"layers_to_transform": [1], "init_lora_weights": "gaussian"}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", PATTERNS),
    "rslora with patterns": ("llama", PATTERNS | {"use_rslora": True}),
    "transposed with patterns": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "rank_pattern": {"c_fc": 2}}),
    "tokens": ("llama", {"trainable_token_indices": [77, 70]}),
    "tied tokens": ("qwen2", {"trainable_token_indices": [77, 70]}),
    "experts": (
        "qwen3_moe",
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["gate_up_proj", "down_proj"],
            "use_rslora": True,
        },
    ),
}


def assert_loads_as(expected, base, adapter):
    """For chat, merged for a full fine-tune, and to train on. Returns the last."""
    files = locate(ModelSource(location=str(base), adapter=adapter))
    frozen = Loaded(files, *load_frozen(files, torch.float32, ignore))
    continued = load(base, adapter=adapter, lora=Lora(rank=Adapter.open(adapter).lora.rank))
    assert not torch.allclose(load(base).logits(), expected, atol=1e-2)
    for loaded in (frozen, load(base, adapter=adapter), continued):
        torch.testing.assert_close(loaded.logits(), expected)
    return continued


@pytest.mark.parametrize("case", LOADED)
def test_it_gives_pefts_logits_and_so_does_a_checkpoint_of_it(tmp_path, case):
    family, options = LOADED[case]
    base = save_tiny_model(tmp_path / "base", family)
    adapter = save_peft_adapter(base, tmp_path / "adapter", **options)

    continued = assert_loads_as(logits_of(peft_model(base, adapter)), base, adapter).disturb()

    torch.testing.assert_close(
        logits_of(peft_model(base, continued.save(tmp_path / "step"))), continued.logits()
    )


def test_a_config_of_2023_and_half_precision_factors_load(tiny_model_folder, tmp_path):
    adapter = save_peft_adapter(tiny_model_folder, tmp_path, r=8)
    config = {
        "base_model_name_or_path": "org/model", "bias": "none", "enable_lora": None, "fan_in_fan_out": False,
        "inference_mode": True, "lora_alpha": 16, "lora_dropout": 0.05, "merge_weights": False,
        "modules_to_save": None, "peft_type": "LORA", "r": 8, "target_modules": ["q_proj", "v_proj"],
        "task_type": "CAUSAL_LM",
    }  # fmt: skip
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    weights = adapter / "adapter_model.safetensors"
    save_file({key: tensor.half() for key, tensor in load_file(weights).items()}, weights)
    assert_loads_as(logits_of(peft_model(tiny_model_folder, adapter)), tiny_model_folder, adapter)


def test_a_multimodal_model_s_adapter_loads_unless_its_vision_tower_has_learned(tmp_path):
    base, vision = save_tiny_model(tmp_path / "base", "gemma3"), {"auto_class": AutoModelForImageTextToText}
    options = vision | {"target_modules": ["q_proj", "v_proj"]}
    adapter = save_peft_adapter(base, tmp_path / "text", trains="language_model", **options)
    expected, weights = logits_of(peft_model(base, adapter, **vision)), adapter / "adapter_model.safetensors"
    assert any("vision_tower" in key for key in load_file(weights))
    assert_loads_as(expected, base, adapter)

    as_in_transformers4 = {
        key.replace("model.language_model.", "language_model.model."): tensor.clone()
        for key, tensor in load_file(weights).items()
    }
    save_file(as_in_transformers4, weights)
    assert_loads_as(expected, base, adapter)

    with pytest.raises(ModelError, match=r"vision_tower.* is not in the decoder layers.*merge_and_unload"):
        load(base, adapter=save_peft_adapter(base, tmp_path / "both", **options))


def test_modules_of_a_lower_rank_keep_it_in_training(tiny_model_folder, tmp_path):
    adapter = save_peft_adapter(tiny_model_folder, tmp_path / "adapter", rank_pattern={"q_proj": 2})
    spec = supervised_spec(tiny_model_folder, tmp_path, max_steps=3, learning_rate=1e-2, lora=Lora(rank=4))
    spec = replace(spec, model=ModelSource(location=str(tiny_model_folder), adapter=adapter))

    trained, before = (
        run_job(spec, tmp_path / "run").weights(),
        load_file(adapter / "adapter_model.safetensors"),
    )

    a, b = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")
    assert not torch.equal(trained[a][:2], before[a])
    assert not trained[a][2:].any()
    assert not trained[b][:, 2:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "uses use_dora.*merge_and_unload"),
        ({"lora_bias": True}, "uses lora_bias"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "uses layer_replication"),
        ({"init_lora_weights": "pissa"}, "initialised with pissa.*merge_and_unload"),
        ({"init_lora_weights": "olora"}, "initialised with olora"),
        (
            {"modules_to_save": ["embed_tokens", "lm_head"]},
            "lm_head.weight.*modules_to_save.*merge_and_unload",
        ),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight beside"),
        ({"saving": {"save_embedding_layers": True}}, "lm_head.weight.*embedding"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.*adapted embedding"),
        (
            {"target_modules": ["q_proj", "lm_head"], "saving": {"save_embedding_layers": False}},
            "adapts lm_head",
        ),
        ({"saving": {"safe_serialization": False}}, "adapter_model.bin.*save_pretrained"),
        ({"config": peft.IA3Config()}, "peft_type IA3"),
    ],
)
def test_what_plain_lora_cannot_reproduce_is_refused_before_any_weights_load(
    tiny_model_folder, tmp_path, options, message
):
    adapter = save_peft_adapter(tiny_model_folder, tmp_path, **options)
    with pytest.raises(ModelError, match=message):
        build_skeleton(tiny_config("llama"), torch.float32, adapter=adapter)


def test_the_advice_to_merge_gives_a_model_with_the_adapter_s_logits(tiny_model_folder, tmp_path):
    options = {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"]}
    model = peft_model(
        tiny_model_folder, save_peft_adapter(tiny_model_folder, tmp_path / "adapter", **options)
    )
    expected = logits_of(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(load(tmp_path / "merged").logits(), expected)


@pytest.mark.parametrize("other", [{"hidden_size": 64}, {"num_hidden_layers": 1}])
def test_an_adapter_of_another_base_is_refused_before_any_weights_load(tiny_model_folder, tmp_path, other):
    adapter = save_peft_adapter(tiny_model_folder, tmp_path)
    with pytest.raises(ModelError, match="Check the base that its config names"):
        build_skeleton(tiny_config("llama", **other), torch.float32, adapter=adapter)


def test_any_value_in_a_config_is_read_or_refused_with_a_message(tiny_model_folder, tmp_path):
    path = save_peft_adapter(tiny_model_folder, tmp_path) / "adapter_config.json"
    config = json.loads(path.read_text())
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("q_proj(*.", max_size=6)
    values = (
        scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.sampled_from(["q_proj", "("]), scalars)
    )
    read = [
        "r",
        "lora_alpha",
        "rank_pattern",
        "alpha_pattern",
        "trainable_token_indices",
        "init_lora_weights",
    ]

    @settings(derandomize=True, max_examples=200, deadline=None, database=None)
    @given(st.sampled_from([*read, "use_rslora", "task_type", "target_parameters"]), values)
    def check(key, value):
        path.write_text(json.dumps(config | {key: value}))
        with suppress(ModelError):
            assert Adapter.open(tmp_path).lora.rank == 4

    check()


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_on_the_hub_grades_as_it_does_in_peft(hub, tmp_path, family):
    scoring = {"auto_class": AutoModelForSequenceClassification, "task_type": "SEQ_CLS"}
    seeded_model(tiny_config(family, num_labels=1), scoring["auto_class"]).save_pretrained(
        base := tmp_path / "base"
    )
    tiny_tokenizer().save_pretrained(base)
    adapter = save_peft_adapter(base, tmp_path / "adapter", use_rslora=True, **scoring)
    hub.push(adapter, "org/judge")
    source = ModelSource(location=str(base), hub_adapter=ModelSource(location="org/judge"))
    grader = {"type": "reward_model", "model": "judge", "input": "{{sample.output_text}}"}

    (grade,) = parse_grader(grader, allow_python=False).grade(
        [Completion.of_text({}, "fine")], GradingContext({"judge": source}, "cpu")
    )

    tokens = torch.tensor([tiny_tokenizer().encode("fine")])
    assert grade.reward == pytest.approx(
        logits_of(peft_model(base, adapter, scoring["auto_class"]), tokens).item()
    )
    weights = adapter / "adapter_model.safetensors"
    save_file({key.replace(".0.", ".9."): each.clone() for key, each in load_file(weights).items()}, weights)
    misfit = GradingContext({"judge": ModelSource(location=str(base), adapter=adapter)}, "cpu")
    with pytest.raises(ModelError, match="which its base model does not have"):
        parse_grader(grader, allow_python=False).grade([Completion.of_text({}, "fine")], misfit)
    several = save_peft_adapter(
        base, tmp_path / "several", loading={"num_labels": 3, "ignore_mismatched_sizes": True}, **scoring
    )
    with pytest.raises(ModelError, match="several labels"):
        Adapter.open(several)


def test_of_the_hub_s_files_only_the_pinned_adapter_and_its_tokenizer_are_fetched(
    hub, tiny_model_folder, tmp_path
):
    first = save_peft_adapter(tiny_model_folder, tmp_path / "first")
    shutil.copytree(first, first / "checkpoint-5")
    (first / "training_args.bin").write_bytes(b"a pickle")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{# its own #}"
    tokenizer.save_pretrained(first)
    commit = hub.push(first, "org/adapter")
    hub.push(save_peft_adapter(tiny_model_folder, tmp_path / "later", r=2), "org/adapter")

    files = locate(
        ModelSource(location="org/model", hub_adapter=ModelSource(location="org/adapter", revision=commit))
    )

    assert [name for name in hub.downloaded if name.endswith((".safetensors", ".bin"))] == [
        "adapter_model.safetensors"
    ]
    assert files.load_tokenizer().chat_template == tokenizer.chat_template
    loaded = load_files(files, adapter=files.source.adapter)
    torch.testing.assert_close(loaded.logits(), logits_of(peft_model(tiny_model_folder, first)))


def test_a_pickle_on_the_hub_is_never_downloaded(hub, tiny_model_folder, tmp_path):
    adapter = save_peft_adapter(tiny_model_folder, tmp_path / "old", saving={"safe_serialization": False})
    hub.push(adapter, "org/old")
    with pytest.raises(ModelError, match="pickles are never read"):
        locate(ModelSource(location="org/model", hub_adapter=ModelSource(location="org/old")))
    assert hub.downloaded == ["adapter_config.json"]
