import pytest

from testkit.client import error_of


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
