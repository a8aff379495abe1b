"""Finds the tokens that a job's data needs, but that the model was never trained on.

A base model often ships a chat template whose tokens were only reserved. Pretraining pushes all such rows of the head
the same way, until they are alike. No adapter on the layers can then make one of them likelier than the others, so
the tuned model would never end its turn.
"""

import numpy as np
import torch
from torch import Tensor

from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.inventory import Inventory, take_inventory
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.models.token_rows import rows_name, table_names
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Reporter
from megatune_engine.store.host_store import HostStore
from megatune_engine.system.seeds import derive_seed

# Distances to the nearest other row, as shares of a typical row's distance from the mean. In SmolLM2 135M and 360M,
# the end of a turn has 0.02 and 0.07 in the base models and 0.20 and 0.16 once tuned. A word has 0.5 or more.
_ALIKE_IN_THE_HEAD = 0.1
_ALIKE_IN_THE_EMBEDDING = 0.01  # the layers can learn to read any row that differs at all
_ROWS_AT_ONCE = 8192

Untrained = dict[str, list[int]]
"""Token ids, by the name of the table in which their rows are untrained."""


def find_untrained_tokens(job: PreparedJob, report: Reporter) -> Untrained:
    """Among the tokenizer's added tokens. It reads the model's embedding and head, and downloads them if need be."""
    read, written = _added_tokens_in_use(job)
    return untrained_among(read, written, job.files, job.skeleton, report) if read else {}


def untrained_among(
    read: list[int], written: list[int], files: ModelFiles, skeleton: Skeleton, report: Reporter
) -> Untrained:
    """`read` are the tokens to check in the embedding, and `written` those to check in the head."""
    names = [skeleton.aliases.get(name, name) for name in table_names(skeleton.model)]
    if not all(name in skeleton.tensors for name in names):
        return {}  # its tokens have no rows of their own to compare
    inventory, (embedding, *heads) = take_inventory(files, skeleton, report), names
    table = _read_tensor(inventory, embedding)
    found = {embedding: _alike(table, read, _ALIKE_IN_THE_EMBEDDING)}
    for head in heads:
        table = table if head == embedding else _read_tensor(inventory, head)
        found[head] = sorted({*found.get(head, ()), *_alike(table, written, _ALIKE_IN_THE_HEAD)})
    return {name: token_ids for name, token_ids in found.items() if token_ids}


def set_rows_apart(untrained: Untrained, skeleton: Skeleton, store: HostStore, seed: int) -> None:
    """Moves each untrained row that is to train as far as rows typically differ, in a random direction.

    The layers can then single the token out from the first step. At LoRA's learning rate, training alone would take
    hundreds of steps to move the row so far.
    """
    for table, token_ids in untrained.items():
        for token in set(token_ids).intersection(skeleton.token_ids):
            generator = torch.Generator().manual_seed(derive_seed(seed, table, token))
            rows, spread = store.read(rows_name(table)).clone(), _sample(store.read(table)).std(0)
            rows[skeleton.token_ids.index(token)] += spread * torch.randn(spread.shape, generator=generator)
            store.write(rows_name(table), rows)


def _added_tokens_in_use(job: PreparedJob) -> tuple[list[int], list[int]]:
    """Those in the data, and those of them that carry loss."""
    tokenizer = job.renderer.tokenizer
    is_read, is_written = np.zeros((2, max(tokenizer.get_vocab().values()) + 1), dtype=np.bool_)
    for example in job.training.distinct():
        for row in example.rows:
            is_read[row.tokens] = is_written[row.tokens[row.trained]] = True
    adapted = job.skeleton.adapter.token_ids if job.skeleton.adapter else ()  # it has trained these
    set_apart = {*adapted, *(token.id for token in job.files.new_tokens)}
    added = [each for each in tokenizer.added_tokens_decoder if each not in set_apart]
    return [each for each in added if is_read[each]], [each for each in added if is_written[each]]


def _read_tensor(inventory: Inventory, name: str) -> Tensor:
    item = next(item for item in inventory.items if name in item.names.values())
    key = next(key for key, each in item.names.items() if each == name)
    return item.conversion.read()[key]


def _sample(table: Tensor) -> Tensor:
    return table[:: max(1, len(table) // _ROWS_AT_ONCE)].float()


def _alike(table: Tensor, token_ids: list[int], share: float) -> list[int]:
    """Those of the tokens whose row is next to another row, or next to zero."""
    sample = _sample(table)
    limit = share * (sample - sample.mean(0)).norm(dim=1).median()
    rows = table[token_ids].float()
    near = sum((torch.cdist(rows, part.float()) < limit).sum(1) for part in table.split(_ROWS_AT_ONCE))
    is_alike = (near > 1) | (rows.norm(dim=1) < limit)  # each row is near itself
    return [token for token, alike in zip(token_ids, is_alike.tolist(), strict=True) if alike]
