from types import SimpleNamespace

import pytest

from megatune_core.db.tables import Job, Worker
from megatune_core.errors import UnavailableError
from megatune_core.jobs.scheduling import inferences, leases, workers
from megatune_core.models.lookup import ModelRef
from megatune_engine.system.machine import Machine


@pytest.fixture
def request_id(db):
    """A request for the model `m`, which the worker `warm` has loaded and the worker `cold` has not."""
    with db.write() as session:
        for name in ("warm", "cold"):
            workers.heartbeat(session, name, "cpu", Machine(None, 0, 1, 1, 1), seconds=600)
        worker = session.get(Worker, "warm")
        worker.warm_project, worker.warm_model = "p", "m"
    service = SimpleNamespace(db=db, queue=SimpleNamespace(send=lambda *arguments, queue: None))
    return inferences.submit(
        service, "p", "chat", {"m": ModelRef(name="m", origin="hub", weights="m", weights_name="m")}, {}
    )


def start_job_on(db, worker_id):
    with db.write() as session:
        session.add(
            Job(id=worker_id, project="p", recipe={}, name=worker_id, request_digest="", status="queued")
        )
    assert leases.claim(db, worker_id, worker_id, 600)


def test_the_worker_with_the_model_loaded_answers_in_pieces(db, request_id):
    assert inferences.claim(db, request_id, "cold") is None
    assert inferences.claim(db, request_id, "warm").id == request_id
    assert inferences.claim(db, request_id, "warm") is None
    pieces = [{"text": "猫\n\x00"}, {"text": "\u2028"}]
    inferences.append_reply(db, request_id, pieces)
    assert inferences.mailbox(db, request_id) == "full"
    assert inferences.collect(db, request_id)[1] == pieces
    assert inferences.mailbox(db, request_id) == "empty"
    inferences.append_reply(db, request_id, [{"text": "!"}], result={"tokens": 3})
    reply, pieces = inferences.collect(db, request_id)
    assert (pieces, reply.result) == ([{"text": "!"}], {"tokens": 3})


def test_pieces_that_come_while_others_are_collected_are_kept(db, request_id, monkeypatch):
    inferences.claim(db, request_id, "warm")
    inferences.append_reply(db, request_id, [{"text": "猫"}])
    before_the_end = inferences._poll(db, request_id)
    inferences.append_reply(db, request_id, [{"text": "!"}], result={"tokens": 2})
    with monkeypatch.context() as patched:
        patched.setattr(inferences, "_poll", lambda *_: before_the_end)
        assert inferences.collect(db, request_id)[1] == [{"text": "猫"}]
    assert inferences.collect(db, request_id)[1] == [{"text": "!"}]


def test_another_worker_answers_when_that_one_is_training(db, request_id):
    start_job_on(db, "warm")
    assert inferences.claim(db, request_id, "cold").id == request_id


def test_a_waiting_request_is_refused_once_every_worker_trains(db, request_id):
    start_job_on(db, "warm")
    start_job_on(db, "cold")
    with pytest.raises(UnavailableError, match="Every worker is training"):
        inferences.collect(db, request_id)


def test_a_worker_learns_that_nobody_is_listening(db, request_id):
    inferences.claim(db, request_id, "warm")
    inferences.remove(db, request_id)
    assert inferences.mailbox(db, request_id) == "unwanted"


def test_a_request_does_not_wait_for_a_worker_that_is_gone(db, request_id):
    inferences.claim(db, request_id, "warm")
    with db.write() as session:
        workers.deregister(session, "warm")
    with pytest.raises(UnavailableError, match="stopped before"):
        inferences.collect(db, request_id)
