import hashlib

import pytest

from megatune_core.jobs.fetcher import Fetcher
from megatune_core.service import Service
from megatune_engine.data.formats.head import HEAD_BYTES
from testkit.client import chat_rows, error_of, jsonl

CONTENT = jsonl(chat_rows())
UPLOAD = {"bytes": len(CONTENT), "filename": "a.jsonl", "mime_type": "text/jsonl", "purpose": "fine-tune"}


def upload_in_parts(client, **fields):
    path = f"/v1/uploads/{client.post('/v1/uploads', UPLOAD | fields)['id']}"
    part = client.post(f"{path}/parts", files={"data": CONTENT})
    upload = client.post(f"{path}/complete", {"part_ids": [part["id"]]})
    assert upload["encoding"] == fields.get("encoding")
    return upload["file"]


@pytest.mark.parametrize("fields", [{}, {"encoding": "Windows-1250"}])
def test_an_encoding_is_stored_shown_and_given_to_the_engine(client_on_each, tmp_path, fields):
    client, encoding = client_on_each, fields.get("encoding")
    service = Service(client.service.settings)
    for file in (client.upload(CONTENT, **fields), upload_in_parts(client, **fields)):
        assert file["encoding"] == client.get(f"/v1/files/{file['id']}")["encoding"] == encoding
        assert Fetcher(service, tmp_path).file(file["id"]).encoding == encoding
    service.db.close()


def test_both_routes_record_the_sha256_and_the_list_filters_by_it(client_on_each):
    client, sha256 = client_on_each, hashlib.sha256(CONTENT).hexdigest()
    same = [upload_in_parts(client), client.upload(CONTENT)]
    client.upload(chat_rows(1))
    client.service.new_project().upload(CONTENT)

    assert [file["sha256"] for file in same] == [sha256, sha256]
    assert client.get("/v1/files", sha256=sha256.upper(), order="asc")["data"] == same
    assert error_of(client.http.get("/v1/files?sha256=abc"), 400)["param"] == "sha256"


def test_only_its_own_project_can_take_a_file_s_expiry_away(client):
    file = client.upload(CONTENT, **{"expires_after[seconds]": 3600})
    path = f"/v1/files/{file['id']}"
    assert error_of(client.service.new_project().http.post(f"{path}/keep"), 404)
    assert client.get(path)["expires_at"]
    assert client.post(f"{path}/keep") == client.get(path) == file | {"expires_at": None}


@pytest.mark.parametrize(
    "encoding", ["klingon", "rot13", "hex", "undefined", "punycode", "unicode_escape", "a\0"]
)
def test_what_is_not_a_text_encoding_is_refused(client, encoding):
    form = {"purpose": "fine-tune", "encoding": encoding}
    for response in (
        client.http.post("/v1/files", data=form, files={"file": CONTENT}),
        client.http.post("/v1/uploads", json=UPLOAD | {"encoding": encoding}),
    ):
        assert error_of(response, 400)["param"] == "encoding"
    assert client.get("/v1/files")["data"] == []


def test_an_unknown_encoding_is_quoted_with_examples(client):
    error = error_of(client.http.post("/v1/uploads", json=UPLOAD | {"encoding": "klingon"}), 400)
    assert "'klingon' is not a text encoding. Give `encoding` a name such as utf-8" in error["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"note": "x" * 10**6}, "16KB"), ({f"n{n}": "x" for n in range(40)}, "fields is 32")],
)
def test_a_form_s_other_fields_are_limited(client, fields, cause):
    answer = client.http.post("/v1/files", data={"purpose": "fine-tune", **fields}, files={"file": b"{}"})
    assert cause in error_of(answer, 400)["message"]


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("multipart/form-data", b""),
        ("multipart/form-data; boundary=x", b"no boundary"),
        ("multipart/form-data; boundary=x", b"--x\r\nno header\r\n\r\n"),
        (f"multipart/form-data; boundary={'x' * 1000}", b""),
        (
            "multipart/form-data; boundary=x; charset=none",
            b'--x\r\nContent-Disposition: form-data; name="\xff"\r\n\r\na\r\n--x--',
        ),
        ("application/x-www-form-urlencoded", b"\xff=&&;"),
    ],
)
def test_a_malformed_form_is_refused(client, kind, content):
    assert error_of(client.http.post("/v1/files", content=content, headers={"content-type": kind}), 400)


def test_the_fields_of_a_file_are_listed_for_a_method(client):
    file = client.upload(b"text,category\nWhere is my card?,arrival", "a.csv")
    path = f"/v1/files/{file['id']}/fields"
    assert client.get(path) == {
        "object": "file.fields",
        "fields": [
            {"name": "text", "example": "Where is my card?", "part": "text"},
            {"name": "category", "example": "arrival", "part": None},
        ],
        "needs_columns": True,
    }
    assert client.get(path, method="dpo")["fields"][0]["part"] is None
    assert error_of(client.http.get(f"{path}?method=sft"), 400)["param"] == "method"


def test_the_fields_of_a_large_file_come_from_its_head_before_its_check_ends(client):
    """Its last byte is not UTF-8, which reading the whole would refuse."""
    file = client.upload(jsonl(chat_rows(1000)) * 400 + b"\xff", encoding="utf-8")
    assert file["status"] == "uploaded"
    found = client.get(f"/v1/files/{file['id']}/fields")
    assert ([field["part"] for field in found["fields"]], found["needs_columns"]) == (["messages"], False)
    client.delete(f"/v1/files/{file['id']}")


def test_a_first_row_that_is_longer_than_the_head_is_read_from_the_whole_file(client):
    file = client.upload([{"text": "a" * HEAD_BYTES}])
    (field,) = client.get(f"/v1/files/{file['id']}/fields")["fields"]
    assert field == {"name": "text", "example": f"{'a' * 79}…", "part": "text"}


def test_results_and_damaged_files_have_no_fields(client):
    causes = {
        client.train()["result_files"][0]: "holds a job's results",
        client.upload(b"{\n")["id"]: "not valid JSON",
    }
    for file_id, cause in causes.items():
        assert cause in error_of(client.http.get(f"/v1/files/{file_id}/fields"), 400)["message"]


def test_an_upload_s_reply_has_the_name_that_was_stored(client):
    head = 'Content-Disposition: form-data; name="{}"'.format
    form = f'--b\r\n{head("purpose")}\r\n\r\nfine-tune\r\n--b\r\n{head("file")}; filename="a\0.jsonl"\r\n\r\n'
    headers = {"content-type": "multipart/form-data; boundary=b"}
    file = client.post("/v1/files", content=form.encode() + CONTENT + b"\r\n--b--\r\n", headers=headers)
    assert file["filename"] == client.get(f"/v1/files/{file['id']}")["filename"] == "a\ufffd.jsonl"
