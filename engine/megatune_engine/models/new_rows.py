"""The embedding and the head as they are read for a vocabulary that is larger than the one in the model's files."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatune_engine.errors import ConfigError
from megatune_engine.models.new_tokens import NewToken
from megatune_engine.models.quantization import SourceTensor
from megatune_engine.models.tensor_files import TensorHeader
from megatune_engine.system.seeds import derive_seed

# The noise in a new token's row, as a share of the rows' standard deviation. It tells apart tokens that have the same
# pieces, such as <a_1> and <1_a>. On SmolLM2-135M, 77 new labels add 0.002 to the loss of ordinary text with this
# much, 0.015 with 0.5, and 1.05 with 1.
_NOISE = 0.25
_ROWS_AT_ONCE = 4096


def with_vocab_size(config: PreTrainedConfig, size: int) -> PreTrainedConfig:
    """`config` itself if its tables have `size` rows or more."""
    text = config.get_text_config()
    if size <= text.vocab_size:
        return config
    if others := [key for key, value in vars(text).items() if key.startswith("vocab_size_") and value]:
        raise ConfigError(
            f"This model has further tables with a row for each token ({others[0]}), so its vocabulary cannot "
            "grow. Leave out new_tokens, and use tokens that it has in reserve.",
            param="new_tokens",
        )
    grown = copy.deepcopy(config)
    for part in (grown, grown.get_text_config()):
        if "vocab_size" in vars(part) or part is grown.get_text_config():
            part.vocab_size = size
    return grown


@dataclass(frozen=True)
class ExtendedTable(TensorHeader):
    """A stored embedding, head or head's bias, with more rows or with spare ones put to use.

    A new token starts as the mean of its pieces. Any other added row, and every added bias, is the table's mean,
    as after transformers' `resize_token_embeddings`. So an adapter need hold only the new tokens' rows.
    """

    stored: SourceTensor
    tokens: Sequence[NewToken]

    def read(self) -> Tensor:
        stored = self.stored.read()
        mean, spread = _moments(stored)
        added = torch.from_numpy(mean).to(stored.dtype).expand(self.shape[0] - len(stored), *stored.shape[1:])
        table = torch.cat([stored, added])
        if table.ndim == 1:
            return table
        for token in self.tokens:
            pieces = [piece for piece in token.pieces if piece < len(stored)]
            center = stored[pieces].double().numpy().mean(0) if pieces else mean
            noise = np.random.RandomState(derive_seed("new token", token.text) % 2**32).randn(len(mean))
            table[token.id] = torch.from_numpy(center + _NOISE * spread * noise)
        return table


def _moments(table: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation. numpy's sums, unlike torch's, are the same on any number of cores."""
    sums, squares = np.zeros(table.shape[1:]), np.zeros(table.shape[1:])
    for part in table.split(_ROWS_AT_ONCE):
        rows = part.double().numpy()
        sums += rows.sum(0)
        squares += np.square(rows).sum(0)
    mean = sums / len(table)
    return np.asarray(mean), np.sqrt(np.maximum(squares / len(table) - mean**2, 0))
