"""A saved LoRA adapter, in peft's format."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.models.adapter_tensors import (
    KEY_PREFIX,
    NESTED,
    ROWS_KEY,
    expert_paths,
    factor_keys,
    factor_paths,
    in_layers,
    require_fit,
    require_known_kinds,
)
from megatune_engine.models.adapter_variants import (
    PaddedFactor,
    refusal,
    require_plain_lora,
    rescaled,
    scaling_of,
)
from megatune_engine.models.architecture import is_within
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
_PICKLE_NAME = "adapter_model.bin"


def adapter_key(name: str, model: nn.Module) -> str:
    """The key in peft's file of the tensor `name` of a skeleton's `model`.

    For example, `model.layers.0.mlp.up_proj.lora_A.default.weight` is saved as
    `base_model.model.model.layers.0.mlp.up_proj.lora_A.weight`.
    """
    if is_expert_factor(name):
        path, _, own = name.rpartition(".")
        weight, factor = own[: -len(FACTOR_SUFFIXES[0])], own[-1]
        depth = peft_nesting(model.get_submodule(path)).index(weight)
        return f"{KEY_PREFIX}{path}{NESTED * depth}.lora_{factor}.weight"
    if is_token_rows(name):
        return KEY_PREFIX + name.removesuffix(ROWS) + ROWS_KEY
    return KEY_PREFIX + (name.replace(".default.weight", ".weight") if is_factor(name) else name)


def as_saved(name: str, tensor: Tensor) -> Tensor:
    """A skeleton's tensor in the shape that peft's file has."""
    return to_peft(name, tensor) if is_expert_factor(name) else tensor


def require_safetensors(file_names: Collection[str]) -> None:
    if WEIGHTS_NAME in file_names:
        return
    if _PICKLE_NAME in file_names:
        raise refusal(
            f"keeps its weights in {_PICKLE_NAME}, and pickles are never read",
            "Load it with peft and call save_pretrained(), which writes safetensors, and name that folder.",
        )
    raise refusal(f"has no {WEIGHTS_NAME}", "Name the folder or the repository that peft saved it in.")


@dataclass(frozen=True)
class Adapter:
    """A saved adapter, presented as plain LoRA with one rank and one alpha, whatever its peft settings were."""

    folder: Path
    lora: Lora  # its `target_modules` is unset: see `paths`
    has_scalar_head: bool
    tensors: dict[str, StoredTensor | PaddedFactor]  # by `adapter_key`
    token_ids: tuple[int, ...]  # of the rows that it replaces in the embedding and the head

    @classmethod
    def open(cls, folder: Path) -> Self:
        config = read_json(folder / CONFIG_NAME)
        require_plain_lora(config)
        require_safetensors({path.name for path in folder.iterdir()})
        stored = list_tensors(folder / WEIGHTS_NAME)
        has_scalar_head = config.get("task_type") == "SEQ_CLS"
        require_known_kinds(stored, has_scalar_head)
        experts = expert_paths(stored)
        if bool(experts) != bool(config.get("target_parameters")):
            raise refusal("cannot be loaded, as its target_parameters are not both weights of its experts")

        scalings = {path: scaling_of(config, path) for path in factor_paths(stored)}
        shared = max(scalings.values())  # the highest rank, to which the other modules are padded
        if experts and (config.get("rank_pattern") or config.get("alpha_pattern")):
            raise refusal("adapts experts, and has a rank_pattern or an alpha_pattern")
        tensors: dict[str, StoredTensor | PaddedFactor] = dict(stored)
        for path, own in scalings.items():
            a, b = factor_keys(path)
            if not experts and (stored[a].shape[0], stored[b].shape[1]) != (own.rank, own.rank):
                raise refusal(f"does not have the rank {own.rank} at {path}", f"Correct its {CONFIG_NAME}.")
            if own != shared:
                tensors[a], tensors[b] = rescaled(stored[a], stored[b], own, shared)
        precision = read_json(folder / PRECISION_NAME) if (folder / PRECISION_NAME).is_file() else {}
        lora = Lora(
            rank=shared.rank,
            alpha=shared.alpha,
            experts=bool(experts),
            base_precision=precision.get("base_precision", "auto"),
        )
        return cls(folder, lora, has_scalar_head, tensors, _token_ids(config))

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """The paths of the linear modules that it adapts. Experts are not among them."""
        experts = expert_paths(self.tensors)
        return tuple(path for path in factor_paths(self.tensors) if path.removesuffix(NESTED) not in experts)

    def fitted_to(self, model: nn.Module, layers_path: str) -> Self:
        """This adapter, with its keys renamed to the layers' paths in `model`, which has no LoRA yet.

        Refuses an adapter that was not made for this model.
        """
        tensors = {in_layers(key, layers_path): tensor for key, tensor in self.tensors.items()}
        for path in replace(self, tensors=tensors).paths:
            if is_within(path, layers_path):
                continue
            a, b = factor_keys(path)
            if tensors[b].read().any():
                raise refusal(f"adapts {path}, which is not in the decoder layers of its base model")
            # peft also adapts a vision tower's `q_proj`. Training on text leaves its B at zero, so it can go.
            del tensors[a], tensors[b]
        if not (fitted := replace(self, tensors=tensors)).paths:
            raise refusal("adapts no linear module in the decoder layers of its base model")
        fitted.require_modules_in(model)
        return fitted

    def require_modules_in(self, model: nn.Module) -> None:
        """Refuses factors that fit no linear module of `model`. peft itself would only warn of them."""
        modules = dict(model.named_modules())
        for path in self.paths:
            a, b = (self.tensors[key] for key in factor_keys(path))
            require_fit(path, modules.get(path), inputs=a.shape[1], outputs=b.shape[0])

    def continued_as(self, lora: Lora) -> Lora:
        """`lora` with this adapter's rank, alpha and targets, which it may repeat but not contradict."""
        for name in ("rank", "alpha"):
            if getattr(lora, name) not in (None, had := getattr(self.lora, name)):
                raise _contradiction(name, f"{had:g}")
        if (targets := lora.target_modules) is not None:
            covers_every_path = all(any(matches(path, target) for target in targets) for path in self.paths)
            has_no_others = all(any(matches(path, target) for path in self.paths) for target in targets)
            if not (covers_every_path and has_no_others):
                names = sorted(set(map(last_name, self.paths)))
                raise _contradiction("target_modules", ", ".join(names))
        if lora.experts and not self.lora.experts:
            raise _contradiction("experts", "false")
        return replace(lora, alpha=self.lora.alpha, target_modules=self.paths, experts=self.lora.experts)

    def check(self, model: nn.Module, known_names: set[str], *, drops_head: bool) -> None:
        """Refuses an adapter that is damaged, or that has a tensor outside `known_names`, since that would be lost.

        `drops_head` is for a reward model, which has no use for the token rows of a language model's head.
        """
        verify_weights(self.folder)
        keys = {key for key in self.tensors if not (drops_head and key.endswith(ROWS_KEY))}
        if unknown := keys - {adapter_key(name, model) for name in known_names}:
            raise refusal(f"holds {min(unknown)}, which this model has no place for")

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
        raise refusal("trains other tokens in its head than in its embedding")
    if not (isinstance(first, list) and all(type(token) is int and token >= 0 for token in first)):
        raise refusal("has damaged trainable_token_indices", "They must be a list of token ids.")
    return tuple(first)


def _contradiction(name: str, had: str) -> ConfigError:
    return ConfigError(
        f"This job goes on training an adapter whose {name} is {had}. Give the same lora.{name}, or leave "
        "out lora to merge the adapter and train every weight.",
        param=f"lora.{name}",
    )
