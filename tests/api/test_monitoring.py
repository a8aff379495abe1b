import json

from prometheus_client.parser import text_string_to_metric_families

from testkit.client import JOBS
from testkit.processes import wait_until


def records(process):
    return [json.loads(line) for line in process.log.read_text().splitlines() if line.startswith("{")]


def test_logs_carry_request_and_job_ids(client):
    response = client.http.post(JOBS, json=client.job_body())
    job_id = client.wait_for(response.json()["id"], "succeeded")["id"]
    request_id, service = response.headers["x-request-id"], client.service
    assert [
        record["status"] for record in records(service.api) if record.get("request_id") == request_id
    ] == [200]
    statuses = [
        record.get("status") for record in records(service.workers[0]) if record.get("job_id") == job_id
    ]
    assert statuses == ["running", "succeeded"]
    assert client.api_key not in service.api.log.read_text()


def test_prometheus_sees_jobs_workers_and_requests(client):
    client.wait_for(client.submit(script={"hold_at": 1}), "running", step=1)
    client.submit()
    families = text_string_to_metric_families(client.http.get("/metrics").text)
    found = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert found["megatune_jobs", "running"] == found["megatune_jobs", "queued"] == 1
    assert found["megatune_workers", "training"] == 1
    assert found["megatune_tokens_per_second",] == 100
    assert found["megatune_http_request_seconds_count", "create_job", "200"] >= 2


def test_a_running_job_shows_progress_and_time_left(client):
    job_id = client.submit(script={"pace": 0.05}, max_steps=100_000)
    finish = wait_until(lambda: client.job(job_id)["estimated_finish"], "an estimate")
    job = client.job(job_id)
    assert finish - job["started_at"] > 1000
    assert (job["progress"]["phase"], job["progress"]["total"], job["total_steps"]) == (
        "training",
        100_000,
        100_000,
    )
    assert job["worker_id"] == client.get("/v1/workers")["data"][0]["id"]
