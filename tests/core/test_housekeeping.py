import time

import pytest
from sqlalchemy import update

from megatune_core import housekeeping
from megatune_core.db.tables import File, Upload
from megatune_core.service import Service
from testkit.client import JOBS, error_of


@pytest.fixture
def expire(client):
    def expire(table):
        with client.service.db.write() as session:
            session.execute(
                update(table).filter_by(project=client.project).values(expires_at=time.time() - 1)
            )
        housekeeping.expire(Service(client.service.settings))

    return expire


def test_an_idle_upload_expires_with_its_parts(client, expire):
    body = {"bytes": 2, "filename": "a.jsonl", "mime_type": "text/jsonl", "purpose": "fine-tune"}
    upload_id = client.post("/v1/uploads", body)["id"]
    client.post(f"/v1/uploads/{upload_id}/parts", files={"data": b"{"})
    parts = client.service.settings.data_dir / "storage/uploads" / upload_id
    assert parts.exists()
    expire(Upload)
    assert (
        "expired"
        in error_of(client.http.post(f"/v1/uploads/{upload_id}/parts", files={"data": b"}"}), 400)["message"]
    )
    assert not parts.exists()


def test_an_expired_file_stays_while_a_job_needs_it(client, expire):
    job_id = client.submit(script={"hold_at": 1})
    expire(File)
    assert len(client.get("/v1/files")["data"]) == 1
    client.post(f"{JOBS}/{job_id}/cancel")
    expire(File)
    assert client.get("/v1/files")["data"] == []
