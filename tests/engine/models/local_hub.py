"""The few routes of the Hugging Face hub that a download takes, served from folders on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_opens_the_gate"


class LocalHub(ThreadingHTTPServer):
    """Has one repository, `org/model`, whose main branch is the last of `commits`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.gated = False
        self.downloaded = []
        self.cuts = 0  # how many of the next downloads break off half way
        self.statuses = []  # the next requests are answered with these

    def push(self, folder):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.statuses:
            return self._reply(hub.statuses.pop(0))
        pattern = r"(?:/api/models)?/org/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (route := re.fullmatch(pattern, unquote(urlsplit(self.path).path))):
            return self._reply(404, error="RepoNotFound")
        action, commit, name = route.groups()
        commit = list(hub.commits)[-1] if commit in (None, "main") else commit
        if (files := hub.commits.get(commit)) is None:
            return self._reply(404, error="RevisionNotFound")
        if action == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": _id(data)}
                for key, data in files.items()
            ]
            return self._reply(200, json.dumps(tree).encode())
        if action != "resolve":
            return self._reply(200, json.dumps({"id": "org/model", "sha": commit}).encode())
        if hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, error="GatedRepo")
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


def _id(data):
    return hashlib.sha1(data).hexdigest()
