import pytest
import torch

from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.reports import Message, Progress
from megatune_engine.spec import Lora
from testkit.loaded_models import assert_same_bits, edit_json, load, store_tensors, stored_tensors
from testkit.tiny_models import save_tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
LORA = Lora(rank=4, alpha=6, target_modules=("q_proj", "down_proj"))


@pytest.fixture
def source(tmp_path):
    return save_tiny_model(tmp_path / "source")


@pytest.fixture
def trained(tiny_model_folder):
    return load(tiny_model_folder, lora=LORA).disturb()


@pytest.fixture
def adapter(tmp_path, trained):
    return trained.save(tmp_path / "step")


def test_progress_counts_every_byte(tiny_model_folder):
    reports = []
    load(tiny_model_folder, report=reports.append)
    total = sum(tensor.nbytes for tensor in stored_tensors(tiny_model_folder).values())
    assert reports[-1] == Progress("loading", total, total)


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ({}, f"lack {UP}, which its config calls for"),
        ({UP: torch.zeros(64, 1)}, rf"{UP} is \[64, 1\], but its config calls for \[64, 32\]"),
        ({UP: torch.zeros(64, 32, dtype=torch.int8)}, f"{UP} is quantized to torch.int8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(source, replacement, cause):
    store_tensors(
        source, {key: value for key, value in stored_tensors(source).items() if key != UP} | replacement
    )
    with pytest.raises(ModelError, match=cause):
        load(source)


@pytest.mark.parametrize("lost", ["experts.2.w1", "experts.2.w", "w3"])
def test_a_missing_expert_is_an_error(tmp_path, lost):
    source = save_tiny_model(tmp_path / "source", "mixtral")
    store_tensors(source, {key: value for key, value in stored_tensors(source).items() if lost not in key})
    with pytest.raises(ModelError, match=r"layers\.0\.mlp\.experts"):
        load(source)


def test_tensors_that_the_config_has_no_place_for_are_reported(source):
    edit_json(source / "config.json", num_hidden_layers=3)
    reports = []
    load(source, report=reports.append)
    (message,) = (report for report in reports if isinstance(report, Message))
    assert "9 of the model's tensors, such as model.layers.3." in message.text


def test_a_config_that_ties_what_the_files_keep_apart_is_refused(source):
    edit_json(source / "config.json", tie_word_embeddings=True)
    with pytest.raises(ModelError, match="two different values"):
        load(source)


def test_tied_embeddings_load_from_the_head_alone(tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen2")
    expected, tensors = load(source).logits(), stored_tensors(source)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    store_tensors(source, tensors)
    assert_same_bits(load(source).logits(), expected)


def test_a_truncated_file_is_named(source):
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        load(source)


@pytest.mark.parametrize("lora", [None, LORA], ids=["model", "adapter"])
def test_an_export_with_one_flipped_bit_is_not_loaded(tmp_path, tiny_model_folder, lora):
    exported = load(tiny_model_folder, lora=lora).save(tmp_path / "step")
    (path,) = exported.glob("*.safetensors")
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    with pytest.raises(ModelError, match="does not match its sum"):
        load(tiny_model_folder if lora else exported, adapter=exported if lora else None)


def test_the_seed_alone_decides_a_fresh_adapter_and_head(tiny_model_folder):
    first, again, other = (load(tiny_model_folder, lora=LORA, scalar_head=True, seed=s) for s in (1, 1, 2))
    assert_same_bits(first.state(), again.state())
    differing = {
        name for name in first.trainable if not torch.equal(first.store.read(name), other.store.read(name))
    }
    assert differing == {name for name in first.trainable if "lora_B" not in name}
    assert "score.weight" in differing


def test_a_language_model_is_not_given_a_random_head_to_grade_with(tiny_model_folder):
    with pytest.raises(ModelError, match="is not a reward model"):
        load(tiny_model_folder, scalar_head=True, frozen=True)


@pytest.mark.parametrize("lora", [None, LORA], ids=["model", "adapter"])
def test_a_reward_model_is_not_taken_for_a_language_model(tmp_path, lora):
    source = save_tiny_model(tmp_path / "source", "qwen2")  # tied, so that no tensor would be missed
    exported = load(source, lora=lora, scalar_head=True).save(tmp_path / "step")
    with pytest.raises(ModelError, match="This is a reward model"):
        load(source if lora else exported, adapter=exported if lora else None)


def test_an_adapter_goes_on_training_from_where_it_was(tiny_model_folder, trained, adapter):
    continued = load(tiny_model_folder, adapter=adapter, lora=Lora(rank=4, dropout=0.1))
    assert continued.trainable == trained.trainable
    assert continued.skeleton.lora.dropout == 0.1
    assert_same_bits(continued.logits(), trained.logits())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_without_lora_an_adapter_is_merged_and_every_weight_trains(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family)
    trained = load(source, lora=Lora(rank=4, alpha=6)).disturb()
    merged = load(source, adapter=trained.save(tmp_path / "step"))
    assert merged.trainable == load(source).trainable
    torch.testing.assert_close(merged.logits(), trained.logits())


@pytest.mark.parametrize(
    ("lora", "param"),
    [
        (Lora(rank=8), "lora.rank"),
        (Lora(rank=4, alpha=8), "lora.alpha"),
        (Lora(rank=4, target_modules=("q_proj",)), "lora.target_modules"),
        (Lora(rank=4, target_modules=("q_proj", "down_proj", "v_proj")), "lora.target_modules"),
    ],
)
def test_settings_that_contradict_an_adapter_are_refused(tiny_model_folder, adapter, lora, param):
    with pytest.raises(ConfigError, match="goes on training an adapter") as refusal:
        load(tiny_model_folder, adapter=adapter, lora=lora)
    assert refusal.value.param == param


@pytest.mark.parametrize("other", [{"num_hidden_layers": 2}, {"intermediate_size": 48}])
def test_an_adapter_of_another_model_is_refused(tmp_path, adapter, other):
    with pytest.raises(ModelError, match="adapter"):
        load(save_tiny_model(tmp_path / "other", **other), adapter=adapter)


def test_a_variant_of_lora_is_refused_by_name(tiny_model_folder, adapter):
    edit_json(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelError, match="use_dora"):
        load(tiny_model_folder, adapter=adapter)
