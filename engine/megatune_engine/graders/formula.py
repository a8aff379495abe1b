"""Arithmetic over named rewards. Python's parser reads a formula, and nothing ever runs it as code."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from megatune_engine.data.findings import excerpt
from megatune_engine.graders.grades import GradingError
from megatune_engine.graders.limits import MAX_FORMULA_CHARS, MAX_FORMULA_DEPTH

_Node = Callable[[Mapping[str, float]], float]

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_UNARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "exp": math.exp,
    "floor": math.floor,
    "log": math.log,
    "sqrt": math.sqrt,
}
_VARIADIC_FUNCTIONS: dict[str, Callable[..., Any]] = {"max": max, "min": min}


@dataclass(frozen=True)
class Formula:
    text: str
    _root: _Node

    @classmethod
    def parse(cls, text: str, names: Collection[str]) -> "Formula":
        """Raises ValueError, which says what is wrong with the text."""
        if len(text) > MAX_FORMULA_CHARS:
            raise ValueError(f"it is longer than {MAX_FORMULA_CHARS} characters")
        # Python's own ^ binds more loosely than +, so it cannot simply be read as a power.
        source = " ".join(text.replace("^", "**").split())
        try:
            tree = ast.parse(source, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise ValueError(f"{excerpt(text)} is not arithmetic") from None
        return cls(text, _build(tree.body, source, names, depth=0))

    def evaluate(self, values: Mapping[str, float]) -> float:
        try:
            result = self._root(values)
        except (ArithmeticError, ValueError):
            result = math.nan
        if not math.isfinite(result):
            raise GradingError(f"{self.text} has no finite value for {dict(values)}.", "formula")
        return result


def _build(node: ast.expr, source: str, names: Collection[str], depth: int) -> _Node:
    def apply(function: Callable[..., Any], *operands: ast.expr) -> _Node:
        children = [_build(operand, source, names, depth + 1) for operand in operands]
        return lambda values: float(function(*(child(values) for child in children)))

    if depth > MAX_FORMULA_DEPTH:
        raise ValueError(f"it nests more than {MAX_FORMULA_DEPTH} deep")
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return lambda values: float(number)
        case ast.Name(id=name):
            if name not in names:
                raise ValueError(f"{name} is not one of the graders ({', '.join(names)})")
            return lambda values: values[name]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], left, right)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], operand)
        case ast.Call(ast.Name(id=name), [argument], []) if name in _UNARY_FUNCTIONS:
            return apply(_UNARY_FUNCTIONS[name], argument)
        case ast.Call(ast.Name(id=name), [_, _, *_] as arguments, []) if name in _VARIADIC_FUNCTIONS:
            return apply(_VARIADIC_FUNCTIONS[name], *arguments)
    raise ValueError(
        f"{excerpt(ast.get_source_segment(source, node))} is not allowed. Use numbers, graders' names, + - * / ^, "
        f"{', '.join(_UNARY_FUNCTIONS)} of one value, and {' and '.join(_VARIADIC_FUNCTIONS)} of several"
    )
