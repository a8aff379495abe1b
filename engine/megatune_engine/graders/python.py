"""A user's own `grade(sample, item)`."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatune_engine.errors import ConfigError
from megatune_engine.graders.base import Grader
from megatune_engine.graders.context import GradingContext
from megatune_engine.graders.grades import SAMPLE_FIELDS, Completion, Grade, check_nesting, grade_readable
from megatune_engine.graders.sandbox import call_in_sandbox, loading_error
from megatune_engine.graders.templates import Variable

_UNBRANCHED = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Import, ast.ImportFrom, ast.Return)
_CONDITIONAL = (ast.BoolOp, ast.IfExp, ast.Lambda, ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp)


@dataclass(frozen=True)
class Script:
    source: str
    item_fields: tuple[str, ...]  # those that `grade` is certain to read
    sample_fields: tuple[str, ...]  # those that the source names anywhere

    @classmethod
    def parse(cls, source: str) -> "Script":
        module, function = find_function(source, "grade", ("sample", "item"))
        item = [*function.args.posonlyargs, *function.args.args][1].arg
        return cls(source, tuple(_keys_always_read(function, item)), _sample_fields(module))


@dataclass(frozen=True)
class Python(Grader):
    script: Script

    @property
    def variables(self) -> list[Variable]:
        of_item = [Variable("item", (field,)) for field in self.script.item_fields]
        return of_item + [Variable("sample", (field,)) for field in self.script.sample_fields]

    def prepare(self, context: GradingContext) -> None:
        if error := loading_error(self.script.source):
            raise ConfigError(f"The grader {self.name} cannot be loaded. {error}", param="grader.source")

    def grade(self, completions: Sequence[Completion], context: GradingContext) -> list[Grade]:
        return grade_readable(
            completions,
            _arguments,
            lambda calls: call_in_sandbox(self.script.source, calls, context, failure="python_runtime"),
        )


def find_function(source: str, name: str, parameters: Sequence[str]) -> tuple[ast.Module, ast.FunctionDef]:
    """Parses `source` without running it. Raises ValueError, which says what is wrong with it."""
    try:
        module = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ValueError("it nests too deeply") from None
    for node in reversed(module.body):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            count = len(node.args.posonlyargs + node.args.args)
            if count - len(node.args.defaults) <= len(parameters) <= count:
                return module, node
    raise ValueError(f"it must define a function {name}({', '.join(parameters)})")


def _arguments(completion: Completion) -> tuple[dict[str, Any], dict[str, Any]]:
    check_nesting(completion.sample["output_json"], "sample.output_json")
    check_nesting(completion.item, "item")
    return completion.sample, completion.item


def _sample_fields(module: ast.Module) -> tuple[str, ...]:
    constants = {node.value for node in ast.walk(module) if isinstance(node, ast.Constant)}
    return tuple(field for field in SAMPLE_FIELDS if field in constants)


def _keys_always_read(function: ast.FunctionDef, parameter: str) -> Iterator[str]:
    """The key of each `parameter["key"]`, up to the function's first branch or any other use of `parameter`."""
    for statement in function.body:
        if not isinstance(statement, _UNBRANCHED):
            return
        pending: list[ast.AST] = [statement]
        while pending:
            match node := pending.pop():
                case ast.Subscript(ast.Name(name), ast.Constant(str(key)), ast.Load()) if name == parameter:
                    yield key
                case ast.Name(name) if name == parameter:
                    return  # it may be changed from here on
                case _ if not isinstance(node, _CONDITIONAL):
                    pending.extend(ast.iter_child_nodes(node))
