"""The classic RLHF chain as three jobs: supervised training, a reward model, then reinforcement against it.

The data is a shop's help desk, made from model-written templates. Supervised training teaches short answers, of
which one in three is kind. The reward model learns to prefer the kind ones, and reinforcement makes them the rule.

It uses the service at MEGATUNE_URL with MEGATUNE_API_KEY, or else starts one for the run:

    python examples/rlhf_chain.py
"""

import argparse
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import httpx

from megatune_cli.embedded import running_service

Json = dict[str, Any]

THINGS = [
    "lamp",
    "kettle",
    "chair",
    "clock",
    "radio",
    "bike",
    "desk",
    "phone",
    "jacket",
    "camera",
    "fan",
    "rug",
]
TROUBLES = ["is broken", "never came", "is the wrong size", "came late"]
KIND = ["Sorry! We will replace your {}.", "Sorry! We will refund your {}."]
CURT = ["No refunds on that {}.", "Not our problem.", "Read the {} manual.", "Buy another {}."]
HELD_OUT = 16  # complaints, which each job validates on


def make_data() -> tuple[list[Json], list[Json], list[Json]]:
    """Conversations, preference pairs and bare prompts, one of each for every complaint."""
    draw = random.Random(0)
    complaints = list(itertools.product(THINGS, TROUBLES))
    draw.shuffle(complaints)
    conversations, pairs, prompts = [], [], []
    for number, (thing, trouble) in enumerate(complaints):
        messages = [
            {"role": "system", "content": "Help desk."},
            {"role": "user", "content": f"My {thing} {trouble}."},
        ]
        kind = [{"role": "assistant", "content": draw.choice(KIND).format(thing)}]
        curt = [{"role": "assistant", "content": draw.choice(CURT).format(thing)}]
        conversations.append({"messages": messages + (curt if number % 3 else kind)})
        pairs.append(
            {"input": {"messages": messages}, "preferred_output": kind, "non_preferred_output": curt}
        )
        prompts.append({"messages": messages})
    return conversations, pairs, prompts


@contextmanager
def connect() -> Iterator[httpx.Client]:
    url = os.environ.get("MEGATUNE_URL")
    service = nullcontext((url, os.environ["MEGATUNE_API_KEY"])) if url else running_service()
    with service as (url, key):
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url=f"{url.rstrip('/')}/v1", headers=headers, timeout=120) as api:
            yield api


def call(api: httpx.Client, verb: str, path: str, **request: Any) -> Json:
    response = api.request(verb, path, **request)
    if response.is_error:
        sys.exit(response.json()["error"]["message"])
    return response.json()


def run_job(
    api: httpx.Client,
    model: str,
    method: str,
    rows: list[Json],
    held_out: int,
    fields: Json | None = None,
    **settings: Any,
) -> Json:
    """Train on `rows` but for the last `held_out`, which validate. Returns the finished job.

    `fields` go at the top of the request, and `settings` under its method.
    """

    def upload(part: list[Json]) -> str:
        file = (f"{method}.jsonl", "\n".join(map(json.dumps, part)).encode())
        return call(api, "POST", "/files", files={"file": file}, data={"purpose": "fine-tune"})["id"]

    files = {"training_file": upload(rows[:-held_out]), "validation_file": upload(rows[-held_out:])}
    body = {
        "model": model,
        "seed": 0,
        "method": {"type": method, method: settings},
        **files,
        **(fields or {}),
    }
    job = call(api, "POST", "/fine_tuning/jobs", json=body)
    print(f"{method}: {job['id']}", flush=True)
    while job["status"] not in ("succeeded", "failed", "cancelled"):
        time.sleep(1)
        job = call(api, "GET", f"/fine_tuning/jobs/{job['id']}")
    if job["status"] != "succeeded":
        sys.exit(job["error"]["message"] if job["error"] else f"The job was {job['status']}.")
    return job


def run_chain(api: httpx.Client, model: str, max_steps: int | None = None) -> list[Json]:
    conversations, pairs, prompts = make_data()

    def steps(count: int, **more: Any) -> Json:
        return {"max_steps": max_steps or count, "eval_interval": 4, "resumable": False, **more}

    settings = steps(8, batch_size=8, learning_rate=3e-4, eval_samples=0)
    tuned = run_job(api, model, "supervised", conversations, HELD_OUT, hyperparameters=settings)
    tuned_model = tuned["fine_tuned_model"]

    settings = steps(4, batch_size=8, learning_rate=1e-4)
    reward_model = run_job(api, tuned_model, "reward_model", pairs, HELD_OUT, hyperparameters=settings)

    grader = {"type": "reward_model", "name": "kindness", "model": reward_model["fine_tuned_model"]}
    settings = steps(8, batch_size=2, group_size=8, max_new_tokens=12, learning_rate=2e-5, beta=0.05)
    policy = run_job(
        api, tuned_model, "reinforcement", prompts, HELD_OUT, grader=grader, hyperparameters=settings
    )
    return [tuned, reward_model, policy]


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-steps", type=int, help="the steps of each job, for a quick trial")
    return parser.parse_args()


def main() -> None:
    options = parse_options(__doc__)
    with connect() as api:
        _, reward_model, policy = run_chain(api, options.model, options.max_steps)
        accuracy = reward_model["latest_metrics"]["valid_accuracy"]
        print(f"\nThe reward model ranks {accuracy:.0%} of held-out pairs rightly.")
        history = call(api, "GET", f"/fine_tuning/jobs/{policy['id']}/samples")["data"]
        for title, moment in {"Before": history[0], "After": history[-1]}.items():
            print(f"\n{title} reinforcement, rewards and replies to held-out complaints:")
            for sample in moment["samples"]:
                print(f"{sample['reward']:7.2f}  {sample['reply']!r}")
        print(f"\nThe result is {policy['fine_tuned_model']}")


if __name__ == "__main__":
    main()
