"""One project's small requests, alone and while another project asks for the costliest things that it can.

python -m benchmarks.fairness
python -m benchmarks.fairness --seconds 10
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.record import Figures, Results, milliseconds
from testkit.client import JOBS, Client
from testkit.greed import GRADERS, STREAMS, fuzzy, greed, idle_job
from testkit.service import RunningService, run_service

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3

Requests = dict[str, Callable[[], object]]


def small_requests(client: Client, job_id: str) -> Requests:
    body = client.job_body(MODEL)
    return {
        "preview": lambda: client.post(f"{JOBS}/preview", body),
        "grader trial": lambda: client.post(GRADERS, fuzzy(1, 300)),
        "status": lambda: client.job(job_id),
    }


def ask_in_turn(requests: Requests, seconds: float, times: dict[str, list[float]]) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, request in requests.items():
            time.sleep(0.1)
            began = time.perf_counter()
            request()
            times[name].append(time.perf_counter() - began)


def be_greedy(url: str, key: str, parent: Connection) -> None:
    os.nice(19)  # it stands for a client on another machine, whose own work would cost the service nothing
    with greed(Client(url, key), MODEL) as answers:
        parent.send("begun")
        parent.recv()
    parent.send({f"{kind}: {status}": count for (kind, status), count in answers.items()})


@contextmanager
def greedy_project(service: RunningService, answers: dict[str, int]) -> Iterator[None]:
    ours, theirs = multiprocessing.Pipe()
    arguments = service.url, service.new_project().api_key, theirs
    process = multiprocessing.get_context("spawn").Process(target=be_greedy, args=arguments, daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    time.sleep(3)  # until each kind of its requests is under way
    yield
    ours.send("over")
    for name, count in ours.recv().items():
        answers[name] += count
    process.join()


def share_of_a_core(service: RunningService, streams: int, seconds: float) -> Figures:
    client, api = service.new_project(), psutil.Process(service.api.pid)
    with idle_job(client, MODEL) as job_id, ExitStack() as stack:
        for _ in range(streams):
            stack.enter_context(client.http.stream("GET", f"{JOBS}/{job_id}/stream"))
        time.sleep(2)
        api.cpu_percent()
        time.sleep(seconds)
        return {"api_percent_of_a_core": api.cpu_percent()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of each round, alone and beside the other")
    seconds = parser.parse_args().seconds

    with tempfile.TemporaryDirectory() as folder, run_service(Path(folder)) as service:
        results, client = Results("fairness", ("fastapi", "transformers")), service.new_project()
        times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        answers: dict[str, int] = defaultdict(int)
        with idle_job(client, MODEL) as job_id:
            requests = small_requests(client, job_id)
            ask_in_turn(requests, 1, defaultdict(list))  # the first of each kind waits for its imports
            for _ in range(ROUNDS):
                ask_in_turn(requests, seconds, times["alone"])
                with greedy_project(service, answers):
                    ask_in_turn(requests, seconds, times["beside a greedy project"])
        for run, its_times in times.items():
            results.add(run, {name: milliseconds(each) for name, each in its_times.items()})
        results.add("answers to the greedy project", dict(sorted(answers.items())))
        for streams in (0, STREAMS, 5 * STREAMS):
            results.add(f"{streams} idle streams", share_of_a_core(service, streams, seconds / 2))


if __name__ == "__main__":
    main()
