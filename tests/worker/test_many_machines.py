"""Workers that share only PostgreSQL, Redis and S3: each has a data folder of its own."""

import io
import signal
import tarfile
from pathlib import Path

import pytest

from megatune_core.db.tables import Job
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.jobs.recipes import TrainingRecipe
from megatune_core.service import Service
from testkit.client import CHECKPOINTS, JOBS
from testkit.processes import wait_until
from testkit.servers import run_redis, run_s3
from testkit.service import run_service


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgresql):
    folder = tmp_path_factory.mktemp("cluster")
    with run_redis(folder) as redis, run_s3(folder) as s3:
        shared = {"database_url": postgresql.new_database(), "broker_url": redis.url, "storage_url": s3.url}
        with run_service(folder, toy=True, workers=0, environment=s3.environment, **shared) as service:
            service.s3 = s3
            service.add_worker(MEGATUNE_DATA_DIR=str(folder / "small"))
            service.add_worker(MEGATUNE_DATA_DIR=str(folder / "large"), LARGE_GPU="yes")
            yield service


@pytest.fixture(autouse=True)
def both_workers_up(cluster):
    for worker in cluster.workers:
        if not worker.is_running:
            worker.start()
    wait_until(lambda: len(cluster.get("/v1/workers")["data"]) == 2, "both workers")


def worker_of(cluster, job):
    return next(worker for worker in cluster.workers if job["worker_id"] in worker.log.read_text())


def test_a_job_resumes_on_another_machine(cluster, tmp_path):
    job_id = cluster.submit(script={"hold_at": 3, "release": str(tmp_path / "go")})
    first = cluster.wait_for(job_id, "running", step=3)
    worker_of(cluster, first).stop(signal.SIGTERM)
    (tmp_path / "go").touch()
    cluster.wait_for(job_id, "succeeded")
    assert "Resuming from step 3." in cluster.messages(job_id)
    assert cluster.outcome(job_id) == cluster.outcome(cluster.train()["id"])
    assert not list(cluster.folder.glob("*/storage"))


def test_a_job_goes_to_the_worker_that_it_fits(cluster):
    blocker = cluster.wait_for(cluster.submit(script={"hold_at": 1, "needs": "LARGE_GPU"}), "running", step=1)
    assert worker_of(cluster, blocker) is cluster.workers[1]
    large = cluster.submit(script={"needs": "LARGE_GPU"})
    cluster.train()  # the small worker passes over the large job, and is not stuck behind it
    assert "Too large for" in cluster.messages(large)
    assert cluster.job(large)["queue_position"] == 1
    cluster.post(f"{JOBS}/{blocker['id']}/cancel")
    cluster.wait_for(large, "succeeded")


def test_a_job_that_fits_nowhere_fails_with_the_reason(cluster):
    error = cluster.wait_for(cluster.submit(script={"needs": "HUGE_GPU"}), "failed")["error"]
    assert (error["code"], error["message"]) == ("insufficient_capacity", "The job needs HUGE_GPU.")


def test_models_in_s3_are_downloaded_built_on_and_deleted(cluster):
    base = cluster.train()
    archive = f"{CHECKPOINTS}/{cluster.checkpoints(base['id'])[0]['id']}/archive"
    whole = cluster.http.get(archive).content
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        assert tar.getnames() == ["config.json", "model.safetensors"]
    assert cluster.http.get(archive, headers={"range": "bytes=2000-3000"}).content == whole[2000:3001]
    assert cluster.train(base["fine_tuned_model"])["model"] == base["fine_tuned_model"]

    folder = f"{cluster.s3.url}/jobs/{base['id']}"
    assert len(cluster.s3.files.glob(f"{folder}/**/*.*")) == 2
    cluster.delete(f"{JOBS}/{base['id']}")
    assert cluster.s3.files.glob(f"{folder}/**/*.*") == []


def test_a_preview_fetches_no_weights(cluster, monkeypatch):
    job_id = cluster.submit(cluster.train()["fine_tuned_model"])
    for name, value in (cluster.s3.environment | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    service = Service(cluster.settings)
    with service.db.read() as session, service.scratch() as folder:
        spec = TrainingRecipe.from_json(session.get(Job, job_id).recipe).spec(
            Fetcher(service, folder, weights=False)
        )
        assert [path.name for path in Path(spec.model.location).iterdir()] == ["config.json"]


def test_two_workers_on_one_host_each_plan_for_half_of_it(cluster):
    listed = cluster.get("/v1/workers")["data"]
    events = cluster.get(f"{JOBS}/{cluster.train()['id']}/events", limit=100)["data"]
    (limits,) = [event["data"] for event in events if event["message"] == "Limited."]
    assert limits["host_bytes"] == pytest.approx(max(worker["host_bytes"] for worker in listed) / 2, rel=0.05)
    assert limits["cores"] == max(1, listed[0]["cores"] // 2)
    assert any(event["message"].startswith("2 workers share this host") for event in events)
