"""A real Ollama server on loopback, with a home of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager

import httpx

from testkit.processes import Process, free_ports, program
from testkit.servers import answers


class Ollama:
    def __init__(self, url, environment):
        self._url, self._environment = url, environment

    def create(self, modelfile):
        """Makes it the model that `chat` and `prompt` ask."""
        command = [program("ollama"), "create", "mine", "--file", modelfile]
        result = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def chat(self, question):
        """The greedy reply, and `stop` or `length`."""
        answer = self._ask([{"role": "user", "content": question}])
        return answer["message"]["content"], answer["done_reason"]

    def prompt(self, messages):
        """The text that the model would be given."""
        return self._ask(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]

    def _ask(self, messages, **more):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 40, "num_ctx": 512, "num_thread": 1}
        request = {"model": "mine", "messages": messages, "stream": False, "options": options, **more}
        response = httpx.post(
            f"{self._url}/api/chat", json=request, timeout=120, trust_env=False, verify=False
        )
        assert response.is_success, response.text
        return response.json()


@contextmanager
def run_ollama(home):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with Process(
        [program("ollama"), "serve"], home / "ollama.log", lambda: answers(url), env=environment
    ) as server:
        try:
            yield Ollama(url, environment)
        finally:
            server.stop(signal.SIGTERM)  # which also ends the process that holds the model
