"""Whether two texts end in the same mathematical answer. It is imported only inside the sandbox."""

import re
from typing import Any

from math_verify import parse, verify
from sympy import Add, Eq, Integer, Mul, Number, UnevaluatedExpr

_FINAL_ANSWER_MARK = "####"  # as in GSM8K
_SHORT_ANSWER = 100  # characters
# A prompt may open the block, and a reply may end inside it. So the answer follows the last end and precedes any start.
_THINK_END = re.compile(r"</think(?:ing)?>|\[/THINK\]")
_THINK_START = re.compile(r"<think(?:ing)?>|\[THINK\]")


def grade(reply: str, reference: str) -> float:
    expected = _final_answer(reference, may_be_bare=True)
    if not expected:
        raise ValueError(f"the reference {reference[-_SHORT_ANSWER:]!r} holds no mathematical answer")
    found = _final_answer(reply, may_be_bare=False)
    answers = [answer for answer in found if not _is_unevaluated(answer, expected[0])]
    return float(verify(expected, answers, timeout_seconds=None))


def _is_unevaluated(answer: Any, expected: Any) -> bool:
    """17 + 3 equals 20, but a model that is rewarded for it learns to repeat the question."""
    value = answer.rhs if isinstance(answer, Eq) else answer
    if not isinstance(expected, Number) or isinstance(value, Number) or value.has(UnevaluatedExpr):
        return False  # Math-Verify writes a percentage with an UnevaluatedExpr
    factors = [factor for factor in Mul.make_args(value) if isinstance(factor, Number) and factor != -1]
    return isinstance(expected, Integer) or isinstance(value, Add) or len(factors) > 1


def _final_answer(text: str, *, may_be_bare: bool) -> list[Any]:
    """A reference is often bare LaTeX, such as `2\\sqrt{3}`, where a search for numbers finds only 2."""
    text = _THINK_START.split(_THINK_END.split(text)[-1])[0]
    text = text.rpartition(_FINAL_ANSWER_MARK)[2].strip()
    is_prose = any(word.isalpha() and len(word) > 1 for word in text.split())
    if may_be_bare and not is_prose and "$" not in text and len(text) <= _SHORT_ANSWER:
        text = f"${text}$"
    return parse(text, fallback_mode="no_fallback", parsing_timeout=None)
