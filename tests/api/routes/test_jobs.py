import gzip
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatune_core.db.tables import Job
from megatune_core.jobs.checks.validation import QUICK_BYTES
from megatune_core.jobs.idempotency import RequestFingerprint
from testkit.client import JOBS, chat_rows, error_of, jsonl
from testkit.processes import wait_until
from testkit.service import run_service


def refusal(client, body):
    return error_of(client.http.post(JOBS, json=body), 400)


def test_a_model_is_never_a_path(client):
    folder = client.service.settings.models_dir / "toy"
    for name in (str(folder), "../models/toy", "./toy", "toy/..", "~/toy", "a/b/c", "", "ft:toy:none::0"):
        error = refusal(client, client.job_body(name))
        assert (error["param"], error["code"]) == ("model", "model_not_found")


def test_a_bad_line_is_named_by_the_file_and_by_a_job_that_uses_it(client):
    file = client.upload(jsonl(chat_rows(2)) + b'{"messages": [\n' + jsonl(chat_rows(2)))
    assert file["status"] == "error"
    assert "line 3" in file["status_details"].lower()
    assert "line 3" in refusal(client, {"model": "toy", "training_file": file["id"]})["message"].lower()


def test_a_field_that_the_grader_needs_is_missed_at_once(client):
    grader = {"type": "math_answer", "reference": "{{item.solution}}"}
    rows = [{"messages": [{"role": "user", "content": "1+1?"}], "answer": "2"}]
    message = refusal(client, client.job_body(rows=rows, method="reinforcement", grader=grader))["message"]
    assert "item.solution" in message
    assert "item.answer" in message


def test_a_teacher_is_found_as_a_model_is(client):
    pairs = [{"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}]
    scorer = client.train(rows=pairs, method="reward_model")["fine_tuned_model"]
    for teacher, cause in [(None, "teacher"), ("../toy", "../toy"), (scorer, "is a reward model")]:
        error = refusal(client, client.job_body(method="distillation", teacher=teacher))
        assert error["param"] == "method.distillation.teacher"
        assert cause in error["message"]


def test_an_environment_needs_the_operator_s_switch(client):
    grader = {"type": "math_answer", "reference": "2"}
    environment = {"source": "def call(name, arguments, item, state): ..."}
    error = refusal(client, client.job_body(method="reinforcement", grader=grader, environment=environment))
    assert error["param"] == "method.reinforcement.environment"
    assert "MEGATUNE_ALLOW_PYTHON_GRADERS" in error["message"]


def test_a_large_file_is_checked_after_its_request(client):
    rows = chat_rows(QUICK_BYTES // 10**5 + 1, padding="x" * 10**5)
    good, bad = client.upload(rows), client.upload(jsonl(rows) + b"{\n")
    assert good["status"] == bad["status"] == "uploaded"
    jobs = [
        client.post(JOBS, {"model": "toy", "training_file": good["id"], "method": {"type": kind}})
        for kind in ("supervised", "dpo")
    ]
    assert [job["status"] for job in jobs] == ["validating_files"] * 2

    client.wait_for(jobs[0]["id"], "succeeded")
    error = client.wait_for(jobs[1]["id"], "failed")["error"]
    assert (error["code"], error["param"]) == ("invalid_data", "training_file")
    details = wait_until(lambda: client.get(f"/v1/files/{bad['id']}")["status_details"], "the verdict")
    assert f"line {len(rows) + 1}" in details.lower()


def test_a_packed_file_is_never_unpacked_while_its_request_waits(client):
    file = client.upload(gzip.compress(jsonl(chat_rows())), "train.jsonl.gz")
    job = client.post(JOBS, {"model": "toy", "training_file": file["id"], "method": {"type": "dpo"}})
    assert (file["status"], job["status"]) == ("uploaded", "validating_files")
    assert "chosen" in client.wait_for(job["id"], "failed")["error"]["message"]


@pytest.mark.parametrize(
    ("given", "shown"), [({}, 1), ({"learning_rate_multiplier": 3}, 3), ({"learning_rate": 0.1}, "auto")]
)
def test_a_planned_job_shows_the_multiplier_in_force(client, given, shown):
    job = client.train(max_steps=1, **given)
    assert job["hyperparameters"]["learning_rate_multiplier"] == shown
    assert job["method"]["supervised"]["hyperparameters"]["learning_rate_multiplier"] == shown


def test_an_idempotency_key_makes_one_job_however_the_tries_race(client_on_each):
    body, headers = client_on_each.job_body(), {"Idempotency-Key": "nightly-7"}
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: client_on_each.post(JOBS, body, headers=headers)["id"], range(4)))
    assert len(ids) == 1
    reused = client_on_each.http.post(JOBS, json=body | {"seed": 2}, headers=headers)
    assert error_of(reused, 409)["code"] == "idempotency_key_reused"
    assert reused.headers["x-should-retry"] == "false"


def test_a_retry_makes_no_job_but_a_second_request_does(client):
    body = client.job_body(seed=None)
    first, second, retry = (
        client.post(JOBS, body, headers={"x-stainless-retry-count": n})["id"] for n in "001"
    )
    assert first != second == retry


def test_a_retry_is_not_mistaken_for_one_of_long_ago_and_is_found_by_a_slow_first_try(client):
    job_id = client.post(JOBS, client.job_body(), headers={"x-stainless-retry-count": "1"})["id"]
    with client.service.db.read() as session:
        job = session.get(Job, job_id)

        def earlier(seconds_later, **tried):
            arrival = job.created_at + seconds_later
            return RequestFingerprint(
                project=job.project, digest=job.request_digest, arrived_at=arrival, **tried
            ).earlier_job(session)

        assert earlier(30, retry_count=1, client_timeout=60) is job
        assert earlier(100, retry_count=1, client_timeout=60) is None
        assert earlier(-1) is job
        assert earlier(1) is None


def test_pausing_and_resuming_does_not_get_past_the_queue_s_limit(tmp_path):
    with run_service(tmp_path, toy=True, workers=0, max_queued_jobs=1) as service:
        first = service.submit()
        service.post(f"{JOBS}/{first}/pause")
        second = service.submit()
        assert error_of(service.http.post(f"{JOBS}/{first}/resume"), 429)["code"] == "queue_full"
        service.post(f"{JOBS}/{second}/cancel")
        assert service.post(f"{JOBS}/{first}/resume")["status"] == "queued"


def test_a_file_that_is_deleted_while_a_job_is_created_on_it_is_named(client_on_each, tmp_path):
    client = client_on_each
    body = client.job_body(script={"check_hangs": True, "release": str(tmp_path / "go")})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.http.post, JOBS, json=body)
        wait_until(lambda: list(client.service.settings.scratch_dir.glob("work-*")), "the check to begin")
        client.delete(f"/v1/files/{body['training_file']}")
        (tmp_path / "go").touch()
    assert error_of(answer.result(), 400)["param"] == "training_file"


def test_of_a_job_and_the_deletion_of_its_file_exactly_one_wins(client_on_each):
    client = client_on_each

    def delete(file_id, delay):
        time.sleep(delay)
        return client.http.delete(f"/v1/files/{file_id}")

    with ThreadPoolExecutor() as pool:
        for delay in range(0, 200, 10):
            body = client.job_body(script={"hold_at": 1})
            deletion = pool.submit(delete, body["training_file"], delay / 1000)
            statuses = client.http.post(JOBS, json=body).status_code, deletion.result().status_code
            assert statuses in [(200, 409), (400, 200)]


def test_a_slow_check_of_the_model_goes_on_after_its_request(tmp_path):
    hasty = "import megatune_core.jobs.checks.validation as checks; checks._QUICK_MODEL_SECONDS = 0.5"
    with run_service(tmp_path, toy=True, workers=0, api_setup=hasty) as service:
        job_id = service.submit(script={"check_hangs": True, "release": str(tmp_path / "go")})
        assert service.job(job_id)["status"] == "validating_files"
        assert service.post(f"{JOBS}/{job_id}/pause")["status"] == "paused"
        assert service.post(f"{JOBS}/{job_id}/resume")["status"] == "validating_files"
        (tmp_path / "go").touch()
        service.wait_for(job_id, "queued")
