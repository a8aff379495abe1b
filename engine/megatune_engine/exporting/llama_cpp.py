"""Runs llama.cpp's converter and quantizer, and says why one of them failed."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatune_engine.errors import CapacityError, ConfigError, EngineError, ModelError
from megatune_engine.reports import Progress, Reporter
from megatune_engine.system.machine import usable_cores

CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_PROGRAM_FOLDERS = ("build/bin", "bin", ".")  # of a CMake build, an installation and a release's archive
_SIGNALS_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_KEPT_BYTES = 2**14  # of a program's output, in which to look for the cause of its failure
_CAUSE_CHARS = 400


class UnsupportedError(ModelError):
    """llama.cpp does not know the model's architecture or its tokenizer."""


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    report: Reporter

    @classmethod
    def find(cls, folder: Path | None, report: Reporter) -> Self:
        if folder is None or not (folder / CONVERTER).is_file():
            state = "has no such file" if folder else "is not set"
            raise ConfigError(
                f"A GGUF export needs llama.cpp's {CONVERTER}, and MEGATUNE_LLAMA_CPP_DIR {state} on the worker. "
                "Set it to a clone of https://github.com/ggml-org/llama.cpp.",
                param="format",
            )
        return cls(folder.absolute(), report)

    @property
    def quantizer(self) -> str | None:
        places = [*(str(self.folder / name) for name in _PROGRAM_FOLDERS), *os.get_exec_path()]
        return shutil.which(QUANTIZER, path=os.pathsep.join(places))

    def convert(self, model: Path, target: Path, options: Sequence[str], *, trust_remote_code: bool) -> None:
        """For some families the converter runs a tokenizer's code. Unless that is trusted, it is kept offline."""
        command = [
            sys.executable,
            str(self.folder / CONVERTER),
            str(model),
            "--outfile",
            str(target),
            *options,
        ]
        self._run(CONVERTER, command, target, {} if trust_remote_code else {"HF_HUB_OFFLINE": "1"})

    def quantize(self, source: Path, target: Path, kind: str, metadata: Mapping[str, int | bool]) -> None:
        assert self.quantizer
        command: list[str | Path] = [self.quantizer]
        for key, value in metadata.items():
            command += ["--override-kv", f"{key}={type(value).__name__}:{str(value).lower()}"]
        self._run(QUANTIZER, [*command, source, target, kind, str(usable_cores())], target, {})

    def _run(
        self, name: str, command: Sequence[str | Path], target: Path, variables: Mapping[str, str]
    ) -> None:
        """Both programs print as they finish each tensor, so their output shows that the work advances."""
        output = b""
        with subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
        ) as process:
            assert process.stdout
            try:
                while piece := process.stdout.read(_KEPT_BYTES):
                    print(piece.decode(errors="replace"), end="", flush=True)
                    output = (output + piece)[-_KEPT_BYTES:]
                    self.report(Progress("converting", target.stat().st_size if target.exists() else 0))
            except BaseException:
                process.kill()
                raise
        if -process.returncode in _SIGNALS_FROM_OUTSIDE:  # not the model's doing, so the worker may try again
            raise subprocess.CalledProcessError(process.returncode, f"llama.cpp's {name}")
        if process.returncode:
            raise _failure(name, process.returncode, output.decode(errors="replace"))


def _failure(name: str, status: int, output: str) -> EngineError:
    cause = _cause_in(output) or f"status {status}"
    said = f'Its {name} said: "{cause}"'
    # numpy and C++ streams each have their own words for a write that the disk did not take.
    if re.search(r"No space left|Disk quota|requested and \d+ written|iostream error", cause):
        return CapacityError(f"The worker's disk filled up while llama.cpp wrote. {said}", param="format")
    if re.search(r"ModuleNotFoundError|ImportError", cause):
        return ConfigError(
            f"llama.cpp lacks a Python package. Install it where MegaTune is installed on the worker. {said}",
            param="format",
        )
    advice = "Update llama.cpp, or export the model in another format."
    if re.search(r"Model \S+ is not supported|(unknown|unsupported) model architecture", cause):
        return UnsupportedError(f"llama.cpp does not know this architecture. {advice} {said}", param="format")
    if re.search(r"pre-tokenizer was not recognized|File not found: \S*tokenizer", cause):
        return UnsupportedError(f"llama.cpp does not know this tokenizer. {advice} {said}", param="format")
    param = "format" if name == CONVERTER else "quantization"
    return ModelError(f"llama.cpp could not convert this model. {said}", param=param)


def _cause_in(output: str) -> str:
    """The last line that names an error, which need not be the very last, with the worker's folders cut out."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    naming = [
        line for line in lines if re.match(r"[\w.]*(Error|Exception)\b|ERROR:|.*failed to quantize:", line)
    ]
    cause = (naming or lines or [""])[-1]
    return re.sub(r"(?<![\w:/.])/(?:[^/\s]+/)+", "", cause)[:_CAUSE_CHARS]
