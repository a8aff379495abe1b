"""A whole job through the service, beside the bare engine on the same plan: `python -m benchmarks.service_speed`."""

import argparse
import hashlib
import os
import random
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.record import Results
from benchmarks.rig import ROW, Rig, even_rows
from benchmarks.saved_model import save_random_model
from megatune_cli.embedded import running_service
from testkit.client import CHECKPOINTS, Client
from testkit.shapes import shape

WARM_UP, TIMED = 2, 5


def through_the_service(client: Client, batch_size: int, row: int) -> dict[str, Any]:
    """The client polls all the time. Speed is by its own clock, so all that happens between steps counts."""
    draw, steps = random.Random(0), WARM_UP + TIMED + 1
    texts = [
        {"text": "".join(draw.choices(string.ascii_letters, k=row - 1))} for _ in range(batch_size * steps)
    ]
    began = time.perf_counter()
    job_id = client.submit("random", rows=texts, batch_size=batch_size, max_steps=steps, resumable=False)
    seen = {}
    for step in (WARM_UP, WARM_UP + TIMED):
        while not client.metrics(job_id, after_step=step - 1):
            client.wait_for(job_id, "validating_files", "queued", "running", "succeeded")
            time.sleep(0.05)
        seen[step] = time.perf_counter()
    job, curve = client.wait_for(job_id, "succeeded"), client.metrics(job_id)
    finished = time.perf_counter()

    files = f"{CHECKPOINTS}/{client.checkpoints(job_id)[0]['id']}/files"
    listed = client.get(files)["data"]
    for file in listed:
        digest = hashlib.sha256()
        with client.http.stream("GET", f"{files}/{file['name']}") as response:
            for chunk in response.iter_bytes():
                digest.update(chunk)
        if digest.hexdigest() != file["sha256"]:
            raise RuntimeError(f"{file['name']} arrived damaged")
    return {
        "tokens_per_second": round(TIMED * batch_size * row / (seen[WARM_UP + TIMED] - seen[WARM_UP])),
        "reported_tokens_per_second": round(
            statistics.mean(each["tokens_per_second"] for each in curve[WARM_UP:])
        ),
        "train_loss": [round(each["train_loss"], 3) for each in curve],
        "job_seconds": round(finished - began),
        "downloaded_gb": round(sum(file["bytes"] for file in listed) / 1e9, 1),
        "memory": job["memory"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="3b", help="tiny tries it on a CPU")
    name = parser.parse_args().shape
    config, results = shape(name), Results("service-speed" + "-tiny" * (name == "tiny"))
    batch_size, row = (4, 64) if name == "tiny" else (32, ROW)

    with tempfile.TemporaryDirectory() as temporary:
        models = Path(temporary) / "shapes"
        save_random_model(shape(name), models / "random")
        os.environ["MEGATUNE_MODELS_DIR"] = str(models)
        with running_service(Path(temporary) / "data") as (url, key):
            results.add("service", through_the_service(Client(url, key), batch_size, row))

    rig = Rig(config, compiled=results.runs["service"]["memory"]["compiled"])
    rig.prepare(batch_size * row)
    steps = [even_rows(config, batch_size * row, row, seed) for seed in range(WARM_UP + TIMED)]
    results.add("bare engine", rig.measure(steps, WARM_UP))


if __name__ == "__main__":
    main()
