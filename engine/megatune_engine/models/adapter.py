"""A saved LoRA adapter, in peft's format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.models.checksums import verify_weights
from megatune_engine.models.experts import FACTOR_SUFFIXES, from_peft, is_expert_factor, peft_nesting, to_peft
from megatune_engine.models.json_files import read_json
from megatune_engine.models.lora import is_factor, last_name, matches
from megatune_engine.models.tensor_files import StoredTensor, list_tensors
from megatune_engine.models.token_rows import ROWS, is_token_rows, rows_name, with_rows
from megatune_engine.spec import Lora

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
PRECISION_NAME = "base_precision.json"  # peft warns of any key in its own config that it does not know
_KEY_PREFIX, _ROWS_KEY = "base_model.model.", "token_adapter.trainable_tokens_delta"
# Each of these changes what the factors mean.
_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "lora_bias")


def adapter_key(name: str, model: nn.Module) -> str:
    """What peft's file calls a tensor of `model`, which is a skeleton's."""
    if is_expert_factor(name):
        path, _, own = name.rpartition(".")
        weight, factor = own[: -len(FACTOR_SUFFIXES[0])], own[-1]
        depth = peft_nesting(model.get_submodule(path)).index(weight)
        return f"{_KEY_PREFIX}{path}{'.base_layer' * depth}.lora_{factor}.weight"
    if is_token_rows(name):
        return _KEY_PREFIX + name.removesuffix(ROWS) + _ROWS_KEY
    return _KEY_PREFIX + (name.replace(".default.weight", ".weight") if is_factor(name) else name)


def as_saved(name: str, tensor: Tensor) -> Tensor:
    """A skeleton's tensor in the shape that peft's file has."""
    return to_peft(name, tensor) if is_expert_factor(name) else tensor


@dataclass(frozen=True)
class Adapter:
    folder: Path
    lora: Lora  # its targets are full paths
    has_scalar_head: bool
    tensors: dict[str, StoredTensor]  # by `adapter_key`
    token_ids: tuple[int, ...]  # of the rows that it replaces in the embedding and the head

    @classmethod
    def open(cls, folder: Path) -> Self:
        config = read_json(folder / CONFIG_NAME)
        unusual = [variant for variant in _VARIANTS if config.get(variant)]
        if config.get("peft_type") != "LORA" or unusual:
            kind = ", ".join(unusual) or config.get("peft_type")
            raise ModelError(f"The adapter uses {kind}, and only plain LoRA can be loaded.", param="model")
        tensors = list_tensors(folder / WEIGHTS_NAME)
        suffix = ".lora_A.weight"
        paths = [
            key.removeprefix(_KEY_PREFIX).removesuffix(suffix) for key in tensors if key.endswith(suffix)
        ]
        # peft wraps a module of experts twice, once for each of its weights.
        experts = {path.removesuffix(".base_layer") for path in paths if path.endswith(".base_layer")}
        if bool(experts) != bool(config.get("target_parameters")):
            raise ModelError(
                "The adapter's target_parameters are not both weights of its experts, so it cannot be loaded.",
                param="model",
            )
        lora = Lora(
            rank=config["r"],
            alpha=config["lora_alpha"],
            target_modules=tuple(path for path in paths if path.removesuffix(".base_layer") not in experts),
            experts=bool(experts),
            **(read_json(folder / PRECISION_NAME) if (folder / PRECISION_NAME).is_file() else {}),
        )
        return cls(folder, lora, config.get("task_type") == "SEQ_CLS", tensors, _token_ids(config))

    @property
    def paths(self) -> tuple[str, ...]:
        return self.lora.target_modules or ()

    def continued_as(self, lora: Lora) -> Lora:
        """`lora` with this adapter's rank, alpha and targets, which it may repeat but not contradict."""
        for name in ("rank", "alpha"):
            if getattr(lora, name) not in (None, had := getattr(self.lora, name)):
                raise _contradiction(name, f"{had:g}")
        if lora.target_modules is not None:
            hits = [[matches(path, target) for target in lora.target_modules] for path in self.paths]
            if not (all(map(any, hits)) and all(map(any, zip(*hits, strict=True)))):
                names = sorted(set(map(last_name, self.paths)))
                raise _contradiction("target_modules", ", ".join(names))
        if lora.experts and not self.lora.experts:
            raise _contradiction("experts", "false")
        return replace(lora, alpha=self.lora.alpha, target_modules=self.paths, experts=self.lora.experts)

    def check(self, model: nn.Module, known_names: set[str], *, drops_head: bool) -> None:
        """Refuses an adapter that is damaged, or holds anything but `known_names`, which would be lost.

        A reward model drops the head of the language model that it starts from, and that head's rows with it.
        """
        verify_weights(self.folder)
        keys = {key for key in self.tensors if not (drops_head and key.endswith(_ROWS_KEY))}
        if strange := keys - {adapter_key(name, model) for name in known_names}:
            raise ModelError(
                f"The adapter holds {min(strange)}, which this model has no place for.", param="model"
            )

    def replace_rows(self, model: nn.Module, name: str, tensor: Tensor) -> Tensor:
        """The base model's tensor `name`, with any rows that this adapter has for it."""
        if adapter_key(rows := rows_name(name), model) not in self.tensors:
            return tensor
        shape = (len(self.token_ids), tensor.shape[1])
        return with_rows(tensor, self.token_ids, self.read(model, rows, shape))

    def read(self, model: nn.Module, name: str, shape: tuple[int, ...]) -> Tensor:
        key, saved_shape = adapter_key(name, model), as_saved(name, torch.empty(shape, device="meta")).shape
        if (stored := self.tensors.get(key)) is None or stored.shape != saved_shape:
            raise ModelError(
                f"The adapter was not made for this model: it has no {key} of {list(saved_shape)}.",
                param="model",
            )
        return from_peft(name, stored.read(), shape[0]) if is_expert_factor(name) else stored.read()


def _token_ids(config: dict[str, Any]) -> tuple[int, ...]:
    stated = config.get("trainable_token_indices") or []
    first, *others = stated.values() if isinstance(stated, dict) else [stated]
    if any(other != first for other in others):
        raise ModelError("The adapter trains other tokens in its head than in its embedding.", param="model")
    return tuple(first)


def _contradiction(name: str, had: str) -> ConfigError:
    return ConfigError(
        f"This job goes on training an adapter whose {name} is {had}. Give the same lora.{name}, or leave "
        "out lora to merge the adapter and train every weight.",
        param=f"lora.{name}",
    )
