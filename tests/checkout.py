"""A place to run the manual's shell commands."""

import os
import subprocess
import sys
from pathlib import Path

from testkit.processes import ROOT, free_ports


class Checkout:
    """A folder that stands for a fresh clone and for its user's home."""

    def __init__(self, folder, model_folder):
        self.folder, (self.port,) = folder, free_ports(1)
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / "tiny").symlink_to(model_folder)  # for stock transformers, which knows no models folder
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("MEGATUNE_")
        } | {
            "HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "MEGATUNE_MODELS_DIR": str(model_folder.parent),
            "OMP_NUM_THREADS": "1",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "no_proxy": "127.0.0.1",
        }
        self.options = {"cwd": folder, "env": self.environment}

    def run(self, script):
        script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny").replace(
            ":8000", f":{self.port}"
        )
        shell = ["bash", "-euo", "pipefail", "-c", script]
        result = subprocess.run(shell, capture_output=True, **self.options)
        assert result.returncode == 0, (result.stdout + result.stderr).decode()
        return result.stdout.decode(errors="replace")  # text mode would rewrite a reply's carriage returns
