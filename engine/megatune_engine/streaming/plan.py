"""How a step spends the GPU's memory.

Without dropout, every plan gives the same gradients, up to rounding. With dropout, the random masks depend on how rows
are cut into micro-batches, tiles and groups of experts, so another plan draws other masks, as another seed would.
"""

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
    # How many experts travel at once. None sends each layer whole, which tiles need.
    expert_group: int | None = None
    # Tokens that a group serves in one trip, in whole micro-batches. A longer step sends the groups again.
    routed_tokens: int | None = None

    def cached(self, units: Units) -> list[Unit]:
        """The units that stay on the GPU.

        The first gain most, since no forward pass comes before them to hide their update. In a small step a layer
        also takes longer to travel than to run. So a spread cache holds the root, the embedding, the head and every
        few layers, and the others travel while those run.
        """
        if not self.spread_cache:
            return units.in_order[: self.cached_units]
        around, depth = list(dict.fromkeys([units.root, units.embedding, units.head])), len(units.layers)
        count = min(self.cached_units - len(around), depth)
        return around[: self.cached_units] + [units.layers[index * depth // count] for index in range(count)]

    def first_to_travel(self, layer: Unit) -> Unit:
        """What is sent when a layer's turn comes: all of it, or all but the experts that follow in groups."""
        return layer.without_experts if self.expert_group else layer

    def expert_trips(self, tokens: int) -> int:
        """How often each group of experts is sent in one pass, forward or backward, over a step of this size."""
        return -(-tokens // (self.routed_tokens or tokens))

    def copies_at_once(self, top_k: int) -> int:
        """How many copies of tokens a group of experts takes in one call: about half of what a micro-batch makes."""
        return self.micro_batch_tokens * max(1, top_k // 2)

    def tiles(self, length: int) -> bool:
        """Whether a row of this length runs in tiles."""
        return self.tile_tokens is not None and length > self.tile_tokens

    def keeps_projections(self, layer: int, depth: int) -> bool:
        return layer >= depth - self.layers_keeping_projections
