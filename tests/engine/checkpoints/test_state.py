import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.checkpoints import shards, state
from megatune_engine.checkpoints.loading import load_weights
from megatune_engine.checkpoints.state import open_state
from megatune_engine.errors import CheckpointError
from megatune_engine.spec import Lora
from megatune_engine.store.host_store import HostStore
from testkit.loaded_models import assert_same_bits, ignore, load
from testkit.tiny_models import save_tiny_model

PROGRESS = {"step": 7, "position": [1, 40], "note": "naïve"}


@pytest.fixture(scope="module")
def trained(tiny_model_folder):
    return load(tiny_model_folder, lora=Lora(rank=1, target_modules=("q_proj",))).disturb()


@pytest.fixture(scope="module")
def intact(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("job")
    (scores := folder / "scores").write_bytes(b"reference scores")
    return trained.save(folder / "step", progress=PROGRESS, attachments={"scores.bin": scores}).parent


@pytest.fixture
def folder(tmp_path, intact):
    return shutil.copytree(intact, tmp_path / "step")


@pytest.mark.parametrize("layout", ["full", "lean", "compact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora", [None, Lora(rank=2)], ids=["full", "lora"])
def test_a_restored_store_is_the_saved_one_bit_for_bit(tmp_path, monkeypatch, layout, dtype, lora):
    monkeypatch.setattr(shards, "SHARD_BYTES", 200_000)
    monkeypatch.setattr(shards, "PIECE_BYTES", 600)  # so that pieces end within rows
    monkeypatch.setattr(state, "PIECE_BYTES", 1000)
    source = save_tiny_model(tmp_path / "source", "deepseek_v3", num_hidden_layers=2)
    saved = load(source, dtype, layout=layout, lora=lora).disturb()
    saved.save(tmp_path / "step", progress=PROGRESS)

    store = HostStore(saved.skeleton, layout)
    load_weights(saved.files, saved.skeleton, store, seed=9, report=ignore)
    open_state(tmp_path / "step").restore(store, ignore)
    for restored, original in zip(store.arrays.values(), saved.store.arrays.values(), strict=True):
        assert_same_bits(restored.present, original.present)


def test_saving_the_state_never_makes_more_than_a_piece_of_a_tensor(monkeypatch, tiny_model_folder):
    monkeypatch.setattr(shards, "PIECE_BYTES", 600)
    store = load(tiny_model_folder, torch.bfloat16, layout="lean").store
    (shard,) = state.state_shards(store)
    stored = {array.data_ptr() for arrays in store.arrays.values() for array in arrays.present.values()}
    storages = [piece.untyped_storage() for group in shard.groups for _, piece in group.pieces()]
    made = [storage.nbytes() for storage in storages if storage.data_ptr() not in stored]
    assert max(made) == shard.peak_bytes == 600
    assert sum(made) == shard.bytes / 2  # the joined weights, and no copy of the moments


def test_progress_and_attachments_come_back_with_the_state_alone(folder):
    shutil.rmtree(folder / "model")
    checkpoint = open_state(folder)
    assert checkpoint.progress == PROGRESS
    attached = {name: path.read_bytes() for name, path in checkpoint.attachments.items()}
    assert attached == {"scores.bin": b"reference scores"}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    name=st.sampled_from(["manifest.json", "progress.json", "tensors.safetensors", "attachments/scores.bin"]),
    place=st.floats(0, 1, exclude_max=True),
    flip=st.sampled_from([1, 2, 4, 8, 16, 32, 64, 128, "cut", "delete"]),
)
def test_a_damaged_state_is_always_refused_as_damaged(intact, trained, name, place, flip):
    path = intact / "state" / name
    original = path.read_bytes()
    data, index = bytearray(original), int(place * (len(original) - 1))
    if flip == "cut":
        del data[index:]
    elif flip != "delete":
        data[index] ^= flip
    path.write_bytes(data)
    if flip == "delete":
        path.unlink()

    refusal = None
    try:
        open_state(intact).restore(HostStore(trained.skeleton), ignore)
    except CheckpointError as error:
        refusal = str(error)
    finally:
        path.write_bytes(original)

    if refusal is None:
        assert json.loads(data) == json.loads(original)  # nothing but the manifest's white space
        assert name == "manifest.json"
    else:
        assert "is damaged" in refusal or (name == "manifest.json" and "format version" in refusal)


def test_a_restore_reads_each_byte_once(tmp_path, tiny_model_folder):
    saved, reports, process = load(tiny_model_folder), [], psutil.Process()
    saved.save(tmp_path / "step", progress=PROGRESS)
    checkpoint = open_state(tmp_path / "step")
    size, read_before = sum(shard.bytes for shard in checkpoint.shards), process.io_counters().read_chars
    checkpoint.restore(saved.store, reports.append)
    assert size <= process.io_counters().read_chars - read_before < 1.5 * size
    assert reports[-1].done == reports[-1].total == size


def test_a_newer_format_is_refused_by_name(folder):
    (folder / "state/manifest.json").write_text('{"version": 3}')
    with pytest.raises(CheckpointError, match="format version 3, and this release reads up to 2"):
        open_state(folder)


def test_a_model_without_its_state_cannot_be_resumed(folder):
    shutil.rmtree(folder / "state")
    with pytest.raises(CheckpointError, match="holds no optimizer state"):
        open_state(folder)


@pytest.mark.parametrize(
    "lora",
    [Lora(rank=2, target_modules=("q_proj",)), Lora(rank=1, target_modules=("q_proj", "v_proj")), None],
    ids=["other shapes", "more tensors", "other tensors"],
)
def test_another_models_state_is_refused(intact, tiny_model_folder, lora):
    with pytest.raises(CheckpointError, match="belongs to another model"):
        open_state(intact).restore(load(tiny_model_folder, lora=lora).store, ignore)


def test_state_is_not_rounded_to_fit_a_smaller_layout(intact, trained):
    with pytest.raises(CheckpointError, match="more exactly than"):
        open_state(intact).restore(HostStore(trained.skeleton, "lean"), ignore)


def test_a_checkpoint_of_format_1_still_opens(tiny_model_folder):
    """The folder was written by the first release. Never write it again: add one for each new layout of files."""
    resumed = load(tiny_model_folder, lora=Lora(rank=1, target_modules=("0.self_attn.k_proj",)))
    checkpoint = open_state(Path(__file__).parent / "format_1")
    checkpoint.restore(resumed.store, ignore)
    assert checkpoint.progress == {"step": 7}
    assert checkpoint.attachments["scores.bin"].read_bytes() == b"reference scores"
    assert len(resumed.state()) == 6
    for (_, part), tensor in resumed.state().items():
        start = {"weight": 1, "mean": 2, "variance": 3}[part]
        assert torch.equal(tensor.flatten(), start + torch.arange(tensor.numel()) / 64)
