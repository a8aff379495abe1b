"""One micro-batch on its way through the layers: the tensors that it has between them, and their gradients."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.masks import RowMask
from megatune_engine.layers.templates import LayerInputs
from megatune_engine.layers.trace import Slot, Trace
from megatune_engine.layers.trees import map_leaves
from megatune_engine.streaming.activations import Activations
from megatune_engine.system.compiler import Compiler


class MicroBatchState:
    """Layers are numbered from 0, and the head counts as one more after them."""

    def __init__(
        self, number: int, batch: MicroBatch, trace: Trace, activations: Activations, compiler: Compiler
    ) -> None:
        self.number, self.batch = number, batch
        self._trace, self._activations, self._compiler = trace, activations, compiler

    def put_outputs(self, source: int, outputs: Any) -> None:
        """Keep those of a layer's `outputs` that a later layer or the head will read."""
        for slot in self._trace.outputs_of(source):
            self._activations.put((self, slot), outputs[slot.index])

    def inputs(self, layer: int) -> dict[Slot, Tensor]:
        return {slot: self._activations.get((self, slot)) for slot in self._trace.inputs[layer]}

    def drop_inputs(self, layer: int, *, going_back: bool) -> None:
        """Free the inputs that no layer further on, in that direction, will read."""
        for slot in self._trace.inputs[layer]:
            if self._trace.readers[slot][0 if going_back else -1] == layer:
                self._activations.drop((self, slot))

    def call(
        self, layer: int, inputs: dict[Slot, Tensor], experts_output: Tensor | None = None
    ) -> LayerInputs:
        arguments = map_leaves(
            lambda leaf: inputs[leaf] if isinstance(leaf, Slot) else leaf, self._trace.calls[layer]
        )
        return LayerInputs(
            map_leaves(self.mark_dynamic, arguments),
            self.mark_dynamic_rows(self.batch.is_token),
            self.mark_dynamic(self.batch.positions),
            None if experts_output is None else self.mark_dynamic_rows(experts_output),
        )

    def put_projections(self, layer: int, outputs: dict[str, list[Tensor]]) -> None:
        for path, produced in outputs.items():
            for output in produced:
                self._activations.put((self, layer, path), output)

    def take_projections(self, layer: int, paths: Iterable[str]) -> dict[str, Tensor]:
        return self._take({path: (self, layer, path) for path in paths})

    def add_gradient(self, slot: Slot, gradient: Tensor) -> None:
        key = (self, slot, "gradient")
        total = gradient + self._activations.take(key) if key in self._activations else gradient
        self._activations.put(key, total.contiguous())  # a compiled graph serves only one layout

    def take_gradients(self, source: int) -> dict[int, Tensor]:
        """The gradients of the outputs of `source`, by their index."""
        return self._take({slot.index: (self, slot, "gradient") for slot in self._trace.outputs_of(source)})

    def prefetch(self, layer: int) -> None:
        """Start to bring back whatever of this layer's has been spilled."""
        self._activations.prefetch((self, slot) for slot in self._trace.inputs[layer])
        self._activations.prefetch((self, slot, "gradient") for slot in self._trace.outputs_of(layer))

    def mark_dynamic(self, leaf: Any) -> Any:
        """Tell the compiler that micro-batches differ in their counts of tokens and of rows."""
        if isinstance(leaf, Tensor):
            rows, length = self.batch.tokens.shape
            self._compiler.mark_dynamic(leaf, length)
            if rows > 1 and length in leaf.shape:
                self._compiler.mark_dynamic(leaf, rows)
        elif isinstance(leaf, RowMask):
            self._compiler.mark_dynamic(leaf.boundaries, len(leaf.boundaries))
        return leaf

    def mark_dynamic_rows(self, tensor: Tensor) -> Tensor:
        """The same, for a tensor that has one row for each token."""
        return self._compiler.mark_dynamic(tensor, len(self.batch.is_token))

    def _take(self, keys: dict[Any, Any]) -> dict[Any, Tensor]:
        kept = {name: key for name, key in keys.items() if key in self._activations}
        return {name: self.mark_dynamic(self._activations.take(key)) for name, key in kept.items()}
