"""A Qwen2 model under RoundPipe, for `benchmarks.peers`. Importing it needs a GPU.

RoundPipe has no preset for Qwen2, so this cuts the model into the sequence of stages that it takes. The loss and the
host's Adam are RoundPipe's own.
"""

import torch
from roundpipe import RoundPipe, RoundPipeRunConfig
from roundpipe.models.function import ChunkedCompileLinearForCausalLMLoss
from roundpipe.optim import Adam
from torch import Tensor, nn
from transformers import PreTrainedModel

# What passes between stages: the hidden states, the rotary cosines and sines, and the tokens.
Carried = tuple[Tensor, tuple[Tensor, Tensor], Tensor]


class RoundPipeTrainer:
    def __init__(self, model: PreTrainedModel, adam_settings: dict[str, float]) -> None:
        stages = nn.Sequential(_Embedding(model), *map(_Layer, model.model.layers), _Loss(model))
        self._pipe = RoundPipe(stages, optim_dtype=torch.float32)
        self._adam = Adam(self._pipe.optim_parameters(), **adam_settings)

    def step(self, tokens: Tensor, *, micro_batches: int, stale: bool) -> float:
        """Returns the loss. With `stale`, the update is still running then."""
        loss = self._pipe.forward_backward(
            input_args=(tokens,),
            loss_fn=lambda mean, _: mean / micro_batches,
            run_config=RoundPipeRunConfig(num_microbatch=micro_batches),
        )
        self._pipe.step(self._update, is_async=stale)
        return loss.item()

    def _update(self) -> None:
        """It does not clip, which would cost the host two more passes over the gradients."""
        self._adam.step()
        self._adam.zero_grad()


class _Embedding(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.embedding, self.rotary = model.model.embed_tokens, model.model.rotary_emb

    def forward(self, tokens: Tensor) -> Carried:
        hidden = self.embedding(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return hidden, self.rotary(hidden, positions), tokens


class _Layer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, carried: Carried) -> Carried:
        hidden, rotary, tokens = carried
        return self.layer(hidden, position_embeddings=rotary), rotary, tokens  # causal, given no mask


class _Loss(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.norm, self.head = model.model.norm, model.lm_head

    def forward(self, carried: Carried) -> Tensor:
        hidden, _, tokens = carried
        return ChunkedCompileLinearForCausalLMLoss(self.norm(hidden), self.head, tokens)
