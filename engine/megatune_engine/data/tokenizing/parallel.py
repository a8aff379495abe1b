"""Decides where a file's batches are tokenized: a small file in this process, and a large one on many cores."""

from collections.abc import Callable, Generator, Iterator
from itertools import chain

from megatune_engine.data.tokenizing.entry_batches import EntryBatch
from megatune_engine.data.tokenizing.exact_pickle import pickle_exactly
from megatune_engine.data.tokenizing.pipeline import TokenizedBatch
from megatune_engine.reports import Message, Reporter
from megatune_engine.system.machine import free_host_bytes
from megatune_engine.system.process_pool import map_in_processes

_LARGE_BYTES = 8 * 10**6  # of entries. For less, starting the helpers takes longer than they save
_MAX_HELPERS = 32  # one process reads the file, and cannot feed more
# A helper's memory, estimated on the high side: Python and a batch, and a multiple of the pickled tokenizer.
_HELPER_BYTES = 200 * 10**6
_TOKENIZER_EXPANSION = 30

_Tokenize = Callable[[EntryBatch], TokenizedBatch]
_Results = Generator[tuple[EntryBatch, TokenizedBatch], None, None]


def tokenize_batches(
    tokenize: _Tokenize, batches: Iterator[EntryBatch], cores: int, report: Reporter
) -> _Results:
    """Each batch with its result, in order. Closing the generator ends any helper processes."""
    # Judged by what is read, since the size of a compressed file says little.
    head, head_bytes = [], 0
    while head_bytes < _LARGE_BYTES and (batch := next(batches, None)):
        head.append(batch)
        head_bytes += batch.size
    batches = chain(head, batches)
    if head_bytes < _LARGE_BYTES or cores == 1:
        return _in_this_process(tokenize, batches)
    if (pickled := pickle_exactly(tokenize)) is None:
        report(Message("This tokenizer cannot be copied to other processes, so tokenizing takes longer."))
        return _in_this_process(tokenize, batches)
    helper_bytes = _HELPER_BYTES + _TOKENIZER_EXPANSION * len(pickled)
    helpers = min(cores, _MAX_HELPERS, free_host_bytes() // 2 // helper_bytes)
    if helpers < 2:
        return _in_this_process(tokenize, batches)
    return map_in_processes(
        pickled, batches, processes=helpers, size_of=lambda batch: batch.size, activity="tokenizing"
    )


def _in_this_process(tokenize: _Tokenize, batches: Iterator[EntryBatch]) -> _Results:
    return ((batch, tokenize(batch)) for batch in batches)
