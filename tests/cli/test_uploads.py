import time
from contextlib import closing

import pytest
from sqlalchemy import update

from megatune_cli import uploads
from megatune_cli.client import Client
from megatune_cli.job_file import JobFile, TrainingData
from megatune_cli.job_request import find_data, job_request
from megatune_core.db.tables import File
from testkit.client import chat_rows, jsonl

CONTENT = jsonl(chat_rows())


@pytest.fixture
def client(project, terminal):
    with closing(Client(project.url, project.api_key)) as client:
        yield client


def files_of(project):
    return project.get("/v1/files", purpose="fine-tune", order="asc")["data"]


def content_of(project, file_id):
    return project.http.get(f"/v1/files/{file_id}/content").content


@pytest.mark.parametrize("part_bytes", [100, 10**6])
def test_a_preview_s_file_expires_unless_a_job_takes_it(
    client, megatune, project, tmp_path, monkeypatch, part_bytes
):
    monkeypatch.setattr(uploads, "PART_BYTES", part_bytes)
    (tmp_path / "a.jsonl").write_bytes(CONTENT)
    job = JobFile(model="toy", training_files=[TrainingData("a.jsonl")])
    with job_request(client, job, find_data(job), keep=False):
        pass
    (previewed,) = files_of(project)
    assert previewed["expires_at"]

    megatune("train a.jsonl -m toy --batch-size 0", exits=2)
    assert files_of(project) == [previewed]

    (tmp_path / "a.jsonl").rename(tmp_path / "Renamed.JSONL")
    output = megatune("train Renamed.JSONL -m toy --max-steps 1 --json")
    assert output.json["training_file"] == previewed["id"]
    assert "Uploading" not in output.err
    assert files_of(project) == [previewed | {"expires_at": None}]


@pytest.mark.parametrize(
    "difference",
    [
        {"encoding": "latin-1"},
        {"filename": "a.txt"},
        {"expires_at": time.time() + 3600},
        {"status": "error"},
        {"purpose": "fine-tune-results"},
        {"sha256": None},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_the_same_bytes_go_up_again_if_they_would_not_serve_alike(
    client, project, toy_service, tmp_path, difference
):
    (tmp_path / "a.jsonl").write_bytes(CONTENT)
    earlier = project.upload(CONTENT)["id"]
    with uploads.uploaded_source(client, "a.jsonl") as file_id:
        assert file_id == earlier
    with toy_service.db.write() as session:
        session.execute(update(File).filter_by(id=earlier).values(difference))
    with uploads.uploaded_source(client, "a.jsonl") as file_id:
        assert file_id != earlier


def test_shards_go_up_one_by_one_and_held_out_ones_as_one_file(client, project, tmp_path):
    (tmp_path / "set").mkdir()
    names = ["train-0", "train-1", "dev-0", "dev-1", "test"]
    rows = {name: jsonl(chat_rows(count)) for count, name in enumerate(names, start=1)}
    for name, content in rows.items():
        (tmp_path / f"set/{name}.jsonl").write_bytes(content)

    job = JobFile(model="toy", training_files=[TrainingData("set", repeat=0.5)])
    with job_request(client, job, find_data(job), keep=True) as request:
        sent = [(content_of(project, entry["file"]), entry["repeat"]) for entry in request["training_files"]]
        assert sent == [(rows["train-0"], 0.5), (rows["train-1"], 0.5)]
        assert (
            content_of(project, request["validation_file"]).split() == (rows["dev-0"] + rows["dev-1"]).split()
        )
    with job_request(client, job, find_data(job), keep=True) as again:
        assert again == request
    with uploads.uploaded_source(client, "set") as file_id:
        assert content_of(project, file_id) == rows["test"]
