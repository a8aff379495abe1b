"""Converts between the tensors of a checkpoint's files and those of a model, in both directions.

The two differ in names, and in shape where a model fuses its experts. transformers holds the rules but has no
public way to apply them a tensor at a time, so this module uses its internals, and the version is pinned.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from megatune_engine.errors import ModelError
from megatune_engine.models.experts import Experts
from megatune_engine.models.new_rows import ExtendedTable
from megatune_engine.models.packing import PackedParts, Packing
from megatune_engine.models.quantization import PackedTensor, SourceTensor

Source = SourceTensor | ExtendedTable


@dataclass
class Conversion:
    """How some tensors in the files become some of the model's.

    Most are one tensor, perhaps renamed. In a mixture, every expert's `gate_proj` and `up_proj` become one stack.
    """

    model: PreTrainedModel
    first_name: str  # of the model's tensors that it makes
    converter: WeightConverter | None
    sources: dict[str, Source] = field(default_factory=dict)  # by key
    patterns: dict[str, str] = field(default_factory=dict)  # the converter's pattern that each key matches
    renamed: dict[str, str] = field(default_factory=dict)  # each key, as the converter would write it

    @property
    def bytes(self) -> int:
        return sum(source.bytes for source in self.sources.values())

    def read(self) -> dict[str, Tensor]:
        """The model's tensors, by name."""
        return self._convert({key: source.read() for key, source in self.sources.items()})

    def by_expert(self) -> list[tuple[Experts, "Conversion"]]:
        """One conversion for each expert that the files hold apart, with its place in the stack, or else just this.

        A stack of experts can be tens of gigabytes, and converting it whole would copy it several times.
        """
        first_step = self.converter.operations[0] if self.converter else None
        if not (type(first_step) is MergeModulelist and self._only_joins()):
            return [(..., self)]
        keys: dict[str, list[str]] = {}
        for key, pattern in self.patterns.items():
            keys.setdefault(pattern, []).append(key)
        keys_by_expert = zip(*keys.values(), strict=True)
        return [(slice(index, index + 1), self._subset(own)) for index, own in enumerate(keys_by_expert)]

    def packing(self) -> Packing | None:
        """The format that `read_parts` gives, if the sources are packed alike and need only their rows joined."""
        packed = [source for source in self.sources.values() if isinstance(source, PackedTensor)]
        if len(packed) < len(self.sources) or (self.converter and not self._only_joins()):
            return None
        if self.converter is None:
            return packed[0].packing
        # No block may straddle two sources, so blocks get a height that divides every source's.
        heights = [source.shape[-2] for source in packed] + [source.packing.block[0] for source in packed]
        rows = math.gcd(*heights)
        kinds = {replace(source.packing, block=(rows, source.packing.block[1])) for source in packed}
        packing = kinds.pop()
        return None if kinds or packing.transposed else packing

    def read_parts(self, packing: Packing) -> PackedParts:
        """The model's one tensor, still packed."""
        codes, scales = {}, {}
        for key, source in self.sources.items():
            assert isinstance(source, PackedTensor)
            codes[key], grid = source.read_parts()
            finer = grid.repeat_interleave(source.packing.block[0] // packing.block[0], dim=-2)
            scales[key] = finer[..., : math.ceil(codes[key].shape[-2] / packing.block[0]), :]
        return PackedParts(self._convert(codes)[self.first_name], self._convert(scales)[self.first_name])

    def revert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The files' tensors, by key in the order of `sources`, from the model's."""
        if self.converter is None:
            return dict.fromkeys(self.sources, tensors[self.first_name])
        inverse = self.converter.reverse_transform()
        matches = {name: inverse.rename_source_key(name) for name in sorted(tensors, key=dot_natural_key)}
        for name, (key, pattern) in matches.items():
            inverse.add_tensor(key, name, pattern, tensors[name])
        reverted = self._run(inverse, matches[self.first_name][0])
        # Those keys may differ from the renamed ones by the base model's prefix, which keeps their order.
        keys = sorted(self.sources, key=lambda key: dot_natural_key(self.renamed[key]))
        values = (reverted[key] for key in sorted(reverted, key=dot_natural_key))
        by_key = dict(zip(keys, values, strict=True))
        return {key: by_key[key] for key in self.sources}

    def dry_run(self) -> dict[str, torch.Size]:
        """The shapes that `read` gives. Converts both ways on the meta device, so that saving cannot fail later."""
        shapes = {key: source.shape for key, source in self.sources.items()}
        try:
            converted = self._convert(
                {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
            )
            if {key: tensor.shape for key, tensor in self.revert(converted).items()} != shapes:
                raise ValueError("they could not be saved in the shapes that they came in")
        except (RuntimeError, ValueError, KeyError) as error:
            raise ModelError(
                f"The tensors that make up {self.first_name} cannot be converted: {error}", param="model"
            ) from error
        return {name: tensor.shape for name, tensor in converted.items()}

    def _only_joins(self) -> bool:
        """Whether it only stacks matrices, and puts the rows of one below those of another."""
        operations = self.converter.operations if self.converter else []
        steps = [(type(operation), getattr(operation, "dim", None)) for operation in operations]
        stacking = (MergeModulelist, 0)
        are_matrices = all(len(source.shape) == 2 for source in self.sources.values())
        return are_matrices and steps in ([stacking], [stacking, (Concatenate, 1)], [(Concatenate, 0)])

    def _subset(self, keys: tuple[str, ...]) -> "Conversion":
        sources = {key: self.sources[key] for key in keys}
        patterns = {key: self.patterns[key] for key in keys}
        return replace(self, sources=sources, patterns=patterns)

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.first_name: tensors.popitem()[1]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.first_name, key, pattern, tensors.pop(key))
        return self._run(converter, self.first_name)

    def _run(self, converter: WeightConverter, first_name: str) -> dict[str, Tensor]:
        results = converter.convert(first_name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def find_conversions(
    model: PreTrainedModel, sources: Mapping[str, SourceTensor]
) -> tuple[list[Conversion], dict[str, SourceTensor]]:
    """Matches keys as `from_pretrained` does. Also returns the tensors that `model` has no place for."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    places, prefix = model.state_dict(), model.base_model_prefix

    conversions: dict[str, Conversion] = {}
    unexpected: dict[str, SourceTensor] = {}
    for key in sorted(sources, key=dot_natural_key):
        renamed, _ = rename_source_key(key, renamings, [])
        name, pattern = rename_source_key(renamed, [], converters, prefix, places)
        if name not in places and key in places:
            name, pattern = key, None
        if name not in places:
            unexpected[key] = sources[key]
            continue
        conversion = conversions.setdefault(name, Conversion(model, name, by_pattern.get(pattern)))
        conversion.sources[key] = sources[key]
        conversion.patterns[key], conversion.renamed[key] = pattern, renamed
    return list(conversions.values()), unexpected
