"""Marks: the fields with which other trainers say "do not learn this", such as `"weight": 0` or `"train": false`.

On a message, a mark is either honoured or refused. `layouts/row_marks.py` has the looser rules for a whole row.
"""

import re
from contextlib import suppress
from typing import Any

from megatune_engine.data.fields.flags import as_bit, as_boolean, as_flag
from megatune_engine.data.fields.objects import Fields, decoded, is_blank
from megatune_engine.data.findings import excerpt
from megatune_engine.data.json_values import as_text
from megatune_engine.errors import DataError

WEIGHTS = {"weight", "loss_weight", "loss_scale", "sample_weight", "example_weight"}
VERDICTS = {"kto_tag", "desirable", "is_desirable"}  # on a reply: false says that it is a bad one
_SWITCHES = {"train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "output_with_loss"}
_TRUE_MASKS = {  # true means no loss
    *("masked", "is_masked", "undesirable"),
    *("skip", "skipped", "ignore", "ignored", "exclude", "excluded"),
}
MARKS = WEIGHTS | VERDICTS | _SWITCHES | _TRUE_MASKS

_ABOUT_LOSS = re.compile(
    r"(^|_)(loss|grad|mask(s|ed)?|train(ed|ing|able)?|learn(able)?|supervise|weights?)(_|$)|^(keep|include)$"
)
_NEGATED = re.compile(r"(^|_)(no|not|non|dont|without|skip|ignore|exclude|disable)(_|$)")


def may_mask(name: str, flag: bool | None) -> bool:
    """Whether a flag under a name that is not in MARKS, such as `use_loss`, may ask for no loss."""
    if flag is None or not _ABOUT_LOSS.search(name):
        return False
    # A `mask` of 1 hides tokens in some trainers, and selects them in others.
    if "mask" in name:
        return True
    return flag if _NEGATED.search(name) else not flag  # `no_loss: true`, or `use_loss: false`


def take_marks(fields: Fields) -> Fields:
    """Remove and return the marks of a message or a content part."""
    names = [name for name, value in fields.items() if not is_blank(value) and _is_mark(name, value)]
    return {name: fields.pop(name) for name in names}


def is_trained(marks: Fields) -> bool | None:
    """What the marks agree on, or None if there are none."""
    by_meaning = {_says_train(name, value): quoted(name, value) for name, value in marks.items()}
    if len(by_meaning) > 1:
        raise DataError(f"{by_meaning[True]} and {by_meaning[False]} contradict each other. Keep one of them")
    return next(iter(by_meaning), None)


def is_reply_trained(marks: Fields, marks_of_parts: list[Fields]) -> bool:
    """A reply is trained whole or not at all. Its parts are its texts, its reasoning and its tool calls."""
    whole = is_trained(marks)
    parts = {is_trained(part) for part in marks_of_parts}
    if whole is not None and (not whole) in parts:
        raise DataError("its own mark and that of one of its parts contradict each other. Keep one of them")
    if False in parts and len(parts) > 1 and whole is None:
        raise DataError(
            "only some of its parts are marked not to be learned, and a reply is trained whole or not at "
            "all. Mark the whole message, or remove those marks"
        )
    return whole is not False and False not in parts


def is_masked(marks: Fields) -> bool:
    """Whether the marks clearly ask for no loss."""
    with suppress(DataError):
        return is_trained(marks) is False
    return False


def _says_train(name: str, value: Any) -> bool:
    """What one mark asks for. A DataError if that is unclear, or cannot be done."""
    if isinstance(decoded(value), list | dict):
        raise DataError(
            f"{excerpt(name)} chooses which characters, tokens or turns carry loss, which is not supported. "
            'Remove it, and give "weight": 0 to each whole message that should not be learned'
        )
    if name not in MARKS and not (name == "label" and as_boolean(value) is not None):
        raise DataError(
            f'{quoted(name, value)} may mean "do not learn this", but its meaning is not certain. Write '
            '"weight": 0 for what should not be learned, and remove or rename this field'
        )
    if (flag := as_flag(value)) is not None:
        return flag != (name in _TRUE_MASKS)
    if name in WEIGHTS:
        raise DataError(
            f"{name} must be 0 or 1, not {excerpt(value)}: loss can be left out, but not scaled. If the "
            "field means something else, rename it"
        )
    raise DataError(f"{name} must be true or false, not {excerpt(value)}")


def quoted(name: str, value: Any) -> str:
    """A mark with its value, such as `'train': false`."""
    return f"{excerpt(name)}: {as_text(value).strip()}"


def _is_mark(name: str, value: Any) -> bool:
    if name in MARKS:
        return True
    if name == "label":  # NeMo's is text that describes the turn
        return as_boolean(value) is not None or as_bit(value) is False
    if not _ABOUT_LOSS.search(name):
        return False
    is_fraction = isinstance(value, float) and as_bit(value) is None
    return is_fraction or isinstance(decoded(value), list | dict) or may_mask(name, as_flag(value))
