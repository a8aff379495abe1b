"""From the last hidden state to scores, a chunk of tokens at a time: whole logits would not fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.func import functional_call

from megatune_engine.layers.batches import MicroBatch
from megatune_engine.layers.outer_model import OuterModel
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.store.units import Weights
from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.objectives import Shortlist, ShortlistObjective, TokenObjective, TopK
from megatune_engine.system.compiler import UNCOMPILED, Compiler

# "finished": the model caps, scales or cuts its logits after the head.
HeadKind = Literal["logits", "finished", "scalar"]


@dataclass(frozen=True)
class Head:
    kind: HeadKind
    skeleton: Skeleton
    outer_model: OuterModel

    def __call__(self, weights: Weights, features: Tensor) -> Tensor:
        if self.kind == "finished":
            return self.outer_model.finish(weights, features)
        prefix, aliases = f"{self.skeleton.head_path}.", self.skeleton.aliases
        head = self.outer_model.head
        bound = {name: weights[aliases.get(prefix + name, prefix + name)] for name in head.state_dict()}
        return functional_call(head, bound, (features,))


@dataclass
class HeadPass:
    """The head over a step's micro-batches, filling in `scores`, `is_top` and, going backward, `losses`.

    With a `shortlist`, it also fills in `listed_tokens` and `listed_log_probs`.
    """

    head: Head
    weights: Weights
    batches: Sequence[MicroBatch]
    compiler: Compiler
    chunk_tokens: int
    temperature: float
    shortlist: Shortlist | TopK | None = None

    def __post_init__(self) -> None:
        count = sum(len(batch.scored) for batch in self.batches)
        self.scores = torch.empty(count, device=self.batches[0].tokens.device)
        self.losses = torch.empty_like(self.scores)
        self.is_top = torch.zeros_like(self.scores, dtype=torch.bool)  # the token is the model's first choice
        match self.shortlist:
            case Shortlist(tokens):
                self.listed_tokens = tokens
            case TopK(k):
                self.listed_tokens = self.scores.new_empty((count, k), dtype=torch.int32)
            case None:
                self.listed_tokens = self.scores.new_empty((count, 0), dtype=torch.int32)
        self.listed_log_probs = self.scores.new_zeros((count, self.listed_tokens.shape[1] + 1))

    def score(self, batch: MicroBatch, features: Tensor) -> None:
        for chunk in self._chunks(batch):
            output = self.head(self.weights, features[chunk])
            self._read(output, batch, chunk)
            if self.shortlist:
                self._read_shortlist(output, batch.order[chunk])

    def backward(
        self,
        batch: MicroBatch,
        features: Tensor,
        objective: TokenObjective | ShortlistObjective,
        drain: GradientDrain,
    ) -> Tensor:
        """Returns the gradient of `features`."""

        # A function, so that one chunk's logits are gone before the next's are made.
        def through(chunk: slice) -> Tensor:
            piece, index = features[chunk].detach().requires_grad_(), batch.order[chunk]
            output = self.head(self.weights, piece)
            scores, from_scores = self._read(output, batch, chunk)
            if isinstance(objective, ShortlistObjective):
                pooled, from_pooled = self._read_shortlist(output, index)
                log_probs = pooled.requires_grad_().log_softmax(-1)
                losses = objective.token_losses(scores.requires_grad_(), log_probs, index)
                of_pooled, of_scores = torch.autograd.grad(losses.sum(), [pooled, scores], allow_unused=True)
                output_gradient = from_pooled(of_pooled)
                if of_scores is not None:
                    output_gradient += from_scores(of_scores)
            else:
                losses = objective.token_losses(scores.requires_grad_(), index)
                output_gradient = from_scores(torch.autograd.grad(losses.sum(), scores)[0])
            self.losses[index] = losses.detach()
            return drain.backward([output], [output_gradient], self.weights, [piece])[0]

        gradient = torch.empty_like(features)
        for chunk in self._chunks(batch):
            gradient[chunk] = through(chunk)
        return gradient

    def _chunks(self, batch: MicroBatch) -> Iterator[slice]:
        size = max(1, self.chunk_tokens // 2) if self.shortlist else self.chunk_tokens  # it copies the logits
        for start in range(0, len(batch.scored), size):
            yield slice(start, start + size)

    def _read(
        self, output: Tensor, batch: MicroBatch, chunk: slice
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Record a chunk's scores. Returns them, and a function from their gradient to that of the head's `output`."""
        targets, index = batch.targets[chunk], batch.order[chunk]
        if self.head.kind == "scalar":
            scores = self.scores[index] = output.detach()[:, 0].float()
            return scores, lambda gradient: gradient[:, None].to(output.dtype)

        run = partial(self._run, self.temperature)
        scores, normalizer, is_top = run(_log_probabilities, output, targets)
        self.scores[index], self.is_top[index] = scores, is_top
        return scores, lambda gradient: run(_logit_gradient, output, targets, normalizer, gradient)

    def _read_shortlist(self, logits: Tensor, index: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """As `_read`, for the shortlist: the listed tokens' logits, and one more that stands for all the others."""
        assert self.shortlist
        if isinstance(self.shortlist, TopK):
            likeliest = logits[:, : self.shortlist.vocabulary].topk(self.shortlist.k)
            self.listed_tokens[index] = likeliest.indices.int()
        run, tokens = partial(self._run, self.shortlist.temperature), self.listed_tokens[index].long()
        pooled = run(_pooled_logits, logits, tokens)
        self.listed_log_probs[index] = pooled.log_softmax(-1)
        return pooled, lambda gradient: run(_pooled_gradient, logits, tokens, pooled, gradient)

    def _run(self, temperature: float, kernel: Callable, *tensors: Tensor) -> Any:
        count = len(tensors[0])
        compiler = self.compiler if count > 1 else UNCOMPILED  # a size of 1 gets a graph of its own
        varying = (compiler.mark_dynamic(tensor.detach(), count) for tensor in tensors)
        return compiler.run(kernel, *varying, temperature)


def _log_probabilities(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    normalizer = (logits.float() / temperature).logsumexp(-1)
    scores = logits.gather(-1, targets[:, None])[:, 0].float() / temperature - normalizer
    return scores, normalizer, logits.argmax(-1) == targets


def _logit_gradient(
    logits: Tensor, targets: Tensor, normalizer: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    """The gradient of `_log_probabilities`, by hand: it compiles to one pass over the logits, with no fp32 copy."""
    probabilities = (logits.float() / temperature - normalizer[:, None]).exp()
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    slope = torch.where(is_target, 1 - probabilities, -probabilities)
    return (slope * (gradient / temperature)[:, None]).to(logits.dtype)


def _pooled_logits(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """The unlisted tokens get a log-sum-exp of their own, since one minus the listed probabilities may round to 0."""
    others = (logits.scatter(-1, tokens, -torch.inf).float() / temperature).logsumexp(-1, keepdim=True)
    return torch.cat([logits.gather(-1, tokens).float() / temperature, others], -1)


def _pooled_gradient(
    logits: Tensor, tokens: Tensor, pooled: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    gradient = gradient / temperature
    shares = (logits.float() / temperature - pooled[:, -1:]).exp()  # of the others' bucket
    return (shares * gradient[:, -1:]).to(logits.dtype).scatter(-1, tokens, gradient[:, :-1].to(logits.dtype))
