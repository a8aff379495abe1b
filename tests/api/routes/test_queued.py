"""Priorities, search, logs and sizes."""

from megatune_core.db.tables import Job
from megatune_core.jobs.scheduling.leases import Lease
from megatune_engine.reports import Saved
from megatune_worker.endings import ending_of
from testkit.client import CHECKPOINTS, EVALUATIONS, EXPORTS, JOBS, error_of
from testkit.processes import wait_until
from testkit.service import run_service
from tests.service_fixtures import HF_TOKEN


def test_higher_priorities_start_first_and_then_the_oldest(client_on_each):
    client = client_on_each
    running = client.submit(script={"hold_at": 1})
    client.wait_for(running, "running", step=1)
    body = client.job_body(max_steps=1)
    low, plain, high, later = (
        client.post(JOBS, body | extra)["id"] for extra in ({"priority": -1}, {}, *[{"priority": 5}] * 2)
    )
    order = [high, later, plain, low]
    assert [client.job(job_id)["queue_position"] for job_id in order] == [1, 2, 3, 4]
    assert [job["priority"] for job in client.get(JOBS)["data"]] == [5, 5, 0, -1, 0]

    client.post(f"{JOBS}/{running}/cancel")
    client.wait_for(low, "succeeded")

    def start(job_id):
        events = client.get(f"{JOBS}/{job_id}/events", limit=100)["data"]
        return next(
            int(event["id"].partition("-")[2]) for event in events if "Started on" in event["message"]
        )

    assert sorted(order, key=start) == order


def test_search_finds_a_job_by_its_name_model_or_id(client_on_each):
    client = client_on_each
    base = client.train(max_steps=1)
    body = client.job_body(base["fine_tuned_model"], script={"hold_at": 1})
    support, percent = (
        client.post(JOBS, body | {"suffix": suffix})["id"] for suffix in ("Support_v2", "100% é")
    )

    def found(text, **filters):
        return [job["id"] for job in client.get(JOBS, search=text, **filters)["data"]]

    assert found("support_V") == found("v2 toy") == found(support[-12:]) == [support]
    assert found("%") == found("é") == [percent]
    assert found(base["fine_tuned_model"]) == found("") == [percent, support, base["id"]]
    assert found("toy", status="succeeded") == [base["id"]]
    assert found("toy", limit=1, after=percent) == [support]
    assert found("s_pport") == found("'; --") == []


def test_the_log_has_each_attempts_output_and_no_secret(client, tmp_path):
    script = {"print": "The token is $HF_TOKEN.", "raise_at": 2, "release": str(tmp_path / "mended")}
    job_id = client.submit(script=script)
    client.wait_for(job_id, "failed")
    (tmp_path / "mended").touch()
    client.post(f"{JOBS}/{job_id}/resume")
    client.wait_for(job_id, "succeeded")
    first, second = client.log_of(job_id).split("--- Attempt ")[1:]
    assert "Traceback" in first
    assert first.endswith("RuntimeError: CUDA error: an illegal memory access was encountered\n")
    assert second.endswith("The token is ***.\n")
    assert HF_TOKEN not in first
    assert client.http.get(f"{JOBS}/{job_id}/log").headers["content-type"].startswith("text/plain")
    assert client.service.new_project().http.get(f"{JOBS}/{job_id}/log").status_code == 404


def test_a_long_log_keeps_its_last_whole_lines(client):
    job_id = client.submit(script={"print": "\n".join(f"line {n:0>990}" for n in range(100)), "raise_at": 1})
    client.wait_for(job_id, "failed")
    log = client.log_of(job_id)
    assert 60_000 < len(log) <= 2**16
    assert log.startswith("line ")
    assert "099\nTraceback" in log


def test_a_jobs_bytes_are_what_it_has_in_storage(client, tmp_path):
    job_id = client.submit(script={"hold_at": 3, "release": str(tmp_path / "go")}, checkpoint_interval=1)
    storage = client.service.settings.data_dir / "storage"

    def is_exact():
        job = client.job(job_id)
        results = [storage / "files" / each for each in job["result_files"]]
        try:
            paths = [*storage.glob(f"jobs/{job_id}/**/*"), *results]
            return job["bytes"] == sum(path.stat().st_size for path in paths if path.is_file()) > 0
        except FileNotFoundError:  # the worker is still deleting old checkpoints
            return False

    client.wait_for_message(job_id, "Saved step 3")
    wait_until(is_exact, "the size with a resumable state")
    (tmp_path / "go").touch()
    client.wait_for(job_id, "succeeded")
    wait_until(is_exact, "the size with the results")


def test_each_kind_is_found_only_under_its_own_routes(client):
    job = client.train(max_steps=1)
    checkpoint = client.checkpoints(job["id"])[0]
    export = client.post(f"/v1/fine_tuning/checkpoints/{checkpoint['id']}/exports", {"format": "merged"})
    assert (export["status"], export["checkpoint_id"], export["bytes"]) == ("succeeded", checkpoint["id"], 0)

    listed = [[each["id"] for each in client.get(path)["data"]] for path in (JOBS, EVALUATIONS, EXPORTS)]
    assert listed == [[job["id"]], [], [export["id"]]]
    for rest in ("", "/events", "/metrics", "/checkpoints", "/stream", "/log"):
        assert "No job has" in error_of(client.http.get(f"{JOBS}/{export['id']}{rest}"), 404)["message"]
    assert "No evaluation has" in error_of(client.http.delete(f"{EVALUATIONS}/{job['id']}"), 404)["message"]
    assert client.delete(f"{EXPORTS}/{export['id']}")["object"] == "fine_tuning.export"
    assert client.checkpoints(job["id"]) == [checkpoint]


def test_an_export_that_has_its_result_needs_its_source_no_more(tmp_path):
    with run_service(tmp_path, toy=True, allow_hub_push=True) as service:
        job = service.train(max_steps=1, lora={})
        service.workers[0].stop()
        body = {"format": "merged", "push_to_hub": {"repo": "me/model"}}
        path = f"{CHECKPOINTS}/{service.checkpoints(job['id'])[0]['id']}/exports"
        kept, lost = (service.post(path, body)["id"] for _ in range(2))
        for export_id in (kept, lost):
            with service.db.write() as session:
                export = session.get(Job, export_id)
                saved = Saved(1, tmp_path, (), "model", resumable=False, final=True, metrics={})
                lease = Lease(export_id, export.project, 1, 60, export.kind)
                ending_of(None, lease, saved, f"jobs/{export_id}/1-final").commit(session, export)
                export.status = "failed"
        service.delete(f"{JOBS}/{job['id']}")
        service.delete(f"{CHECKPOINTS}/{service.job(lost)['checkpoint_id']}")

        assert service.job(lost)["checkpoint_id"] is None
        assert "which was deleted" in error_of(service.http.post(f"{EXPORTS}/{lost}/resume"), 400)["message"]
        assert service.post(f"{EXPORTS}/{kept}/resume")["status"] == "queued"
        assert service.delete(f"{EXPORTS}/{kept}")["deleted"]


def test_exports_are_listed_by_the_job_that_trained_their_source(client_on_each):
    client, exports = client_on_each, {}
    for job_id in (client.train()["id"], client.train()["id"]):
        path = f"{CHECKPOINTS}/{client.checkpoints(job_id)[0]['id']}/exports"
        exports[job_id] = client.post(path, {"format": "merged"})
    for job_id, export in exports.items():
        assert export["fine_tuning_job_id"] == job_id
        assert client.get(EXPORTS, fine_tuning_job_id=job_id)["data"] == [export]
    assert client.get(EXPORTS, fine_tuning_job_id="ftjob-0")["data"] == []
