"""What to export, as plain data that imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatune_engine.spec import ModelSource

Quantization = Literal["f16", "bf16", "q8_0", "q4_k_m"]


@dataclass(frozen=True, kw_only=True)
class ConversionSpec:
    model: ModelSource  # a checkpoint: a whole model's folder, or an adapter on its base
    format: Literal["merged", "gguf"]
    quantization: Quantization | None = None
    llama_cpp_dir: Path | None = None


@dataclass(frozen=True, kw_only=True)
class HubRepo:
    repo: str
    private: bool = True


@dataclass(frozen=True, kw_only=True)
class PushSpec:
    files: Path  # the folder that users would download
    to: HubRepo
