import signal

import pytest

from megatune_cli import uploads
from testkit.client import JOBS, chat_rows, jsonl


def test_train_shows_progress_and_downloads_into_the_folder_itself(megatune, project, data_file, tmp_path):
    output = megatune(f"train {data_file()} --model toy --max-steps 3 --suffix mine --output out/model")

    (job,) = project.get(JOBS)["data"]
    assert (job["status"], job["step"], job["suffix"]) == ("succeeded", 3, "mine")
    assert job["fine_tuned_model"] in output.out
    assert output.err.count("Loaded.") == 1
    assert "step 3/3, training loss 0.3" in output.err
    assert sorted(path.name for path in (tmp_path / "out/model").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


def test_the_closing_lines_name_the_best_checkpoint_unless_it_is_the_final_one(megatune, project, data_file):
    flags = "--model toy --max-steps 3 --set checkpoint_interval=1 -o out"
    assert "Best" not in megatune(f"train {data_file(valid_losses=[3, 2, 1])} {flags}").out

    shown = megatune(f"train {data_file(valid_losses=[3, 1, 2])} {flags}").out

    job = project.get(JOBS)["data"][0]
    best = f"{job['fine_tuned_model']}:ckpt-step-2"
    assert f"step 2, {best}" in shown
    assert f"megatune download {job['id']} --best" in shown
    assert best in megatune(f"train train.jsonl --model {job['id']}:best --max-steps 1").err


def test_a_large_file_goes_up_in_parts_and_arrives_whole(megatune, project, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 1000)
    content = jsonl(chat_rows(40))
    (tmp_path / "large.jsonl").write_bytes(content)

    job = megatune("train large.jsonl --model toy --json").json

    assert job["status"] == "succeeded"
    assert project.http.get(f"/v1/files/{job['training_file']}/content").content == content


@pytest.mark.parametrize("part_bytes", [100, 10**6])
@pytest.mark.parametrize(("flags", "encoding"), [("", "cp1250"), ("--encoding latin-1", "latin-1")])
def test_both_files_go_up_with_the_encoding_of_the_flag_or_the_job_file(
    megatune, project, data_file, tmp_path, monkeypatch, part_bytes, flags, encoding
):
    monkeypatch.setattr(uploads, "PART_BYTES", part_bytes)
    (tmp_path / "valid.jsonl").write_bytes(jsonl(chat_rows(2)))
    job = f"model: toy\ntraining_file: {data_file()}\nvalidation_file: valid.jsonl\nencoding: cp1250"
    (tmp_path / "job.yaml").write_text(job)

    megatune(f"train job.yaml --detach {flags}")

    assert [file["encoding"] for file in project.get("/v1/files")["data"]] == [encoding, encoding]


def test_a_failed_job_exits_with_1_and_its_cause_shown_as_plain_text(megatune, data_file):
    file = data_file(raise_at=1, say="[bold]:smile: \x1b[2J")
    output = megatune(f"train {file} --model toy --json", exits=1)

    assert output.json["status"] == "failed"
    assert "illegal memory access" in output.err.rpartition("Error:")[2]
    assert r"[bold]:smile: \x1b[2J" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.jsonl --model toy", "There is no file at missing.jsonl"),
        ("missing.yaml", "missing.yaml: No such file"),
        ("train.jsonl", "--model"),
        ("train.jsonl job.yaml --model toy", "job.yaml describes the whole job"),
        ("train.jsonl broken.jsonl --model toy", "line 2"),
        ("train.jsonl --model toy --validation train.jsonl --validation-split 0.1", "not both"),
        ("train.jsonl --model toy --keep-best", "keep_best needs a validation"),
        ("train.jsonl --model toy --chat-template missing.jinja", "missing.jinja: No such file"),
        ("train.jsonl --model ../toy", "There is no folder at ../toy"),
        ("train.jsonl --model toy --validation broken.jsonl", "line 2"),
        ("train.jsonl --model toy --encoding klingon", "'klingon' is not a text encoding"),
        ("train.jsonl --model toy --set epocs=2", "epocs"),
        ("train.jsonl --model toy --set beta", "equals sign"),
        ("train.jsonl --model toy --learning-rate nan", "learning_rate"),
        ("train.jsonl --model toy --batch-size 0", "batch_size"),
        ("train.jsonl --model toy --method reinforcement", "grader"),
        ("train.jsonl --model toy --output train.jsonl", "train.jsonl: File exists"),
        ("train.jsonl --model toy --output model --detach", "--detach"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(
    megatune, project, data_file, tmp_path, arguments, message
):
    data_file()
    (tmp_path / "broken.jsonl").write_bytes(jsonl(chat_rows(1)) + b"{oops\n")

    assert message in megatune(f"train {arguments}", exits=2).err
    assert project.get("/v1/files")["data"] == project.get(JOBS)["data"] == []


def test_ctrl_c_leaves_the_job_running(megatune, project, data_file, tmp_path):
    file = data_file(hold_at=1, release=str(tmp_path / "release"))
    with megatune.process(f"train {file} --model toy", prints="Loaded.") as command:
        assert command.stop(signal.SIGINT) == 130

    (job,) = project.get(JOBS)["data"]
    assert job["status"] == "running"
    assert f"megatune jobs watch {job['id']}" in command.log.read_text()
    assert "Traceback" not in command.log.read_text()
    (tmp_path / "release").touch()
    assert megatune(f"jobs watch {job['id']}").out.strip() == project.job(job["id"])["fine_tuned_model"]
