"""Through OpenAI's own SDK."""

import signal

import openai
import pytest
from sqlalchemy import update

from megatune_core.db.integration_tables import Webhook
from megatune_core.processes.redaction import redact
from testkit.client import JOBS, error_of
from testkit.processes import wait_until
from testkit.receivers import hang, run_receiver
from testkit.service import run_service

ENDPOINTS = "/v1/webhook_endpoints"
SUCCEEDED, FAILED, CANCELLED = EVENTS = [
    f"fine_tuning.job.{end}" for end in ("succeeded", "failed", "cancelled")
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("webhooks"), toy=True, webhook_hosts="127.0.0.1") as service:
        yield service


@pytest.fixture
def project(service):
    return service.new_project()


@pytest.fixture
def webhooks(project):
    with project.openai() as sdk:
        yield sdk.webhooks


@pytest.fixture
def receiver():
    with run_receiver() as receiver:
        yield receiver


@pytest.fixture
def endpoint(webhooks, receiver):
    return webhooks.create(name="Pager", url=receiver.url, event_types=EVENTS)


def checked(reply):
    """The SDK builds its objects without validating them."""
    return type(reply).model_validate(reply.to_dict(), strict=True)


def test_each_end_of_a_job_arrives_signed(service, project, webhooks, receiver, endpoint):
    succeeded = project.train()["id"]
    failed = project.wait_for(project.submit(script={"raise_at": 1}), "failed")["id"]
    cancelled = project.post(f"{JOBS}/{project.submit(script={'hold_at': 1})}/cancel")["id"]
    secret = endpoint.signing_secret
    events = [
        checked(webhooks.unwrap(call.body, call.headers, secret=secret)) for call in receiver.wait_for(3)
    ]
    assert [(event.type, event.data.id) for event in events] == list(
        zip(EVENTS, [succeeded, failed, cancelled], strict=True)
    )
    call = receiver.calls[0]
    with pytest.raises(openai.InvalidWebhookSignatureError):
        webhooks.unwrap(call.body.replace(b"succeeded", b"failed"), call.headers, secret=secret)
    assert secret not in service.api.log.read_text()
    assert redact(f"signed with {secret}.") == "signed with ***."

    path = f"{ENDPOINTS}/{endpoint.id}/deliveries"
    oldest = project.get(path, after=project.get(path, limit=2)["data"][-1]["id"])["data"]
    assert [(each["id"], each["job_id"], each["status"], each["attempts"]) for each in oldest] == [
        (call.headers["webhook-id"], succeeded, "delivered", 1)
    ]


def test_an_endpoint_from_its_creation_to_its_deletion(service, project, webhooks, receiver, endpoint):
    assert checked(webhooks.event_types.list()).data == EVENTS
    assert checked(endpoint).updated_at == endpoint.created_at
    assert endpoint.signing_secret_hint == f"whsec_...{endpoint.signing_secret[-4:]}"
    shown = checked(webhooks.retrieve(endpoint.id))
    assert shown.to_dict() | {"signing_secret": endpoint.signing_secret} == endpoint.to_dict()
    assert "signing_secret" not in shown.to_dict()

    with service.db.write() as session:
        session.execute(update(Webhook).filter_by(id=endpoint.id).values(updated_at=1))
    assert webhooks.update(endpoint.id, name="Pager", url=receiver.url, event_types=EVENTS).updated_at == 1
    changed = checked(webhooks.update(endpoint.id, event_types=[FAILED, FAILED]))
    assert (changed.name, changed.event_types, changed.updated_at > 1) == ("Pager", [FAILED], True)

    newer = webhooks.create(name="Chat", url=receiver.url, event_types=[SUCCEEDED])
    assert [checked(each).id for each in webhooks.list(limit=1)] == [newer.id, endpoint.id]
    page = openai.types.webhooks.WebhookEndpointList.model_validate(project.get(ENDPOINTS))
    assert (page.first_id, page.last_id, page.has_more) == (newer.id, endpoint.id, False)

    assert checked(webhooks.delete(endpoint.id)).deleted
    with pytest.raises(openai.NotFoundError):
        webhooks.retrieve(endpoint.id)


def test_rotating_drops_the_old_secret_unless_asked_to_keep_it(project, webhooks, receiver, endpoint):
    secrets = [endpoint.signing_secret]

    def which_verify():
        webhooks.test(endpoint.id, event_type=SUCCEEDED)
        call = receiver.calls[-1]
        for secret in secrets:
            try:
                yield bool(webhooks.unwrap(call.body, call.headers, secret=secret))
            except openai.InvalidWebhookSignatureError:
                yield False

    rotated = webhooks.rotate_secret(endpoint.id, keep_old_secret_active_for_24_hours=True)
    secrets.append(checked(rotated).signing_secret)
    assert list(which_verify()) == [True, True]
    secrets.append(webhooks.rotate_secret(endpoint.id).signing_secret)
    assert list(which_verify()) == [False, False, True]
    secrets.append(project.post(f"{ENDPOINTS}/{endpoint.id}/rotate_secret")["signing_secret"])  # with no body
    assert list(which_verify()) == [False, False, False, True]


def test_a_test_gives_the_receiver_s_status_or_why_there_is_none(project, webhooks, receiver, endpoint):
    receiver.answer = 500
    result = checked(webhooks.test(endpoint.id, event_type=CANCELLED))
    assert (result.webhook_endpoint_id, result.event_type, result.status_code) == (
        endpoint.id,
        CANCELLED,
        500,
    )
    assert receiver.calls[0].event["type"] == CANCELLED

    receiver.answer = lambda handler: None
    with pytest.raises(openai.APIStatusError, match="gave no valid HTTP answer") as raised:
        webhooks.test(endpoint.id, event_type=CANCELLED)
    assert (raised.value.status_code, len(receiver.calls)) == (502, 2)  # the SDK has not repeated it
    assert project.get(f"{ENDPOINTS}/{endpoint.id}/deliveries")["data"] == []


def test_another_project_finds_nothing(service, receiver, endpoint):
    other, path = service.new_project(), f"{ENDPOINTS}/{endpoint.id}"
    assert other.get(ENDPOINTS)["data"] == []
    for response in (
        other.http.get(path),
        other.http.get(f"{path}/deliveries"),
        other.http.post(path, json={"name": "Mine"}),
        other.http.post(f"{path}/rotate_secret"),
        other.http.post(f"{path}/test", json={"event_type": FAILED}),
        other.http.delete(path),
    ):
        assert error_of(response, 404)["message"] == f"No webhook has the id {endpoint.id!r}."
    assert receiver.calls == []


def test_a_bad_field_is_named_at_creation_and_at_a_change(project, receiver, endpoint):
    good = {"name": "Pager", "url": receiver.url, "event_types": EVENTS}
    for fields, param, says in [
        ({"url": receiver.url.replace("127.0.0.1", "localhost")}, "url", "not in MEGATUNE_WEBHOOK_HOSTS"),
        ({"event_types": ["batch.completed"]}, "event_types.0", SUCCEEDED),
        ({"event_types": []}, "event_types", "at least 1"),
        ({"name": " "}, "name", "blank"),
    ]:
        for path in (ENDPOINTS, f"{ENDPOINTS}/{endpoint.id}"):
            error = error_of(project.http.post(path, json=good | fields), 400)
            assert (error["param"], says in error["message"]) == (param, True), error
    for _ in range(19):
        project.post(ENDPOINTS, good)
    assert "20 webhook endpoints" in error_of(project.http.post(ENDPOINTS, json=good), 400)["message"]


def test_a_delivery_survives_a_kill_of_the_api_and_goes_out_before_a_stop(tmp_path, receiver):
    quick = "import megatune_core.integrations.webhooks.sending as sending; sending.TIMEOUT_SECONDS = 2"
    settings = {"webhook_hosts": receiver.host, "lease_seconds": 1}
    with run_service(tmp_path, toy=True, workers=0, api_setup=quick, **settings) as service:
        endpoint = service.post(ENDPOINTS, {"name": "Pager", "url": receiver.url, "event_types": EVENTS})
        receiver.answer = hang
        service.post(f"{JOBS}/{service.submit()}/cancel")
        receiver.wait_for(1)
        service.api.stop()
        receiver.answer = 200
        service.api.start().wait_until_ready()
        path = f"{ENDPOINTS}/{endpoint['id']}/deliveries"
        wait_until(lambda: service.get(path)["data"][0]["status"] == "delivered", "the second attempt")
        assert len(receiver.calls) > len({call.headers["webhook-id"] for call in receiver.calls}) == 1

        job_id = service.post(f"{JOBS}/{service.submit()}/cancel")["id"]
        service.api.stop(signal.SIGTERM)
        assert receiver.calls[-1].event["data"] == {"id": job_id}
