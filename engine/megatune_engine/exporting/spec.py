"""What to export, as plain data that imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from megatune_engine.errors import ConfigError
from megatune_engine.rules import one_of
from megatune_engine.spec import ModelSource

# llama.cpp's usual types, from the largest to the smallest. None of them needs an importance matrix.
Quantization = Literal[
    "f32",
    "bf16",
    "f16",
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q5_0",
    "q4_k_m",
    "q4_k_s",
    "q4_0",
    "iq4_nl",
    "iq4_xs",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
]
# A fine-tune is a small change to the weights, and coarser types can round much of it away.
DEFAULT_QUANTIZATION: Quantization = "q8_0"


@dataclass(frozen=True, kw_only=True)
class ConversionSpec:
    model: ModelSource  # a checkpoint: a whole model's folder, or an adapter on its base
    format: Literal["merged", "gguf"]
    quantization: Quantization | None = None
    llama_cpp_dir: Path | None = None

    def __post_init__(self) -> None:
        one_of("merged", "gguf").require(self, "format")
        one_of(*get_args(Quantization)).require(self, "quantization")
        if self.quantization and self.format != "gguf":
            raise ConfigError("quantization applies only to the format gguf.", param="quantization")


@dataclass(frozen=True, kw_only=True)
class HubRepo:
    repo: str  # `owner/name`, or a name under the account of the token
    private: bool = True

    def __post_init__(self) -> None:
        from huggingface_hub.errors import HFValidationError  # slow to import, and only a push needs it
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(self.repo)
        except HFValidationError as error:
            raise ConfigError(
                f"{self.repo[:200]!r} is not a Hugging Face repository id, which looks like my-org/my-model: "
                "letters, digits, '-', '_' and '.', with at most 96 in the name.",
                param="push_to_hub.repo",
            ) from error


@dataclass(frozen=True, kw_only=True)
class PushSpec:
    files: Path  # the folder that users would download
    to: HubRepo
