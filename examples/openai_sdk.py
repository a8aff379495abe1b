"""A script for OpenAI's fine-tuning API, from upload to first reply. Nothing in it is MegaTune's.

With `megatune serve` running, only the base URL, the key and the model's name change:

    export OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=$MEGATUNE_API_KEY
    python examples/openai_sdk.py HuggingFaceTB/SmolLM2-135M-Instruct

The SDK marks `fine_tuning` as deprecated. docs/openai-sdk.md has the tested version, and a script that does without it.
"""

import argparse
import sys
import time
from pathlib import Path

from openai import OpenAI

DATA = Path(__file__).with_name("pirate_train.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    client = OpenAI()

    file = client.files.create(file=DATA, purpose="fine-tune")
    client.files.wait_for_processing(file.id)
    hyperparameters = {"n_epochs": 2, "batch_size": 4, "learning_rate_multiplier": 3}
    job = client.fine_tuning.jobs.create(
        model=model,
        training_file=file.id,
        suffix="pirate",
        seed=1,
        method={"type": "supervised", "supervised": {"hyperparameters": hyperparameters}},
    )

    while job.status not in ("succeeded", "failed", "cancelled"):
        time.sleep(2)
        job = client.fine_tuning.jobs.retrieve(job.id)
        for event in client.fine_tuning.jobs.list_events(job.id, limit=1).data:
            print(f"{job.status}: {event.message}")
    if job.status != "succeeded":
        sys.exit(job.error.message if job.error else f"The job was {job.status}.")

    completion = client.chat.completions.create(
        model=job.fine_tuned_model,
        messages=[{"role": "user", "content": "What is the capital of Germany?"}],
        max_tokens=40,
        temperature=0,
    )
    print(f"{job.fine_tuned_model} says: {completion.choices[0].message.content}")


if __name__ == "__main__":
    main()
