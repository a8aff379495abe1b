"""The training methods, as the API, the command line and the data code know them.

Each file in `methods/` that assigns a `DESCRIPTION` is a method, named after the file. Importing it would import
torch, so the description is read from its source, and may use only literals, these classes and `rules`.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatune_engine import rules

DEFAULT_METHOD = "supervised"
_Value = bool | int | float | str


@dataclass(frozen=True)
class Setting:
    """A hyperparameter that only some methods have. It has its default's type."""

    default: _Value
    rule: rules.Rule
    # Other defaults, each for a job that gives another setting some value: {("loss", "simpo"): 2.0}.
    default_with: dict[tuple[str, str], _Value] = field(default_factory=dict)

    def default_for(self, settings: object) -> _Value:
        for (name, value), default in self.default_with.items():
            if getattr(settings, name) == value:
                return default
        return self.default


@dataclass(frozen=True, kw_only=True)
class MethodDescription:
    title: str
    summary: str
    # Replies or text to imitate; the same, each labelled good or bad; a chosen and a rejected reply; or prompts,
    # whose sampled replies a grader scores.
    data: Literal["demonstrations", "labelled", "pairs", "prompts"]
    takes_teacher: bool = False
    head: Literal["logits", "scalar"] = "logits"
    hyperparameters: dict[str, Setting] = field(default_factory=dict)
    # What `auto` becomes.
    learning_rate: float  # for a full fine-tune of 7B parameters
    lr_schedule: Literal["cosine", "linear", "constant"] = "cosine"
    eval_samples: int = 3
    max_batch_size: int = 128
    max_epochs: int = 1  # preferences and rewards overfit on a second reading
    # Regularizers. The gradient of a preference or a reward can be faint, and these would drown it.
    dropout: bool = False
    max_router_loss_weight: float = 0.0

    @property
    def takes_grader(self) -> bool:
        return self.data == "prompts"


def _read_descriptions() -> Iterator[tuple[str, MethodDescription]]:
    names = vars(rules) | {"MethodDescription": MethodDescription, "Setting": Setting}
    paths = (Path(__file__).parent / "methods").glob("*.py")
    for path in sorted(paths, key=lambda path: (path.stem != DEFAULT_METHOD, path.stem)):
        for statement in ast.parse(path.read_bytes()).body:
            match statement:
                case ast.Assign([ast.Name("DESCRIPTION")], value):
                    yield path.stem, eval(compile(ast.Expression(value), path, "eval"), names)


METHODS = dict(_read_descriptions())
# Each of the methods' own hyperparameters: the methods that have it, and what it is in each.
OWN_HYPERPARAMETERS: dict[str, dict[str, Setting]] = {}
for _method, _description in METHODS.items():
    for _name, _setting in _description.hyperparameters.items():
        OWN_HYPERPARAMETERS.setdefault(_name, {})[_method] = _setting


def methods_for(data: str) -> str:
    """For a message, such as "dpo or reward_model"."""
    return " or ".join(name for name, method in METHODS.items() if method.data == data)
