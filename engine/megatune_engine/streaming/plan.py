"""How a step spends the GPU's memory. No choice here changes what it computes, beyond rounding."""

from dataclasses import dataclass

from megatune_engine.store.units import Unit, Units


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    micro_batch_tokens: int = 2048
    head_chunk_tokens: int = 512
    cached_units: int = 0
    spread_cache: bool = False
    update_window: int | None = None  # the elements of streamed state that the GPU updates at a time, if any
    deferred_units: int = 0  # the first that stream; their moments are written during the next backward pass
    activation_bytes: int | None = None  # kept on the GPU; the rest spills to the host. None keeps all
    layers_keeping_projections: int = 0  # the last ones; it saves time only when compiled
    tile_tokens: int | None = None  # longer rows run uncompiled, and in tiles where they can
    attention_bytes: int = 0  # of the results of those rows' attention, kept among the activations
    compiled: bool = False
    expert_group: int | None = (
        None  # the experts that travel at once. None sends each layer whole, as tiles need
    )
    # Tokens that a group serves in one trip, in whole micro-batches. A longer step sends the groups again.
    routed_tokens: int | None = None

    def cached(self, units: Units) -> list[Unit]:
        """The first units gain most from the cache, since no forward pass comes before them to hide their update.

        In a small step a layer also takes longer to travel than to run. A spread cache holds the units around the
        layers and every few layers, so that the others travel while those run.
        """
        if not self.spread_cache:
            return units.in_order[: self.cached_units]
        around, depth = list(dict.fromkeys([units.root, units.embedding, units.head])), len(units.layers)
        count = min(self.cached_units - len(around), depth)
        return around[: self.cached_units] + [units.layers[index * depth // count] for index in range(count)]

    def first_to_travel(self, layer: Unit) -> Unit:
        """All of a layer, or all but its experts."""
        return layer.without_experts if self.expert_group else layer

    def expert_trips(self, tokens: int) -> int:
        """Of each group, each way, in a step of this size."""
        return -(-tokens // (self.routed_tokens or tokens))

    def copies_at_once(self, top_k: int) -> int:
        """Of tokens, in a group of experts. This many take about half the memory of a micro-batch's."""
        return self.micro_batch_tokens * max(1, top_k // 2)

    def tiles(self, length: int) -> bool:
        return self.tile_tokens is not None and length > self.tile_tokens

    def keeps_projections(self, layer: int, depth: int) -> bool:
        return layer >= depth - self.layers_keeping_projections
