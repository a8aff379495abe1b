"""The few routes of the Hugging Face hub that a download takes, served from folders on loopback."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

from testkit.loopback import serving

TOKEN = "hf_opens_the_gate"
_ROUTE = re.compile(
    r"(?:/api(?:/models)?)?/((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
)


class LocalHub(ThreadingHTTPServer):
    """A repository's main branch is its last commit. A dataset's name starts with `datasets/`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # of org/model
        self.repositories = {"org/model": self.commits}
        self.gated = False
        self.downloaded = []
        self.cuts = 0  # how many of the next downloads break off half way
        self.statuses = []  # the next requests are answered with these

    def push(self, folder, repository="org/model"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        commits = self.repositories.setdefault(repository, {})
        commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return commit


@contextmanager
def running_hub(folder, monkeypatch):
    """An empty hub, which this process uses in place of the real one, with its cache in `folder`."""
    with serving(LocalHub()) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.statuses:
            return self._reply(hub.statuses.pop(0))
        address = urlsplit(self.path)
        route = _ROUTE.fullmatch(unquote(address.path))
        if not (route and (commits := hub.repositories.get(route[1]))):
            return self._reply(404, error="RepoNotFound")
        repository, action, commit, name = route.groups()
        commit = list(commits)[-1] if commit in (None, "main") else commit
        if (files := commits.get(commit)) is None:
            return self._reply(404, error="RevisionNotFound")
        if action == "tree":
            tree = _tree(
                files, name, recursive=parse_qs(address.query).get("recursive") in (["True"], ["true"])
            )
            return (
                self._reply(200, json.dumps(tree).encode())
                if tree
                else self._reply(404, error="EntryNotFound")
            )
        if action != "resolve":
            return self._reply(200, json.dumps({"id": repository, "sha": commit}).encode())
        if hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, error="GatedRepo")
        if name not in files:
            return self._reply(404, error="EntryNotFound", commit=commit)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):  # a header is read so
            return self._reply(206, files[name][int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            hub.downloaded.append(name)
        return self._reply(200, files[name], commit=commit)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": _id(body),
            "X-Error-Code": error,
            "X-Repo-Commit": commit,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and commit and self.server.cuts:
            self.server.cuts -= 1
            body = body[: len(body) // 2]
        if self.command == "GET":
            self.wfile.write(body)


def _tree(files, folder, *, recursive):
    entries = {key: {"type": "file", "size": len(data), "oid": _id(data)} for key, data in files.items()}
    folders = {str(parent) for key in files for parent in PurePosixPath(key).parents[:-1]}
    entries |= {key: {"type": "directory", "oid": _id(key.encode())} for key in sorted(folders)}
    return [
        entry | {"path": key}
        for key, entry in entries.items()
        if PurePosixPath(folder) in PurePosixPath(key).parents[: None if recursive else 1]
    ]


def _id(data):
    return hashlib.sha1(data).hexdigest()
