"""A `label` field in the data of a method that takes no labels.

In KTO's data, false or 0 says that the reply is bad. Elsewhere it is a class. Training on a bad reply and leaving out
a class are both wrong, so a file that may be KTO's is refused.
"""

from collections import Counter

from megatune_engine.catalog import methods_for
from megatune_engine.data.entries import Conversation, Entry, Preference
from megatune_engine.data.fields.flags import as_bit, as_boolean, as_flag
from megatune_engine.data.fields.loss_marks import quoted
from megatune_engine.data.fields.names import normalize_name
from megatune_engine.data.fields.objects import is_blank
from megatune_engine.data.findings import Findings
from megatune_engine.data.layouts.columns import Parts
from megatune_engine.data.messages import is_reply
from megatune_engine.errors import DataError

_ADVICE = (
    f"To learn from good and bad replies, use the method {methods_for('labelled')}. To leave the bad ones out, "
    "remove them or rename the field to 'train'. If it is only a class, give it another name"
)


class StrayLabels:
    """The labels of one file. Whether 0 is a class shows only once every row has been seen."""

    def __init__(self) -> None:
        self._first_zero: tuple[str, str] | None = None  # its place, and its field
        self._has_other_classes = False
        self._first_replies: dict[bool, str] = {}
        self._replies_vary = False
        self._counts: Counter[bool] = Counter()
        self._completion_is_mapped = False

    def check_row(self, place: str, entry: Entry, parts: Parts) -> None:
        fields = [
            name for name in parts.unused() if normalize_name(name) == "label" and not parts.is_part(name)
        ]
        if not fields:
            return
        reply = _last_reply(entry) if isinstance(entry, Conversation) else None
        reply_says_no = reply is not None and as_flag(reply.strip(" \n.")) is False
        for field in fields:
            value = parts.fields[field]
            if reply_says_no and as_flag(value) is False:
                continue  # the reply spells the label, as a classifier's does
            if as_boolean(value) is False and isinstance(entry, Conversation | Preference):
                raise DataError(f"{quoted(field, False)} may mark the reply as a bad one. {_ADVICE}")
            if reply is not None and as_boolean(value) is None and not is_blank(value):
                self._completion_is_mapped = "completion" in parts.mapped
                self._add_number(place, field, as_bit(value), reply)

    def check_file(self, findings: Findings) -> None:
        if self._first_zero and not (self._has_other_classes or self._are_classes()):
            place, field = self._first_zero
            findings.error(
                place,
                f"{quoted(field, 0)} may mark the reply as a bad one, as every label is 0 or 1. {_ADVICE}",
            )

    def _add_number(self, place: str, field: str, bit: bool | None, reply: str) -> None:
        if bit is None:
            self._has_other_classes = True
            return
        self._counts[bit] += 1
        self._replies_vary |= self._first_replies.setdefault(bit, reply) != reply
        if not bit and self._first_zero is None:
            self._first_zero = place, field

    def _are_classes(self) -> bool:
        """Whether each label has one fixed reply, as 0 has "negative". One row of each is too few to tell."""
        repeats = min(self._counts[False], self._counts[True]) > 1
        return not self._replies_vary and (repeats or self._completion_is_mapped)


def _last_reply(conversation: Conversation) -> str:
    return str(next(filter(is_reply, reversed(conversation.messages)))["content"])
