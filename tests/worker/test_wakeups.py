import pytest

from testkit.servers import run_redis, run_service

NEVER_LOOKS = "import megatune_worker.agent as agent; agent._SECONDS_BETWEEN_LOOKS = 10**4"


@pytest.mark.parametrize("broker", ["redis", "sqlite"])
def test_a_wakeup_alone_starts_a_job(tmp_path, broker):
    with run_redis(tmp_path) as redis:
        url = redis.url if broker == "redis" else f"sqla+sqlite:///{tmp_path}/broker.db"
        with run_service(tmp_path, toy=True, workers=0, broker_url=url, lease_seconds=10**5) as service:
            service.add_worker(setup=NEVER_LOOKS).wait_until_ready()
            assert [service.train()["status"] for _ in range(2)] == ["succeeded"] * 2


def test_jobs_run_without_any_broker(tmp_path):
    with (
        run_redis(tmp_path) as redis,
        run_service(tmp_path, toy=True, broker_url=redis.url, lease_seconds=8) as service,
    ):
        redis.stop()
        assert service.train()["status"] == "succeeded"
