from testkit.client import JOBS
from testkit.processes import wait_until
from testkit.receivers import run_receiver
from testkit.service import run_service


def test_by_default_the_operator_must_list_a_host_first(megatune):
    with run_receiver() as receiver:
        assert "MEGATUNE_WEBHOOK_HOSTS" in megatune(f"webhooks create {receiver.url}", exits=2).err
    assert "No endpoints yet" in megatune("webhooks list").err


def test_an_endpoint_from_its_creation_to_its_deletion(terminal, tmp_path):
    megatune = terminal
    with (
        run_receiver() as receiver,
        run_service(tmp_path / "service", toy=True, workers=0, webhook_hosts=receiver.host) as service,
    ):
        megatune.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
        secret = megatune(f"webhooks create {receiver.url} --name '[red]Pager'").out.strip()
        (endpoint,) = megatune("webhooks list --json").json
        its_id = endpoint["id"]
        for shown in (megatune("webhooks list").out, megatune(f"webhooks show {its_id}").out):
            assert "[red]Pager" in shown
            assert "succeeded, failed, cancelled" in shown
            assert secret not in shown

        newer = megatune(f"webhooks rotate-secret {its_id} --keep-old --json").json["signing_secret"]
        assert "answered 200" in megatune(f"webhooks test {its_id} --event failed").out
        (call,) = receiver.calls
        for each in {secret, newer}:
            event = service.openai().webhooks.unwrap(call.body, call.headers, secret=each)
            assert event.type == "fine_tuning.job.failed"

        assert "--url, --name or --event" in megatune(f"webhooks update {its_id}", exits=2).err
        assert "job.cancelled" in megatune(f"webhooks update {its_id} --event canceled", exits=2).err
        changed = megatune(f"webhooks update {its_id} --event cancelled --json").json
        assert (changed["event_types"], changed["url"]) == (["fine_tuning.job.cancelled"], receiver.url)

        receiver.answer = 404
        assert megatune(f"webhooks test {its_id} --json", exits=1).json["status_code"] == 404
        assert "No deliveries" in megatune(f"webhooks deliveries {its_id}").err
        service.post(f"{JOBS}/{service.submit()}/cancel")
        wait_until(
            lambda: "answered 404 Not Found" in megatune(f"webhooks deliveries {its_id}").out, "a failure"
        )
        (delivery,) = megatune(f"webhooks deliveries {its_id} --json").json
        assert (delivery["status"], delivery["status_code"]) == ("pending", 404)
        assert delivery["next_attempt_at"] > delivery["attempted_at"]

        megatune(f"webhooks delete {its_id} --yes")
        assert "No webhook has the id" in megatune(f"webhooks show {its_id}", exits=2).err
