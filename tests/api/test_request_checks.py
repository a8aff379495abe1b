import json
import socket

import httpx
import pytest

from megatune_api.request_checks import MAX_JSON_BYTES, MAX_JSON_DEPTH
from megatune_core import keys
from testkit.client import CHECKPOINTS, JOBS, Client, error_of
from testkit.service import run_service


def status_without_sending_the_body(client, path, size, key):
    address = httpx.URL(client.url)
    with socket.create_connection((address.host, address.port), timeout=60) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Length: {size}\r\n\r\n"
        connection.sendall(head.encode())
        return int(connection.recv(100).split()[1])


def test_every_route_but_health_wants_a_key(client):
    with httpx.Client(base_url=client.url, trust_env=False) as stranger:
        routes = [
            (method, path)
            for path, item in stranger.get("/openapi.json").json()["paths"].items()
            for method in item
        ]
        assert [route for route in routes if stranger.request(*route).status_code != 401] == [
            ("get", "/healthz")
        ]
        assert "MegaTune" in stranger.get("/").text


@pytest.mark.parametrize("path", ["/v1/files", JOBS])
def test_key_and_size_are_checked_before_the_body_is_read(client, path):
    assert status_without_sending_the_body(client, path, 1000, "wrong") == 401
    assert status_without_sending_the_body(client, path, 10**12, client.api_key) == 413


def test_a_revoked_key_stops_working_at_once(client):
    secret = keys.create_key(client.service.db, f"{client.project}-2", client.project)
    other = Client(client.url, secret)
    other.get(JOBS)
    keys.revoke_key(client.service.db, f"{client.project}-2")
    assert error_of(other.http.get(JOBS), 401)["code"] == "invalid_api_key"


def test_json_has_limits(client):
    endless = (b" " * 2**16 for _ in range(2 * MAX_JSON_BYTES // 2**16))
    assert str(MAX_JSON_BYTES) in error_of(client.http.post(JOBS, content=endless), 413)["message"]
    for depth in (MAX_JSON_DEPTH + 1, 100_000):
        assert "nest" in error_of(client.http.post(JOBS, content=b"[" * depth + b"]" * depth), 400)["message"]
    assert "line 1 column 2" in error_of(client.http.post(JOBS, content=b"{'a'}"), 400)["message"]


def test_a_413_is_an_error_object_that_states_the_limit(client):
    """Starlette's own is the plain text `Content Too Large`, which the SDK and the CLI cannot explain."""
    response = client.http.post(JOBS, content=b" " * (MAX_JSON_BYTES + 1))
    error = error_of(response, 413)
    assert (error["code"], error["message"]) == ("too_large", "A JSON body may have at most 1048576 bytes.")
    assert "x-request-id" in response.headers
    assert error_of(client.http.post(JOBS, content=b" " * MAX_JSON_BYTES), 400)


def test_json_is_read_whatever_curl_calls_it(client):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert client.post(JOBS, content=json.dumps(client.job_body()), headers=headers)["model"] == "toy"


def test_a_nul_in_the_url_never_reaches_the_database(client_on_each):
    for url in (f"{JOBS}/a%00", f"{JOBS}?after=%00"):
        assert "NUL" in error_of(client_on_each.http.get(url), 400)["message"]


def test_a_project_sees_nothing_of_another(client):
    job = client.train()
    (checkpoint,) = client.checkpoints(job["id"])
    held = client.wait_for(client.submit(script={"hold_at": 1}), "running")
    other = client.service.new_project()
    paths = [
        *(
            f"{JOBS}/{job['id']}{tail}"
            for tail in ("", "/events", "/metrics", "/samples", "/stream", "/checkpoints", "/request")
        ),
        *(
            f"{CHECKPOINTS}/{checkpoint['id']}{tail}"
            for tail in ("", "/files", "/files/config.json", "/archive")
        ),
        *(f"/v1/files/{job['training_file']}{tail}" for tail in ("", "/content", "/fields")),
        f"/v1/models/{job['fine_tuned_model']}",
    ]
    assert {client.http.get(path).status_code for path in paths} == {200}
    assert {other.http.get(path).status_code for path in paths} == {404}
    assert {other.http.delete(path).status_code for path in paths} == {404, 405}
    assert {
        other.http.post(f"{JOBS}/{held['id']}/{verb}").status_code for verb in ("cancel", "pause", "resume")
    } == {404}
    assert other.get(JOBS)["data"] == other.get("/v1/files")["data"] == []
    assert [model["id"] for model in other.get("/v1/models")["data"]] == ["toy"]
    assert [(w["status"], w["job_id"]) for w in other.get("/v1/workers")["data"]] == [("training", None)]
    for field, value in (("model", job["fine_tuned_model"]), ("training_file", job["training_file"])):
        assert error_of(other.http.post(JOBS, json=other.job_body() | {field: value}), 400)["param"] == field


def test_uploads_and_the_queue_have_limits(tmp_path):
    with run_service(tmp_path, toy=True, workers=0, max_upload_bytes=1000, max_queued_jobs=2) as service:
        form = {"data": {"purpose": "fine-tune"}}
        for size in (1001, 10**6):
            assert (
                "1000 bytes"
                in error_of(service.http.post("/v1/files", files={"file": bytes(size)}, **form), 413)[
                    "message"
                ]
            )
        request = service.http.build_request("POST", "/v1/files", files={"file": bytes(10**6)}, **form)
        of_unknown_size = {
            "content": iter([request.read()]),
            "headers": {"content-type": request.headers["content-type"]},
        }
        assert "1000 bytes" in error_of(service.http.post("/v1/files", **of_unknown_size), 413)["message"]

        jobs = [service.submit(), service.submit()]
        assert [service.job(job_id)["queue_position"] for job_id in jobs] == [1, 2]
        assert error_of(service.http.post(JOBS, json=service.job_body()), 429)["code"] == "queue_full"
        chat = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}]}
        assert error_of(service.http.post("/v1/chat/completions", json=chat), 503)["code"] == "no_worker"


def test_an_upload_that_the_disk_cannot_hold_is_refused_first(tmp_path):
    with run_service(tmp_path, toy=True, workers=0, max_upload_bytes=2**62) as service:
        assert status_without_sending_the_body(service, "/v1/files", 2**60, service.api_key) == 507
        body = {"bytes": 2**60, "filename": "a", "mime_type": "text/plain", "purpose": "fine-tune"}
        assert "too full" in error_of(service.http.post("/v1/uploads", json=body), 507)["message"]
