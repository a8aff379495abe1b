import errno
import hashlib
import json
import os
import shutil
import subprocess

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

from megatune_engine.checkpoints.saving import checkpoint_bytes
from megatune_engine.errors import CheckpointError
from megatune_engine.spec import Lora
from testkit.loaded_models import edit_json, load, stored_tensors
from testkit.tiny_models import CHAT_TEMPLATE, save_tiny_model


@pytest.fixture(scope="module")
def loaded(tiny_model_folder):
    return load(tiny_model_folder)


def test_every_file_is_listed_with_its_size_and_sum(tmp_path, loaded):
    model = loaded.save(tmp_path / "step", progress={})
    contents = {path.name: path.read_bytes() for path in model.iterdir()}
    expected = {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items()}
    assert {file.name: (file.bytes, file.sha256) for file in loaded.saved} == expected
    checked = subprocess.run(
        ["sha256sum", "--check", "SHA256SUMS"], cwd=model, capture_output=True, check=True
    )
    assert checked.stdout.count(b": OK") == len(contents) - 1


def test_the_export_holds_the_tokenizer_and_a_card(tmp_path, loaded):
    model = loaded.save(tmp_path / "step")
    assert AutoTokenizer.from_pretrained(model).chat_template == CHAT_TEMPLATE
    card = ModelCard.load(model / "README.md")
    assert card.data.tags == ["megatune", "supervised"]
    for row in ("Base model | `tiny`", "ab" * 32, "Step | `3`", "train_loss | `1.25`", "rate | `1e-05`"):
        assert row in card.text
    assert "beta" not in card.text
    assert not (model.parent / "state").exists()


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
def test_no_path_and_no_token_is_in_what_users_download(tmp_path, monkeypatch, lora):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    source = save_tiny_model(tmp_path / "source")
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "name_or_path")):
        edit_json(source / name, **{key: str(source)})
    for path in load(source, lora=lora).save(tmp_path / "step").iterdir():
        assert str(tmp_path).encode() not in path.read_bytes(), path.name
        assert b"hf_secret" not in path.read_bytes(), path.name


def test_progress_is_reported_up_to_the_last_byte(tmp_path, loaded):
    reports = []
    loaded.save(tmp_path / "step", progress={}, report=reports.append)
    done = [report.done for report in reports if report.phase == "saving"]
    assert done == sorted(done)
    assert done[-1] == reports[-1].total == 4 * 4 * loaded.skeleton.model.num_parameters()


def test_nothing_is_in_place_until_all_of_it_is(tmp_path, loaded):
    seen = []
    loaded.save(tmp_path / "step", progress={}, report=lambda _: seen.append((tmp_path / "step").exists()))
    assert seen
    assert not any(seen)
    assert list(tmp_path.iterdir()) == [tmp_path / "step"]


def test_too_little_disk_is_refused_before_anything_is_written(tmp_path, loaded, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CheckpointError, match=r"it needs 67\.\d MB, and 10\.0 MB is free"):
        loaded.save(tmp_path / "step", report=pytest.fail)
    assert not any(tmp_path.iterdir())


def test_a_disk_that_fills_up_meanwhile_is_named_and_nothing_is_left(tmp_path, loaded, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(CheckpointError, match="No space left on device"):
        loaded.save(tmp_path / "step", progress={})
    assert not any(tmp_path.iterdir())


def test_what_a_killed_save_left_behind_is_not_published(tmp_path, loaded):
    (leftover := tmp_path / ".step.partial" / "model").mkdir(parents=True)
    (leftover / "model-00009-of-00009.safetensors").touch()
    assert len(list(loaded.save(tmp_path / "step").glob("*.safetensors"))) == 1


def test_a_checkpoint_is_never_overwritten(tmp_path, loaded):
    loaded.save(tmp_path / "step", progress={"step": 1})
    with pytest.raises(CheckpointError, match="cannot be written"):
        loaded.save(tmp_path / "step", progress={"step": 2})
    assert json.loads((tmp_path / "step/state/progress.json").read_text()) == {"step": 1}


@pytest.mark.parametrize("layout", ["full", "lean", "compact"])
@pytest.mark.parametrize(("lora", "merge"), [(None, False), (Lora(), False), (Lora(), True)])
def test_the_planner_knows_a_checkpoints_size(tmp_path, tiny_model_folder, layout, lora, merge):
    loaded = load(tiny_model_folder, torch.bfloat16, layout=layout, lora=lora)
    folder = loaded.save(tmp_path / "step", progress={}, merge=merge).parent
    predicted = checkpoint_bytes(loaded.skeleton, layout, merge=merge)
    for part, size in (("model", predicted.model), ("state", predicted.state)):
        assert sum(tensor.nbytes for tensor in stored_tensors(folder / part).values()) == size
