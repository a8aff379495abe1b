import json
import shutil
from itertools import pairwise

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import dynamic_module_utils

from megatune_engine.errors import CapacityError, ModelError
from megatune_engine.models.hub import locate
from megatune_engine.reports import Progress
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.system.machine import Machine
from megatune_engine.training.model_plan import plan_model
from testkit.loaded_models import assert_same_bits, edit_json, ignore, load, load_files, stored_tensors
from testkit.tiny_models import save_tiny_model, tiny_model
from tests.engine.models.local_hub import TOKEN

MODEL = ModelSource(location="org/model")

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_no_weights_are_downloaded_until_they_are_asked_for(hub, tiny_model_folder):
    files = locate(MODEL)
    assert (files.config.hidden_size, len(files.load_tokenizer())) == (32, 260)
    assert "model.safetensors" not in hub.downloaded

    reports = []
    assert_same_bits(stored_tensors(files.fetch_weights(reports.append)), stored_tensors(tiny_model_folder))
    size = (tiny_model_folder / "model.safetensors").stat().st_size
    assert reports[-1] == Progress("downloading", size, size)


@pytest.mark.parametrize("cuts", [0, 1])
def test_progress_keeps_coming_within_one_file_and_across_a_broken_connection(
    hub, monkeypatch, tiny_model_folder, cuts
):
    size = (tiny_model_folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", size // 20)
    files = locate(MODEL)
    hub.cuts = cuts
    reports = []
    assert_same_bits(stored_tensors(files.fetch_weights(reports.append)), stored_tensors(tiny_model_folder))
    assert hub.downloaded.count("model.safetensors") == 1 + cuts
    positions = [0, *(report.done for report in reports)]
    assert positions[-1] == size
    assert all(0 <= after - before <= size // 20 for before, after in pairwise(positions))


def test_weights_come_from_the_configs_revision_though_the_branch_moves_on(hub, tmp_path, tiny_model_folder):
    files = locate(MODEL)
    newer = hub.push(save_tiny_model(tmp_path / "newer", hidden_size=16))
    assert_same_bits(stored_tensors(files.fetch_weights(ignore)), stored_tensors(tiny_model_folder))
    assert (files.revision, locate(MODEL).revision) == (hub.first_commit, newer)
    assert locate(ModelSource(location="org/model", revision=files.revision)).config.hidden_size == 32


def test_only_the_shards_that_the_index_lists_are_downloaded(hub, folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    tiny_model().save_pretrained(folder, max_shard_size="100KB")
    hub.push(folder)
    locate(MODEL).fetch_weights(ignore)
    fetched = {name for name in hub.downloaded if name.endswith(".safetensors")}
    assert fetched == {path.name for path in folder.glob("model-*")}


def test_an_adapter_and_its_card_name_the_base_and_its_revision(hub, tmp_path):
    adapter = load_files(locate(MODEL), lora=Lora()).save(tmp_path / "step")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", hub.first_commit)
    card = huggingface_hub.ModelCard.load(adapter / "README.md")
    assert card.data.base_model == "org/model"
    assert card.text.count(f"org/model --revision {hub.first_commit}") == 2  # for each server
    assert "not on the Hugging Face hub" not in card.text


def test_offline_the_cache_serves_and_its_lack_is_named(hub, monkeypatch):
    weights = locate(MODEL).fetch_weights(ignore)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL).fetch_weights(ignore) == weights
    with pytest.raises(ModelError, match="cannot be reached, and org/other is not in its cache"):
        locate(ModelSource(location="org/other"))


def test_offline_weights_that_were_never_fetched_are_named(hub, monkeypatch):
    locate(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="cannot be reached, and org/model is not in its cache"):
        locate(MODEL).fetch_weights(ignore)


def test_a_gated_model_opens_with_a_token(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(ModelError, match=r"org/model is gated.*HF_TOKEN"):
        locate(MODEL)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert stored_tensors(locate(MODEL).fetch_weights(ignore))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (ModelSource(location="org/other"), "Hugging Face has no model org/other"),
        (ModelSource(location="org/model", revision="v9"), "has no revision v9"),
        (ModelSource(location="../mine"), "is not a Hugging Face model id"),
        (ModelSource(location="mine"), "Hugging Face has no model mine"),
    ],
)
def test_an_unknown_model_is_named_and_never_sought_in_the_working_directory(
    hub, folder, monkeypatch, source, cause
):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(ModelError, match=cause):
        locate(source)


def test_a_download_that_would_fill_the_disk_does_not_start(hub, monkeypatch):
    files = locate(MODEL)
    usage = shutil.disk_usage(files.folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CapacityError, match="HF_HOME"):
        files.fetch_weights(ignore)


def test_pickled_weights_are_refused_without_being_downloaded(hub, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.push(folder)
    with pytest.raises(ModelError, match=r"pytorch_model\.bin\. Only safetensors"):
        locate(MODEL)
    assert "pytorch_model.bin" not in hub.downloaded


def test_weights_that_are_named_like_a_tokenizers_file_are_not_downloaded(hub, folder):
    weights = {"vocab_head.safetensors", "tokenizer_embeddings.bin", "vocab.pt"}
    for name in weights:
        (folder / name).write_text(name)
    hub.push(folder)
    locate(MODEL).load_tokenizer()
    assert not weights & set(hub.downloaded)


def test_a_models_own_code_runs_only_when_it_is_allowed(
    hub, folder, tmp_path, monkeypatch, tiny_model_folder
):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", auto_map=auto_map)
    hub.push(folder)
    with pytest.raises(ModelError, match="MEGATUNE_TRUST_REMOTE_CODE"):
        locate(MODEL)
    assert "own.py" not in hub.downloaded

    loaded = load_files(
        locate(ModelSource(location="org/model", trust_remote_code=True)), trust_remote_code=True
    )
    assert type(loaded.skeleton.model).__name__ == "OwnModel"
    torch.testing.assert_close(loaded.logits(), load(tiny_model_folder).logits())
    assert (loaded.save(tmp_path / "step") / "own.py").read_text() == OWN_CODE


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config.json": None}, "mine has no config.json"),
        ({"config.json": None, "adapter_config.json": "{}"}, "mine is an adapter"),
        ({"config.json": "{"}, "config.json is not valid JSON"),
        ({"config.json": "[]"}, "does not hold a JSON object"),
        ({"config.json": '{"model_type": "novel"}'}, "of type novel, which transformers does not have"),
        ({"config.json": '{"model_type": "llama", "hidden_size": "wide"}'}, "config of mine .*hidden_size"),
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "mine has no tokenizer files"),
        ({"tokenizer.json": None}, "mine has no tokenizer files"),
        ({"tokenizer.json": "{}"}, "tokenizer of mine cannot be loaded"),
        ({"model.safetensors": None}, "mine has no weights"),
        (
            {"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "../other"}}'},
            r"mine lacks \.\./other",
        ),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause_and_without_its_path(folder, tmp_path, changes, cause):
    for name, text in changes.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(ModelError, match=cause) as refusal:
        load(folder).files.load_tokenizer()
    assert str(tmp_path) not in str(refusal.value)


@pytest.mark.real_model
def test_a_real_model_comes_back_bit_for_bit(tmp_path):
    files = locate(ModelSource(location="HuggingFaceTB/SmolLM2-135M-Instruct"))
    exported = load_files(files, torch.bfloat16, frozen=True).save(tmp_path / "step")
    before, after = stored_tensors(files.folder), stored_tensors(exported)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].view(torch.int16), after[key].view(torch.int16)) for key in before)


def test_a_plan_counts_the_download_until_it_is_done_and_always_for_another_machine(
    hub, tiny_model_folder, tmp_path
):
    def download(**where):
        return plan_model(MODEL, machine=Machine(None, 0, 10**11, 10**11, 2), **where)["disk"].get("download")

    size = (tiny_model_folder / "model.safetensors").stat().st_size
    assert download(folder=tmp_path) == download() == size
    assert "model.safetensors" not in hub.downloaded
    locate(MODEL).fetch_weights(ignore)
    assert (download(folder=tmp_path), download()) == (None, size)
