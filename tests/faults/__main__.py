"""The long run: `python -m tests.faults [--faults 100] [--seed 0] [--toy]`."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from tests.faults.campaign import start_campaign


def main():
    parser = argparse.ArgumentParser(
        description="Train through seeded faults, and check that nothing is lost."
    )
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--toy", action="store_true", help="use the toy trainer in place of the engine")
    options = parser.parse_args()

    folder, models_dir, began = Path(tempfile.mkdtemp(prefix="megatune-faults-")), None, time.monotonic()
    print(f"Logs are in {folder}, and stay there if a check fails.", flush=True)
    if not options.toy:
        from testkit.tiny_models import save_tiny_model

        models_dir = save_tiny_model(folder / "models/tiny", attention_dropout=0.1).parent
    with start_campaign(folder, options.seed, lease_seconds=6, models_dir=models_dir) as campaign:
        campaign.run(options.faults, log=lambda line: print(line, flush=True))
    print(
        f"{campaign.struck.total()} faults in {time.monotonic() - began:.0f} s: all {len(campaign.jobs)} jobs equal "
        f"their unbroken runs. {campaign.resumed} failures named their cause and were resumed."
    )
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
