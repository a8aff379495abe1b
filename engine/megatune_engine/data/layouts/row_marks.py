"""Marks on a whole row. A row has metadata too, so fewer of its fields count as marks than a message's do."""

from typing import Any

from megatune_engine.catalog import methods_for
from megatune_engine.data.entries import Entry, Excluded, GradedPrompt
from megatune_engine.data.fields.flags import as_boolean, as_flag, as_number
from megatune_engine.data.fields.loss_marks import MARKS, VERDICTS, WEIGHTS, is_trained, may_mask, quoted
from megatune_engine.data.fields.names import LABEL_NAMES, normalize_name
from megatune_engine.data.fields.objects import Fields, decoded, is_blank
from megatune_engine.data.findings import Note, excerpt
from megatune_engine.data.layouts.columns import Parts
from megatune_engine.data.messages.form import role_named
from megatune_engine.errors import DataError

_ROW_MARKS = MARKS - {"loss"}  # a row's `loss` of 0 may be a measurement, so only true and false count
_ALWAYS_MARKS = VERDICTS | {"trainable", "loss_mask"}  # the others are everyday words, such as `train`
_RANGES = {  # as a list, these mask characters, tokens or turns, which is refused
    *("mask", "masks", "mask_ranges", "turns_to_mask", "loss_mask", "loss_masks", "loss_weights"),
    *("completion_mask", "assistant_masks", "train_detail", "training_detail"),
}
_ABOUT_REPLIES = VERDICTS | _RANGES | {"undesirable"}


def with_row_marks(entry: Entry, parts: Parts, note: Note, *, labelled: bool) -> Entry:
    """The entry, or `Excluded` if a field of its row says so. A field that plays a part is never a mark."""
    marks: Fields = {}
    for field in parts.unused():
        name, value = normalize_name(field), parts.fields[field]
        # In reinforcement the model writes its own replies, so what the row says of a reply is the grader's.
        if parts.is_part(field) or (isinstance(entry, GradedPrompt) and name in _ABOUT_REPLIES):
            continue
        if labelled and name in LABEL_NAMES:  # `columns` has chosen another field as the label
            continue
        if is_blank(value):
            if name in MARKS:
                parts.mark_used(field)
        elif name == "mask" and (roles := _masked_roles(value)):
            _check_masked_roles(roles, value)
            parts.mark_used(field)
        elif _is_mark(name, value):
            if as_flag(marks.setdefault(name, value)) != as_flag(value):
                raise DataError(
                    f"the row spells the field {excerpt(field)} in two ways, with different values"
                )
            parts.mark_used(field)
        elif name in _ROW_MARKS:  # metadata, such as a weight of 0.5 or "72 kg", or else a mistyped mark
            note(f"{excerpt(field)} is not 0 or 1, or true or false, so it has no effect on the loss")
            parts.mark_used(field)
    if is_trained(marks) is False:
        name, value = next(iter(marks.items()))
        advice = (
            f" (the method {methods_for('labelled')} learns from bad replies)" if name in LABEL_NAMES else ""
        )
        return Excluded(f"it is marked {quoted(name, value)}{advice}")
    return entry


def _is_mark(name: str, value: Any) -> bool:
    if name in _ALWAYS_MARKS or (name in _RANGES and isinstance(decoded(value), list)):
        return True
    if name in WEIGHTS and (as_number(value) or 0) < 0:  # it asks to unlearn the row
        return True
    if name in _ROW_MARKS or name == "mask":
        return as_flag(value) is not None
    return may_mask(name, as_boolean(value))


def _masked_roles(value: Any) -> set[str | None]:
    """NeMo's `mask` names the roles that carry no loss, as in "User" or "System,User"."""
    roles = set(map(role_named, value.split(","))) if isinstance(value, str) else set()
    return roles - {None}


def _check_masked_roles(roles: set[str | None], value: str) -> None:
    if "assistant" in roles:
        raise DataError(
            f"mask is {excerpt(value)}, which asks to learn the user's messages and not the assistant's. Only "
            "the assistant's can be learned: swap the roles, or remove the row"
        )
