from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from megatune_core.errors import InvalidRequestError
from megatune_core.models.hub import look_up as look_up_on_hub
from testkit.loopback import serving


class Hub(BaseHTTPRequestHandler):
    """Answers `/STATUS/ERROR/...` as the hub answers for a model in that state."""

    def do_HEAD(self):
        _, status, error, *_ = self.path.split("/")
        self.send_response(int(status))
        self.send_header("X-Error-Code", error)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def look_up(monkeypatch):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as server:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_url",
            lambda name, *_, **__: f"http://127.0.0.1:{server.server_port}/{name}/config.json",
        )
        yield lambda name: look_up_on_hub(name, None, "model")


@pytest.mark.parametrize(("name", "cause"), [("401/RepoNotFound", "no model"), ("403/GatedRepo", "is gated")])
def test_a_clear_no_from_the_hub_is_a_refusal(look_up, name, cause):
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        look_up(name)
    assert raised.value.param == "model"


def test_a_hub_in_trouble_refuses_nothing(look_up, caplog):
    look_up("500/Trouble")
    assert "Could not look up 500/Trouble" in caplog.text
