import io
import sys

from megatune_cli import client
from megatune_cli.display import console
from megatune_core.db.tables import Job
from testkit.client import JOBS


def test_jobs_are_paused_resumed_cancelled_and_deleted(megatune, project, data_file):
    assert "No jobs yet" in megatune("jobs list").err
    first = megatune(f"train {data_file(hold_at=2)} --model toy --detach").out.strip()
    project.wait_for(first, "running", step=2)
    second = megatune(f"train {data_file()} --model toy --detach --json").json["id"]

    waiting, running = megatune("jobs list").out.splitlines()[1:]
    assert waiting.split()[:2] == [second, "queued"]
    assert "number 1 in the queue" in waiting
    assert running.split()[:2] == [first, "running"]
    assert "step 2/5" in running

    assert megatune(f"jobs cancel {second}").out == f"{second} is cancelled.\n"
    assert "was cancelled" in megatune(f"jobs watch {second}", exits=4).err
    assert "has no checkpoint" in megatune(f"download {second}", exits=2).err

    megatune(f"jobs pause {first}")
    assert f"megatune jobs resume {first}" in megatune(f"jobs watch {first}", exits=4).err
    shown = megatune(f"jobs show {first}").out
    for expected in (
        "paused",
        "batch_size=4",
        "training loss 0.5",
        project.checkpoints(first)[0]["id"],
        "Loaded.",
    ):
        assert expected in shown

    assert megatune(f"jobs resume {first} --json").json["status"] in ("queued", "running")
    megatune(f"jobs cancel {first}")
    assert megatune(f"jobs delete {second} --json").json["deleted"]
    assert [job["id"] for job in project.get(JOBS)["data"]] == [first]
    assert second in megatune(f"jobs show {second}", exits=2).err
    assert "not an id" in megatune("jobs show ''", exits=2).err


def test_a_list_crosses_pages_and_stops_at_its_limit(megatune, project, monkeypatch):
    monkeypatch.setattr(client, "_PAGE_SIZE", 2)
    body = project.job_body(script={"hold_at": 1})
    ids = [project.post(JOBS, body)["id"] for _ in range(4)][::-1]
    for job_id in ids:
        project.post(f"{JOBS}/{job_id}/cancel")

    assert [job["id"] for job in megatune("jobs list --limit 3 --json").json] == ids[:3]


def test_text_that_the_locale_lacks_is_spelled_out(megatune, project, monkeypatch):
    job_id = project.wait_for(project.submit(script={"say": "Café"}), "succeeded")["id"]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    megatune(f"jobs show {job_id}")
    assert rb"Caf\xe9" in shown.getvalue()


def test_delete_asks_at_a_terminal_whatever_the_output(megatune, project, monkeypatch):
    job_id = project.train(max_steps=1)["id"]
    monkeypatch.setattr(sys, "stdin", keyboard := io.StringIO("n\n"))
    monkeypatch.setattr(keyboard, "isatty", lambda: True)
    assert "Delete" in megatune(f"jobs delete {job_id} --json", exits=1).err
    assert project.job(job_id)["status"] == "succeeded"


def test_the_list_shows_losses_and_is_searched_and_the_log_is_printed(megatune, project):
    job = project.train(script={"print": "Hello \x1b[2J"})
    other = project.train(max_steps=1)
    (line,) = megatune(f"jobs list --search {job['id'][-10:]}").out.splitlines()[1:]
    assert f"{job['latest_metrics']['train_loss']:.3f} (0.500)" in line
    assert f"{job['bytes'] / 1000:.1f} kB" in line
    assert "No job matches" in megatune("jobs list --search nothing").err
    assert megatune(f"jobs log {job['id']}").out.endswith("Hello \\x1b[2J\n")
    assert "Hello" not in megatune(f"jobs log {other['id']} --json").json["log"]


def test_the_list_breaks_no_word_at_80_columns(megatune, project, monkeypatch):
    job = project.wait_for(project.post(JOBS, project.job_body() | {"suffix": "support"})["id"], "succeeded")
    monkeypatch.setattr(console.out, "width", 80)
    assert {job["id"], "PROGRESS", "succeeded", "support", "5/5", "(0.500)"} <= set(
        megatune("jobs list").out.split()
    )


def test_the_best_checkpoint_is_marked_and_downloaded(megatune, project):
    job = project.train(script={"valid_losses": [2, 1, 3]}, max_steps=3, checkpoint_interval=1)
    best = project.checkpoints(job["id"])[1]["id"]
    assert "2 (best)" in megatune(f"jobs show {job['id']}").out
    for name in (f"{job['id']} --best", f"{job['id']}:best", f"{job['fine_tuned_model']} --best"):
        assert megatune(f"download {name} --json").json["checkpoint_id"] == best
    assert "--keep-best" in megatune(f"download {project.train(max_steps=1)['id']} --best", exits=2).err


def test_a_job_shows_its_request_its_running_time_and_its_exports(megatune, project, toy_service):
    body = project.job_body(max_steps=1)
    job_id = project.wait_for(project.post(JOBS, body)["id"], "succeeded")["id"]
    assert megatune(f"jobs show {job_id} --request").json == body

    with toy_service.db.write() as session:
        job = session.get(Job, job_id)
        assert job.running_seconds > 0
        job.running_seconds = 124.7
    assert project.job(job_id)["running_seconds"] == 125
    assert "Ran for 2m 5s" in " ".join(megatune(f"jobs show {job_id}").out.split())

    export_id = megatune(f"export {job_id} --format merged --detach").out.strip()
    assert [each["id"] for each in megatune(f"exports list --job {job_id} --json").json] == [export_id]
    assert f"Trained by {job_id}" in " ".join(megatune(f"exports show {export_id}").out.split())
    assert "ftjob-other has no exports" in megatune("exports list --job ftjob-other").err
