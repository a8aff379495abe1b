"""The routes of the Hugging Face hub that a push takes, on loopback. Large files come through Git LFS."""

import base64
import hashlib
import json
import re
import time
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from testkit.loopback import QuietHandler, serving

TOKEN, USER = "hf_may_write", "me"
_PART_BYTES = 2**20  # a larger file is uploaded in parts


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)  # each name's bytes
    commits: int = 0

    @property
    def head(self):
        return f"{self.commits:040x}"


class WritableHub(ThreadingHTTPServer):
    """`TOKEN` may write under `USER`, and nowhere else."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # For the process that pushes.
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        self.repos = {}
        self.parts = {}  # of each large file, by its SHA-256 and the part's number
        self.large_files = {}  # by SHA-256
        self.received_bytes = 0  # of large files
        # Where a client that uses Xet puts its chunks. A repository's `files` then has only their SHA-256.
        self.xet_folder = None
        self.faults = {}  # a route's name, such as "commit", to its status. None drops the connection


def run_writable_hub():
    return serving(WritableHub())


_ROUTES = {
    "create": "/api/repos/create",
    "validate": "/api/validate-yaml",
    "info": "/api/models/([^/]+/[^/]+)(?:/revision/main)?",
    "preupload": "/api/models/([^/]+/[^/]+)/preupload/main",
    "batch": r"/([^/]+/[^/]+)\.git/info/lfs/objects/batch",
    "part": r"/storage/(\w+)/(\d+)",
    "complete": r"/storage/(\w+)",
    "xet": "/api/models/([^/]+/[^/]+)/xet-write-token/main",
    "commit": "/api/models/([^/]+/[^/]+)/commit/main",
}


class _Handler(QuietHandler):
    """Each of `_ROUTES` is answered by the method of its name, such as `_commit`."""

    def respond(self):
        hub, path = self.server, urlsplit(self.path).path
        self.body = self.read_body()
        routes = ((name, found) for name, route in _ROUTES.items() if (found := re.fullmatch(route, path)))
        name, found = next(routes, (None, None))
        if name is None:
            self._reply(404, {"error": "No such route"})
        elif name in hub.faults:
            if hub.faults[name]:
                self._reply(hub.faults[name], {"error": "The hub is in trouble"})
        elif not path.startswith("/storage/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._reply(401, {"error": "Invalid credentials in Authorization header"})
        elif name in ("info", "preupload", "batch", "commit") and found[1] not in hub.repos:
            self._reply(404, {"error": "Repository not found"})
        elif name in ("preupload", "batch", "commit") and not found[1].startswith(f"{USER}/"):
            self._reply(403, {"error": "You may not write to this repository"})
        else:
            self._reply(*getattr(self, f"_{name}")(hub, *found.groups()))

    def _create(self, hub):
        request = json.loads(self.body)
        owner = request["organization"] or USER
        if owner != USER:
            return 403, {"error": f"You don't have the rights to create a model under the namespace {owner}"}
        name = f"{owner}/{request['name']}"
        status = 409 if name in hub.repos else 200
        hub.repos.setdefault(name, Repo(private=request.get("visibility") == "private"))
        return status, {"url": f"{hub.url}/{name}"}

    def _validate(self, hub):
        return 200, {"errors": [], "warnings": []}

    def _info(self, hub, name):
        repo = hub.repos[name]
        siblings = [{"rfilename": file} for file in repo.files]
        return 200, {"id": name, "private": repo.private, "sha": repo.head, "siblings": siblings}

    def _preupload(self, hub, name):
        answers = []
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            is_large = path.endswith((".safetensors", ".gguf", ".model"))
            answer = {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            if (held := hub.repos[name].files.get(path)) is not None:
                git_blob = b"blob %d\0%b" % (len(held), held)
                answer["oid"] = (hashlib.sha256(held) if is_large else hashlib.sha1(git_blob)).hexdigest()
            answers.append(answer)
        return 200, {"files": answers}

    def _batch(self, hub, name):
        objects = json.loads(self.body)["objects"]
        for each in (each for each in objects if each["oid"] not in hub.large_files):
            address, count = f"{hub.url}/storage/{each['oid']}", -(-each["size"] // _PART_BYTES)
            parts = {str(number): f"{address}/{number}" for number in range(1, count + 1)}
            in_parts = {"href": address, "header": {"chunk_size": str(_PART_BYTES), **parts}}
            each["actions"] = {"upload": in_parts if count > 1 else {"href": f"{address}/0"}}
        return 200, {"objects": objects}

    def _part(self, hub, oid, number):
        """Number 0 is the whole file."""
        hub.received_bytes += len(self.body)
        hub.parts.setdefault(oid, {})[int(number)] = self.body
        return self._complete(hub, oid) if number == "0" else (200, {})

    def _complete(self, hub, oid):
        content = b"".join(part for _, part in sorted(hub.parts.pop(oid).items()))
        if hashlib.sha256(content).hexdigest() != oid:
            return 400, {"error": "The content does not match its SHA-256"}
        hub.large_files[oid] = content
        return 200, {}

    def _xet(self, hub, name):
        if hub.xet_folder is None:
            return 404, {"error": "Set xet_folder, or give the client the hub's environment"}
        return 200, {
            "casUrl": f"local://{hub.xet_folder}",
            "accessToken": "x",
            "exp": int(time.time()) + 3600,
        }

    def _commit(self, hub, name):
        repo = hub.repos[name]
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "file", {"path": path, "content": content}:
                    repo.files[path] = base64.b64decode(content)
                case "lfsFile", {"path": path, "oid": oid}:
                    repo.files[path] = oid if hub.xet_folder else hub.large_files[oid]
                case "deletedFile", {"path": path}:
                    del repo.files[path]
        repo.commits += 1
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{repo.head}", "commitOid": repo.head}

    def _reply(self, status, answer):
        self.reply(status, json.dumps(answer).encode(), content_type="application/json", etag="x")
