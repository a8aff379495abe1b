"""Before any training on a GPU: hold the kernels and compiled graphs that will train against plain PyTorch.

The first layer of each kind runs forward and backward on its real weights and on random rows (`probe`). Its outputs and
gradients may be only a few times as far from plain fp32 as plain bf16 is (`layer_comparison`). To fit in memory, its
experts repeat the weights of the first few (`checked_layer`).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megatune_engine.layers.masks import RowMask
from megatune_engine.layers.templates import LayerTemplate
from megatune_engine.layers.trees import leaves
from megatune_engine.streaming.activations import Activations
from megatune_engine.streaming.checks.checked_layer import CheckedLayer
from megatune_engine.streaming.checks.layer_comparison import Comparison, LayerRun
from megatune_engine.streaming.checks.probe import Probe
from megatune_engine.streaming.checks.self_check import StreamingMode, cause_of
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.compiler import Compiler

# Odd, so that rows end inside a kernel's blocks, and no other dimension has the size of the tokens'.
_LONGEST_ROW, _FEWEST_TOKENS = 701, 512
# Rounding can be unlucky, so a fault is a tensor that is off on the rows of every seed.
_SEEDS = (0, 1, 2)


def applies_to(device: torch.device) -> bool:
    """Only a GPU needs this check. A CPU trains uncompiled and in fp32, which `self_check` has covered."""
    return device.type == "cuda"


def find_mismatch(
    mode: StreamingMode, feed: WeightFeed, plan: StepPlan, compiler: Compiler, *, dropout: bool
) -> str | None:
    """What is wrong, if anything is. A kernel that cannot run on this GPU counts too."""
    check, device = _Check(mode, feed, plan, compiler, dropout), feed.streams.device
    suspects: set[int] | None = None
    try:
        for seed in _SEEDS:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(seed)
                found = list(check.comparisons(seed))
            # Every seed gives the same comparisons in the same order.
            failed = {index for index, comparison in enumerate(found) if comparison.excess > 1}
            suspects = failed if suspects is None else suspects & failed
            if not suspects:
                return None
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return cause_of(failure)
    finally:
        feed.streams.synchronize()
    worst = max((found[index] for index in suspects or ()), key=lambda comparison: comparison.excess)
    return (
        f"in layer {worst.layer}, {worst.name} is off by {worst.error:.1%} from plain PyTorch's, "
        f"where rounding explains {worst.rounding:.1%}"
    )


@dataclass(frozen=True)
class _Check:
    mode: StreamingMode
    feed: WeightFeed
    plan: StepPlan
    compiler: Compiler
    dropout: bool

    def comparisons(self, seed: int) -> Iterator[Comparison]:
        """The probes pass through the layers in order, so that each layer is checked on real inputs."""
        model, units = self.mode.head.outer_model, self.feed.store.units
        probes = self._probes(seed)
        kinds: dict[tuple, list[int]] = {}
        for layer, template in enumerate(model.layers):
            kinds.setdefault(_kind(template, probes[0].trace.calls[layer]), []).append(layer)
        # Keeping projections makes another backward graph. The first layer of a kind tries all that its kind uses.
        checked = {
            layers[0]: {self.plan.keeps_projections(layer, len(units.layers)) for layer in layers}
            for layers in kinds.values()
        }
        for layer in range(max(checked) + 1):
            subject = CheckedLayer(layer, self.mode, self.feed, self.plan)
            for probe in probes:
                run = LayerRun(layer, subject, probe, self.compiler, dropout=self.dropout)
                if layer in checked:
                    yield from run.compare(checked[layer])
                run.advance()
            del subject, run  # before the next layer's arrive

    def _probes(self, seed: int) -> list[Probe]:
        """A full micro-batch of ragged rows, and a small one of equal rows, which have a kernel of their own."""
        config, units = self.mode.head.skeleton.model.config.get_text_config(), self.feed.store.units
        tokens = max(self.plan.micro_batch_tokens, _FEWEST_TOKENS)
        positions = max(0, getattr(config, "max_position_embeddings", None) or 0) or _LONGEST_ROW
        longest = (min(_LONGEST_ROW, tokens // 3, positions) - 1) | 1
        count = (tokens // longest - 1) | 1
        ragged = [longest] * (count - 2) + [longest // 3 | 1, longest // 10 | 1]
        weights = self.feed.hold(units.root) | self.feed.hold(units.embedding)
        activations = Activations(self.feed.streams, None)
        return [
            Probe(lengths, seed, self.mode, weights, activations, self.compiler)
            for lengths in (ragged, [longest // 2 | 1] * 3)
        ]


def _kind(template: LayerTemplate, arguments: Any) -> tuple:
    """Layers of one kind run the same code on the same shapes."""
    switches = [
        (type(module).__name__, *(each for each in vars(module).items() if isinstance(each[1], bool | str)))
        for module in template.module.eval().modules()
    ]
    shapes = [(name, each.shape, each.requires_grad) for name, each in template.module.named_parameters()]
    given = [leaf.span if isinstance(leaf, RowMask) else type(leaf) for leaf in leaves(arguments)]
    return tuple(switches), tuple(shapes), tuple(given), tuple(template.output_spec.writes)
