import hashlib
import io
import tarfile
import time

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_api import downloads, signatures
from megatune_core import keys
from megatune_core.service import Service
from megatune_core.settings import Settings
from testkit.client import CHECKPOINTS, chat_rows, error_of, jsonl


@pytest.fixture(scope="module")
def owner(service_on_sqlite):
    return service_on_sqlite.new_project()


@pytest.fixture(scope="module")
def checkpoint(owner):
    return f"{CHECKPOINTS}/{owner.checkpoints(owner.train()['id'])[0]['id']}"


def test_the_archive_holds_the_listed_files_at_its_root(owner, checkpoint):
    response = owner.http.get(f"{checkpoint}/archive", headers={"accept-encoding": "gzip"})
    with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
        found = {entry.name: hashlib.sha256(tar.extractfile(entry).read()).hexdigest() for entry in tar}
    assert found == {file["name"]: file["sha256"] for file in owner.get(f"{checkpoint}/files")["data"]}
    head = owner.http.head(f"{checkpoint}/archive")
    assert int(head.headers["content-length"]) == len(response.content)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from(["archive", "files/model.safetensors"]), st.integers(0, 6399), st.integers(0, 9000))
def test_any_range_is_that_slice_of_the_whole(owner, checkpoint, tail, first, extra):
    whole = owner.http.get(f"{checkpoint}/{tail}").content
    ranges = {
        f"{first}-{first + extra}": whole[first : first + extra + 1],
        f"{first}-": whole[first:],
        f"-{first + 1}": whole[-first - 1 :],
    }
    for wanted, expected in ranges.items():
        response = owner.http.get(f"{checkpoint}/{tail}", headers={"range": f"bytes={wanted}"})
        assert (response.status_code, response.content) == (206, expected)


def test_ranges_that_cannot_be_served(owner, checkpoint):
    url = f"{checkpoint}/files/config.json"
    beyond = owner.http.get(url, headers={"range": "bytes=2-"})
    assert (beyond.status_code, beyond.headers["content-range"]) == (416, "bytes */2")
    assert owner.http.get(url, headers={"range": "bytes=1-", "if-range": '"other"'}).content == b"{}"


def test_a_tar_can_describe_a_file_of_200_gb():
    header = downloads.tar_of({"model.safetensors": downloads.StoredFile("key", 200 * 10**9)}, 0)[0]
    with tarfile.open(fileobj=io.BytesIO(header), mode="r|") as tar:
        assert tar.next().size == 200 * 10**9


def test_a_name_picks_only_from_the_list(owner, checkpoint):
    assert error_of(owner.http.get(f"{checkpoint}/files/..%2Fmodel%2Fconfig.json"), 404)


def test_a_file_name_stays_text(client):
    name = '../ü"; x=\r\nSet-Cookie: a.jsonl'
    content = jsonl(chat_rows())
    upload = client.post(
        "/v1/uploads", {"bytes": len(content), "filename": name, "mime_type": "a/b", "purpose": "fine-tune"}
    )
    part = client.post(f"/v1/uploads/{upload['id']}/parts", files={"data": content})
    file = client.post(f"/v1/uploads/{upload['id']}/complete", {"part_ids": [part["id"]]})["file"]
    assert file["filename"] == name
    response = client.http.get(f"/v1/files/{file['id']}/content")
    assert response.headers["content-disposition"].startswith(
        'attachment; filename=".._____x___Set-Cookie__a.jsonl"; '
    )
    assert "set-cookie" not in response.headers


def test_a_lost_file_is_an_error_and_not_a_short_download(client):
    file = client.upload(chat_rows())
    (client.service.settings.data_dir / "storage/files" / file["id"]).write_bytes(b"{")
    assert error_of(client.http.get(f"/v1/files/{file['id']}/content"), 500)["code"] == "storage_error"


def test_a_link_opens_one_path_for_a_while(owner, checkpoint, service_on_sqlite, tmp_path):
    service, path = service_on_sqlite, f"{checkpoint}/files/config.json"
    url = owner.post("/v1/links", {"path": path})["url"]
    assert owner.api_key not in url
    caller = keys.caller_with_secret(service.db, service.settings, owner.api_key)
    with httpx.Client(base_url=owner.url, trust_env=False) as browser:
        assert browser.get(url).content == b"{}"
        assert browser.get(url.replace("config.json", "model.safetensors")).status_code == 401
        assert browser.delete(url).status_code == 401
        here, elsewhere = Service(service.settings), Service(Settings(data_dir=tmp_path))
        elsewhere.settings.scratch_dir.mkdir()
        for signer, lifetime, status in ((here, 60, 200), (here, -1, 401), (elsewhere, 60, 401)):
            signed = signatures.signed_url(signer, caller, path, int(time.time()) + lifetime)
            assert browser.get(signed).status_code == status
    assert error_of(owner.http.post("/v1/links", json={"path": "/v1/files"}), 400)["param"] == "path"


def test_a_link_dies_with_its_key(client):
    url = client.post("/v1/links", {"path": f"/v1/files/{client.upload(chat_rows())['id']}/content"})["url"]
    secret = keys.create_key(client.service.db, f"{client.project}-2", client.project)
    keys.revoke_key(client.service.db, client.project)
    client.http.headers["authorization"] = f"Bearer {secret}"
    assert error_of(httpx.get(client.url + url, trust_env=False), 401)["code"] == "invalid_link"
