"""Whether two texts end in the same mathematical answer. It is imported only inside the sandbox."""

from typing import Any

from math_verify import parse, verify

_FINAL_ANSWER_MARK = "####"  # as in GSM8K
_SHORT_ANSWER = 100  # characters


def grade(reply: str, reference: str) -> float:
    expected = _final_answer(reference, may_be_bare=True)
    if not expected:
        raise ValueError(f"the reference {reference[-_SHORT_ANSWER:]!r} holds no mathematical answer")
    return float(verify(expected, _final_answer(reply, may_be_bare=False), timeout_seconds=None))


def _final_answer(text: str, *, may_be_bare: bool) -> list[Any]:
    """A reference is often bare LaTeX, such as `2\\sqrt{3}`, where a search for numbers finds only 2."""
    text = text.rpartition(_FINAL_ANSWER_MARK)[2].strip()
    is_prose = any(word.isalpha() and len(word) > 1 for word in text.split())
    if may_be_bare and not is_prose and "$" not in text and len(text) <= _SHORT_ANSWER:
        text = f"${text}$"
    return parse(text, fallback_mode="no_fallback", parsing_timeout=None)
