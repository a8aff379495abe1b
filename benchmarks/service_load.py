"""The service under load: status latency, a thinned curve, memory in large transfers, and time to start a job.

python -m benchmarks.service_load
python -m benchmarks.service_load --database postgresql --scale 0.05
"""

import argparse
import http.client
import json
import random
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
from sqlalchemy import insert, select

from benchmarks.record import Figures, Result, Results, milliseconds
from megatune_core.db.tables import Job, new_id
from megatune_core.jobs.results import curves
from megatune_engine.reports import Metrics
from testkit.client import JOBS, Client
from testkit.servers import run_postgresql, run_redis
from testkit.service import RunningService, run_service

CLIENTS = 50


def fill(service: RunningService, jobs: int, steps: int) -> list[str]:
    """Copies of one finished job, ten of them with a long curve. Returns their ids, those ten first."""
    with service.db.read() as session:
        finished = service.train()["id"]
        template = dict(session.execute(select(Job.__table__).filter_by(id=finished)).mappings().one())
    ids, noise = [new_id("ftjob-") for _ in range(jobs)], random.Random(0).random
    with service.db.write() as session:
        session.execute(insert(Job), [template | {"id": job_id, "name": job_id} for job_id in ids])
    for job_id in ids[:10]:
        rows = []
        for step in range(1, steps + 1):
            loss = 50.0 if step == steps // 3 else 1 + noise()
            values = {
                "train_loss": loss,
                "grad_norm": noise(),
                "learning_rate": 1e-5,
                "tokens_per_second": 9e3,
            }
            rows.append(Metrics(step, values | ({} if step % 1000 else {"valid_loss": 1.0}), 0))
        with service.db.write() as session:
            curves.record(session, session.get_one(Job, job_id), rows)
    return ids


def poll(service: Client, ids: list[str], seconds: float, pause: float) -> Figures:
    """Each client has its own connection, and asks for a random job every `pause` seconds, on average."""

    def client(number: int) -> list[float]:
        draw, times, end = random.Random(number), [], time.monotonic() + seconds
        with closing(http.client.HTTPConnection(service.url.removeprefix("http://"))) as connection:
            while time.monotonic() < end:
                time.sleep(draw.uniform(0, 2 * pause))
                began = time.perf_counter()
                connection.request(
                    "GET",
                    f"{JOBS}/{draw.choice(ids)}",
                    headers={"authorization": f"Bearer {service.api_key}"},
                )
                response = connection.getresponse()
                assert response.status == 200
                response.read()
                times.append(time.perf_counter() - began)
        return times

    with ThreadPoolExecutor(CLIENTS) as pool:
        times = [each for some in pool.map(client, range(CLIENTS)) for each in some]
    return milliseconds(times) | {"requests_a_second": round(len(times) / seconds)}


def thinned_curve(service: Client, ids: list[str]) -> Figures:
    times = []
    for job_id in ids[:10]:
        began = time.perf_counter()
        rows = service.metrics(job_id, max_points=1000)
        times.append(time.perf_counter() - began)
        assert len(rows) <= 1000
        assert max(row["train_loss"] for row in rows) == 50
    return milliseconds(times)


def with_memory_watched(service: RunningService, action: Callable[[], Result]) -> tuple[Result, Figures]:
    """The action's result, and the most that it added to the API process."""
    api, over = psutil.Process(service.api.pid), threading.Event()
    before, began = api.memory_info().rss, time.perf_counter()

    def peak() -> int:
        highest = before
        while not over.wait(0.02):
            highest = max(highest, api.memory_info().rss)
        return highest

    with ThreadPoolExecutor(1) as pool:
        highest = pool.submit(peak)
        try:
            result = action()
        finally:
            over.set()
    return result, {
        "added_mb": round((highest.result() - before) / 1e6, 1),
        "seconds": round(time.perf_counter() - began, 1),
    }


def transfers(service: RunningService, path: Path, size: int) -> Figures:
    line = json.dumps({"text": "word " * 2000}).encode() + b"\n"
    with path.open("wb") as file:
        file.writelines(line for _ in range(size // len(line)))

    def upload() -> str:
        with path.open("rb") as file:
            return service.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": file})["id"]

    def download() -> int:
        with service.http.stream("GET", f"/v1/files/{file_id}/content") as response:
            return sum(map(len, response.iter_raw()))

    file_id, uploading = with_memory_watched(service, upload)
    received, downloading = with_memory_watched(service, download)
    assert received == path.stat().st_size
    return {"bytes": received, "upload": uploading, "download": downloading}


def start_delays(service: RunningService) -> Figures:
    """From just before the POST to the worker's claim."""
    delays = []
    for _ in range(10):
        time.sleep(0.5)
        body, began = service.job_body(), time.time()
        job_id = service.wait_for(service.post(JOBS, body)["id"], "succeeded")["id"]
        with service.db.read() as session:
            delays.append(session.get(Job, job_id).started_at - began)
    return milliseconds(delays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--scale", type=float, default=1, help="below 1, a quick trial")
    options = parser.parse_args()
    jobs, steps, size = (int(full * options.scale) for full in (10_000, 100_000, 2 * 10**9))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = (
            stack.enter_context(run_postgresql()).new_database() if options.database == "postgresql" else None
        )
        broker = stack.enter_context(run_redis(folder))
        service = stack.enter_context(run_service(folder, toy=True, database_url=url, broker_url=broker.url))
        ids = fill(service, jobs, steps)
        client = service.new_project()  # a stored key costs a query, which the operator's does not
        with service.db.write() as session:
            session.execute(Job.__table__.update().values(project=client.project))
        results = Results(f"service-load-{options.database}", ("fastapi", "sqlalchemy", "uvicorn"))
        results.add("stored", {"jobs": jobs, "metric_rows": 10 * steps})
        results.add("job start", start_delays(service))
        writing = service.submit(script={"pace": 0.1}, max_steps=10**6)  # a job writes while the clients read
        results.add("status, once a second", poll(client, ids, 15, pause=1))
        results.add("status, twice a second", poll(client, ids, 15, pause=0.5))
        results.add("status, without pause", poll(client, ids, 5, pause=0))
        results.add("thinned curve", thinned_curve(client, ids) | {"steps": steps})
        service.post(f"{JOBS}/{writing}/cancel")
        results.add("transfers", transfers(service, folder / "large.jsonl", size))


if __name__ == "__main__":
    main()
