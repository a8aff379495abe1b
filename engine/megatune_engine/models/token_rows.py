"""Trains a few tokens' rows of a frozen embedding and head, as peft's `trainable_token_indices` does.

The rows replace those of the table, and are saved in peft's format. peft's own module copies the whole table in every
call and takes the whole table's gradient, which would not fit in the memory plan. The modules here touch only the rows.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatune_engine.errors import ConfigError

ROWS = "trainable_tokens"  # the parameter's name, beside the table's `weight`


def add_token_rows(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """A head that is tied to the embedding shares its rows too. A reward model's head has none."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not can_train_tokens(model):
        raise ConfigError(
            "This model's embedding or head is not a plain table, so single tokens cannot be trained.",
            param="lora.train_tokens",
        )
    rows_of_table: dict[int, nn.Parameter] = {}
    for module, mixin in ((embedding, _EmbeddingWithRows), (head, _HeadWithRows)):
        if module is None:
            continue
        table, kind = module.weight, type(module)
        if max(token_ids) >= len(table):
            raise ConfigError(
                f"The token with the id {max(token_ids)} has no row: the model has only {len(table)}.",
                param="lora.train_tokens",
            )
        if id(table) not in rows_of_table:
            rows_of_table[id(table)] = nn.Parameter(table.new_empty(len(token_ids), table.shape[1]))
        module.register_parameter(ROWS, rows_of_table[id(table)])
        module.register_buffer("token_ids", torch.tensor(token_ids, device="cpu"), persistent=False)
        # A family's own subclass comes before the mixin, so that a scaled embedding scales these rows too.
        module.__class__ = mixin if kind is mixin.__base__ else type(kind.__name__, (kind, mixin), {})


def can_train_tokens(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    plain_head = head is None or type(head).forward is nn.Linear.forward
    return plain_head and isinstance(model.get_input_embeddings(), nn.Embedding)


def table_names(model: PreTrainedModel) -> list[str]:
    """The embedding's weight, and then the head's if it gives logits."""
    paths = {module: path for path, module in model.named_modules()}
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{paths[module]}.weight" for module in modules if module in paths]


def is_token_rows(name: str) -> bool:
    return name.endswith(f".{ROWS}")


def rows_name(table: str) -> str:
    """What the rows would be called if `table`, the name of any tensor, had some."""
    return f"{table.removesuffix('.weight')}.{ROWS}"


def with_rows(table: Tensor, token_ids: Sequence[int], rows: Tensor) -> Tensor:
    """An fp32 copy of `table`, in which `rows` replace those of `token_ids`."""
    return table.to(torch.float32, copy=True).index_copy_(0, torch.tensor(token_ids), rows.float())


class _EmbeddingWithRows(nn.Embedding):
    token_ids: Tensor  # ascending
    trainable_tokens: Tensor

    def forward(self, input: Tensor) -> Tensor:
        places = torch.searchsorted(self.token_ids, input.contiguous()).clamp(max=len(self.token_ids) - 1)
        is_trained = self.token_ids[places] == input
        return torch.where(
            is_trained[..., None], F.embedding(places, self.trainable_tokens), super().forward(input)
        )


class _HeadWithRows(nn.Linear):
    token_ids: Tensor
    trainable_tokens: Tensor

    def forward(self, input: Tensor) -> Tensor:
        """Adding the rows' change needs no copy of the logits or of their gradient. Overwriting would."""
        change = F.linear(input, self.trainable_tokens - self.weight[self.token_ids])
        return super().forward(input).index_add_(-1, self.token_ids, change)
