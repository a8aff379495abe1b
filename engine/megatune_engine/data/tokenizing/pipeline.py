"""Takes a batch of entries through rendering, tokenizing and fitting. It may run in another process."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from megatune_engine.catalog import METHODS
from megatune_engine.data import fitting
from megatune_engine.data.batching import batched_by_size
from megatune_engine.data.entries import (
    Conversation,
    Document,
    Entry,
    Excluded,
    GradedPrompt,
    Labelled,
    Preference,
    content_hash,
)
from megatune_engine.data.example_file import SerializedExample, serialize
from megatune_engine.data.examples import Row
from megatune_engine.data.findings import Fault, Note
from megatune_engine.data.fitting import Dropped, Kept
from megatune_engine.data.rendering.encoder import Draft
from megatune_engine.data.rendering.renderer import Renderer, is_empty
from megatune_engine.data.tokenizing.entry_batches import EntryBatch, PickledEntry
from megatune_engine.errors import DataError
from megatune_engine.spec import Method

_DRAFT_CHARS = 2**19  # rendered text held at once. A template that repeats the history multiplies its input


@dataclass
class TokenizedBatch:
    """What became of a batch's entries. Each list is in file order."""

    examples: list[SerializedExample] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # a place, and a remark on it
    faults: list[Fault] = field(default_factory=list)
    truncated: int = 0
    dropped: int = 0


class _Drafted(NamedTuple):
    """An entry's rendered text, and the function that makes an example of it once it is tokenized."""

    drafts: list[Draft]
    fit: Callable[[list[Row], int], Kept | Dropped]  # takes the drafts' rows and max_seq_len


class _DraftedEntry(NamedTuple):
    place: str
    remarks: list[str]
    drafted: _Drafted
    content_hash: int


def tokenize(batch: EntryBatch, *, method: Method, renderer: Renderer, max_seq_len: int) -> TokenizedBatch:
    result = TokenizedBatch()
    items = (
        item if isinstance(item, Fault) else _draft_entry(item, method, renderer, max_seq_len)
        for item in batch.items
    )
    for group in batched_by_size(items, _characters, _DRAFT_CHARS):
        all_drafts = [draft for item in group for draft in _drafts_of(item)]
        rows = iter(renderer.encoder.rows(all_drafts))  # each entry takes its own, in order
        for item in group:
            if isinstance(item, Fault):
                result.faults.append(item)
                continue
            drafts, fit = item.drafted
            result.notes += [(item.place, remark) for remark in item.remarks]
            outcome = fit(list(islice(rows, len(drafts))), max_seq_len)
            _record(result, item, outcome, renderer, max_seq_len)
    return result


def _record(
    result: TokenizedBatch, item: _DraftedEntry, outcome: Kept | Dropped, renderer: Renderer, max_seq_len: int
) -> None:
    place = item.place
    if isinstance(outcome, Dropped):
        result.dropped += 1
        result.notes.append((place, f"dropped, because {outcome.reason}"))
        return
    try:
        renderer.check_in_vocabulary(max(int(row.tokens.max()) for row in outcome.example.rows))
    except DataError as error:
        result.faults.append(Fault(place, str(error)))
        return
    result.examples.append(serialize(outcome.example, item.content_hash))
    if outcome.truncated:
        result.truncated += 1
        result.notes.append((place, f"cut at max_seq_len ({max_seq_len:,} tokens), with no end token added"))


def _draft_entry(
    item: PickledEntry, method: Method, renderer: Renderer, max_seq_len: int
) -> _DraftedEntry | Fault:
    remarks: list[str] = []
    entry = pickle.loads(item.entry)
    try:
        drafted = _draft(entry, method, renderer, max_seq_len, remarks.append)
    except DataError as error:
        return Fault(item.place, str(error))
    return _DraftedEntry(item.place, remarks, drafted, content_hash(entry))


def _draft(entry: Entry, method: Method, renderer: Renderer, max_seq_len: int, note: Note) -> _Drafted:
    match entry:
        case Excluded(reason):
            return _Drafted([], lambda _rows, _max_seq_len: Dropped(reason))
        case Conversation():
            return _Drafted(renderer.draft_conversation(entry, note, max_seq_len), fitting.fit_conversation)
        case Document():
            draft = renderer.draft_document(entry) if entry.text.strip() else []
            return _Drafted([draft], fitting.fit_document)
        case Labelled(content, desirable):
            drafts, fit = _draft(content, method, renderer, max_seq_len, note)
            return _Drafted(drafts, lambda rows, limit: _with_label(fit(rows, limit), desirable))
        case GradedPrompt():
            draft = renderer.draft_prompt(entry.prompt, note)
            return _Drafted([draft], partial(fitting.fit_prompt, entry.item))
        case Preference() if METHODS[method].head == "logits":
            return _Drafted(renderer.draft_preference(entry, note), fitting.fit_pair)
        case Preference():
            return _draft_for_scoring(entry, renderer, note)


def _with_label(outcome: Kept | Dropped, desirable: bool) -> Kept | Dropped:
    if isinstance(outcome, Dropped):
        return outcome
    return outcome._replace(example=replace(outcome.example, desirable=desirable))


def _draft_for_scoring(preference: Preference, renderer: Renderer, note: Note) -> _Drafted:
    """A reward model reads whole conversations, tokenized in one piece as its users will tokenize them."""
    prompt, sides = preference.prompt, (preference.chosen, preference.rejected)
    if any(all(map(is_empty, side)) for side in sides):
        return _Drafted([], fitting.fit_pair)
    wholes = [
        renderer.draft_whole(Conversation(prompt.messages + side, prompt.tools), note) for side in sides
    ]
    return _Drafted([renderer.draft_prompt(prompt, note), *wholes], _fit_scored_pair)


def _fit_scored_pair(rows: list[Row], max_seq_len: int) -> Kept | Dropped:
    """`trained` marks all that follows the prompt, up to the last token, where the score is read."""
    prompt, *wholes = rows
    marked = []
    for whole in wholes:
        length = min(len(prompt), len(whole) - 1)
        differs = np.flatnonzero(prompt.tokens[:length] != whole.tokens[:length])
        reply_start = max(1, differs.min(initial=length))
        marked.append(Row(whole.tokens, np.arange(len(whole)) >= reply_start))
    return fitting.fit_pair(marked, max_seq_len)


def _drafts_of(item: _DraftedEntry | Fault) -> list[Draft]:
    return [] if isinstance(item, Fault) else item.drafted.drafts


def _characters(item: _DraftedEntry | Fault) -> int:
    return sum(len(piece.text) for draft in _drafts_of(item) for piece in draft)
