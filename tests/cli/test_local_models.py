import json
from pathlib import Path

import pytest
from sqlalchemy import update

from megatune_core.db.tables import Checkpoint, Job
from megatune_core.models import lookup
from testkit.client import JOBS, error_of


@pytest.fixture
def megatune(megatune, toy_service):
    """On the service's own machine."""
    megatune.set(MEGATUNE_DATA_DIR=toy_service.settings.data_dir)
    return megatune


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def train(megatune, arguments, exits=0):
    return megatune(f"train {arguments} --max-steps 1 --json", exits=exits)


def test_a_folder_is_linked_once_and_for_its_project_alone(megatune, project, toy_service, data_file, folder):
    job = train(megatune, f"{data_file()} -m './my model'").json
    name = job["model"]

    assert job["fine_tuned_model"].startswith("ft:my-model:")
    assert train(megatune, f"train.jsonl -m '{folder}/'").json["model"] == name
    assert [link.readlink() for link in toy_service.settings.data_dir.glob(f"*/*/{name}")] == [folder]
    assert name in [model["id"] for model in project.get("/v1/models")["data"]]

    other = toy_service.new_project()
    assert [model["id"] for model in other.get("/v1/models")["data"]] == ["toy"]
    assert error_of(other.http.get(f"/v1/models/{name}"), 404)
    assert "has no folder named" in error_of(other.http.post(JOBS, json=other.job_body(name)), 400)["message"]

    folder.rename(folder.with_name("moved"))
    assert "moved, deleted or emptied" in train(megatune, f"train.jsonl -m {name}", exits=2).err
    assert name not in [model["id"] for model in project.get("/v1/models")["data"]]


def test_a_checkpoint_of_an_adapter_s_folder_needs_only_the_base(
    megatune, project, toy_service, data_file, tmp_path
):
    (adapter := tmp_path / "jobs/tuned").mkdir(parents=True)
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "toy"}))
    (tmp_path / "jobs/job.yaml").write_text(f"model: ./tuned\ntraining_file: ../{data_file()}")

    job = train(megatune, "jobs/job.yaml --lora-rank 4").json

    with toy_service.db.read() as session:
        row = session.get_one(Job, job["id"])
        started = lookup.source_of(lookup.ModelRef(**row.recipe["model"]), toy_service.settings, Path)
        made = lookup.resolve(session, toy_service.settings, row.project, job["fine_tuned_model"])
    assert (started.name, started.adapter.resolve()) == ("toy", adapter)
    assert (made.weights, made.checkpoint_ids) == ("toy", [project.checkpoints(job["id"])[0]["id"]])


@pytest.mark.parametrize("has_data_folder", [False, True])
def test_a_service_elsewhere_is_not_sent_the_path(
    megatune, project, data_file, folder, tmp_path, has_data_folder
):
    megatune.set(MEGATUNE_DATA_DIR=tmp_path if has_data_folder else tmp_path / "none")
    said = train(megatune, f"{data_file()} -m '{folder}'", exits=2).err
    assert "does not use this machine's data folder" in said
    assert not (tmp_path / "none").exists()
    assert not list(tmp_path.rglob("local:*"))
    assert project.get("/v1/files")["data"] == []


def test_what_is_no_model_s_folder_is_refused_and_a_bare_name_stays_a_name(megatune, data_file, folder):
    assert "holds no model" in train(megatune, f"{data_file()} -m .", exits=2).err
    folder.rename(folder.with_name("toy"))
    output = train(megatune, "train.jsonl -m toy")
    assert output.json["model"] == "toy"
    assert "For the folder, write ./toy" in output.err


def test_a_gguf_export_is_not_a_model(megatune, project, toy_service, data_file):
    job = project.train(max_steps=1)
    with toy_service.db.write() as session:
        session.execute(update(Checkpoint).filter_by(job_id=job["id"]).values(kind="gguf"))

    assert "is a GGUF export" in train(megatune, f"{data_file()} -m {job['fine_tuned_model']}", exits=2).err
    assert [model["id"] for model in project.get("/v1/models")["data"]] == ["toy"]


def test_an_adapter_is_not_put_on_other_weights_that_have_come_into_its_bases_folder(
    megatune, data_file, folder
):
    (weights := folder / "model.safetensors").write_bytes(b"first" * 10**5)
    job = train(megatune, f"{data_file()} -m './my model' --lora-rank 2").json
    weights.write_bytes(b"other" * 10**5)
    again = f"train.jsonl -m {job['fine_tuned_model']}"
    assert "weights have been replaced" in train(megatune, again, exits=2).err
    assert train(megatune, "train.jsonl -m './my model'").json["model"] != job["model"]
    weights.write_bytes(b"first" * 10**5)
    assert train(megatune, again).json["status"] == "succeeded"
