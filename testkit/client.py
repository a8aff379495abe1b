"""The few calls that most tests of the service make."""

import json

import httpx

from megatune_cli.client import job_path
from testkit.processes import wait_until

JOBS = "/v1/fine_tuning/jobs"
EVALUATIONS, EXPORTS = "/v1/evaluations", "/v1/fine_tuning/exports"
CHECKPOINTS = "/v1/fine_tuning/checkpoints"
FINISHED = ("succeeded", "failed", "cancelled")


def chat_rows(count=4, **extra):
    return [
        {
            "messages": [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"{n}!"}],
            **extra,
        }
        for n in range(count)
    ]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def path_of(job_id):
    """The route of a job, an evaluation or an export."""
    return f"/v1{job_path(job_id)}"


def error_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


class Client:
    def __init__(self, url, api_key):
        self.url, self.api_key = url, api_key
        headers = {"authorization": f"Bearer {api_key}"}
        self.http = httpx.Client(
            base_url=url, headers=headers, timeout=300, limits=httpx.Limits(), trust_env=False, verify=False
        )

    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key)

    def get(self, path, **params):
        return self._checked(self.http.get(path, params=params))

    def post(self, path, body=None, **options):
        return self._checked(self.http.post(path, json=body, **options))

    def delete(self, path):
        return self._checked(self.http.delete(path))

    def upload(self, content, name="train.jsonl", **fields):
        content = content if isinstance(content, bytes) else jsonl(content)
        return self.post(
            "/v1/files", data={"purpose": "fine-tune", **fields}, files={"file": (name, content)}
        )

    def job_body(self, model="toy", *, rows=None, script=None, method="supervised", seed=1, **settings):
        """`settings` are hyperparameters, and any grader, environment or teacher; `script` is for the toy trainer."""
        rows = rows or (chat_rows(toy=script) if script else chat_rows())
        block = {
            name: value
            for name in ("grader", "environment", "teacher")
            if (value := settings.pop(name, None))
        }
        block["hyperparameters"] = settings
        file_id = self.upload(rows)["id"]
        return {
            "model": model,
            "training_file": file_id,
            "seed": seed,
            "method": {"type": method, method: block},
        }

    def submit(self, *arguments, **keywords):
        return self.post(JOBS, self.job_body(*arguments, **keywords))["id"]

    def job(self, job_id):
        return self.get(path_of(job_id))

    def wait_for(self, job_id, *statuses, step=0, seconds=240):
        """The job, once it has one of `statuses` and has done `step`. Any other end fails at once."""

        def look():
            job = self.job(job_id)
            assert job["status"] in statuses or job["status"] not in FINISHED, job["error"] or job["status"]
            return job if job["status"] in statuses and job.get("step", 0) >= step else None

        return wait_until(look, lambda: f"{statuses}: {self.messages(job_id)}", seconds, pause=0.1)

    def wait_for_phase(self, job_id, phase):
        def look():
            job = self.job(job_id)
            assert job["status"] not in FINISHED, self.messages(job_id)
            return job if job["progress"] and job["progress"]["phase"] == phase else None

        return wait_until(look, lambda: f"{phase}: {self.messages(job_id)}", pause=0.1)

    def wait_for_message(self, job_id, text):
        wait_until(
            lambda: text in self.messages(job_id), lambda: f"{text!r}: {self.messages(job_id)}", pause=0.1
        )

    def train(self, *arguments, **keywords):
        return self.wait_for(self.submit(*arguments, **keywords), "succeeded")

    def messages(self, job_id):
        events = self.get(f"{path_of(job_id)}/events", type="message", limit=1000)["data"]
        return "\n".join(event["message"] for event in reversed(events))

    def log_of(self, job_id):
        return self.http.get(f"{path_of(job_id)}/log").raise_for_status().text

    def metrics(self, job_id, **params):
        return self.get(f"{JOBS}/{job_id}/metrics", **params)["data"]

    def checkpoints(self, job_id):
        return self.get(f"{JOBS}/{job_id}/checkpoints")["data"]

    def outcome(self, job_id):
        """What must not depend on how often a job was interrupted: its weights and its curve."""
        files = self.get(f"{CHECKPOINTS}/{self.checkpoints(job_id)[0]['id']}/files")["data"]
        weights = [file["sha256"] for file in files if file["name"].endswith(".safetensors")]
        assert weights
        return weights, [(row["step"], row.get("train_loss")) for row in self.metrics(job_id)]

    @staticmethod
    def _checked(response):
        assert response.status_code == 200, response.text
        return response.json()
