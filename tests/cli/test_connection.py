from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from megatune_cli.client import Client
from megatune_cli.errors import NoWorkerError
from testkit.processes import free_ports, wait_until
from testkit.service import run_service


@pytest.mark.parametrize(
    ("setting", "exits", "message"),
    [
        ({"MEGATUNE_API_KEY": "wrong"}, 3, "refused the API key"),
        ({"MEGATUNE_API_KEY": ""}, 3, "needs an API key"),
        ({"MEGATUNE_API_KEY": "mt-…"}, 2, "Copy it again"),
        ({"MEGATUNE_URL": "localhost:8000"}, 2, "must look like http://"),
        ({"MEGATUNE_LEASE_SECONDS": "soon"}, 1, "MEGATUNE_LEASE_SECONDS"),
    ],
)
def test_a_wrong_setting_is_named(megatune, setting, exits, message):
    megatune.set(**setting)
    assert message in megatune("jobs list", exits=exits).err


def test_a_service_that_is_down_exits_with_3(megatune):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    megatune.set(MEGATUNE_URL=url)
    assert f"No answer from {url}" in megatune("jobs list", exits=3).err


def test_the_url_may_end_in_v1_and_no_data_folder_is_made(megatune, project, tmp_path):
    megatune.set(MEGATUNE_URL=f"{project.url}/v1/")
    assert megatune("jobs list --json").json == []
    assert not (tmp_path / "data").exists()


def test_only_a_commands_own_service_is_given_time_to_start_its_worker(tmp_path, tiny_model_folder):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with (
        run_service(tmp_path, workers=0, models_dir=tiny_model_folder.parent) as service,
        closing(Client(service.url, service.api_key)) as other,
        closing(Client(service.url, service.api_key, embedded=True)) as own,
        ThreadPoolExecutor(1) as thread,
    ):
        with pytest.raises(NoWorkerError):
            other.post("/chat/completions", chat)
        reply = thread.submit(own.post, "/chat/completions", chat)
        wait_until(lambda: service.api.log.read_text().count('"status": 503') > 1, "a second refusal")
        service.add_worker()
        assert reply.result()["choices"]
