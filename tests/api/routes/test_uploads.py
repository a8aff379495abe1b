import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.client import chat_rows, error_of, jsonl


@pytest.fixture
def upload(client):
    body = {"bytes": 14, "filename": "a.jsonl", "mime_type": "text/jsonl", "purpose": "fine-tune"}
    path = f"/v1/uploads/{client.post('/v1/uploads', body)['id']}"
    return path, [
        client.post(f"{path}/parts", files={"data": part})["id"] for part in (b'"a"}\n', b'{"text": ')
    ]


def test_parts_are_joined_in_the_order_given_and_only_once(client, upload):
    path, parts = upload
    first, again = (client.post(f"{path}/complete", {"part_ids": parts[::-1]})["file"] for _ in range(2))
    assert first == again
    assert client.http.get(f"/v1/files/{first['id']}/content").content == b'{"text": "a"}\n'
    assert not (client.service.settings.data_dir / "storage" / path.removeprefix("/v1/")).exists()


def test_a_wrong_completion_is_refused_and_can_be_put_right(client, upload):
    path, parts = upload
    wrong = [
        ({"part_ids": parts[:1]}, "part_ids"),
        ({"part_ids": ["../x"]}, "part_ids"),
        ({"part_ids": parts, "md5": "0"}, "md5"),
    ]
    for body, param in wrong:
        assert error_of(client.http.post(f"{path}/complete", json=body), 400)["param"] == param
    assert client.post(f"{path}/complete", {"part_ids": parts[::-1]})["status"] == "completed"


def test_parts_cannot_grow_far_past_what_was_announced(client, upload):
    assert error_of(client.http.post(f"{upload[0]}/parts", files={"data": bytes(100)}), 413)


def test_of_a_completion_and_a_cancel_exactly_one_wins_and_no_file_is_left_over(client_on_each):
    client, part = client_on_each, jsonl(chat_rows(200))
    body = {"bytes": 2 * len(part), "filename": "a.jsonl", "mime_type": "text/jsonl", "purpose": "fine-tune"}
    stored = client.service.settings.data_dir / "storage/files"
    before = set(stored.glob("*"))
    with ThreadPoolExecutor() as pool:
        for delay in range(0, 100, 5):
            path = f"/v1/uploads/{client.post('/v1/uploads', body)['id']}"
            parts = [client.post(f"{path}/parts", files={"data": part})["id"] for _ in range(2)]
            completion = pool.submit(client.http.post, f"{path}/complete", json={"part_ids": parts})
            time.sleep(delay / 1000)
            cancel = client.http.post(f"{path}/cancel")
            assert {completion.result().status_code, cancel.status_code} == {200, 400}
    assert len(set(stored.glob("*")) - before) == len(client.get("/v1/files")["data"])
