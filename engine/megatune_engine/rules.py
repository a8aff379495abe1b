"""The values that a setting may take, and the error for one that is out of range."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from megatune_engine.errors import ConfigError

LARGEST_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Rule:
    wanted: str  # completes "beta must be ..."
    holds: Callable[[Any], bool]
    needs: tuple[str, str] | None = None  # another setting, and the value that it must have been given
    choices: tuple[str, ...] = ()  # where it allows only some words

    def only_with(self, name: str, value: str) -> Self:
        return replace(self, needs=(name, value))

    def applies_to(self, settings: object) -> bool:
        return self.needs is None or getattr(settings, self.needs[0]) == self.needs[1]

    def require(self, settings: object, *names: str, prefix: str = "") -> None:
        for name in names:
            value, param = getattr(settings, name), prefix + name
            if value is None:
                continue
            if not self.holds(value):
                raise ConfigError(f"{param} must be {self.wanted}, not {value!r}.", param=param)
            if self.needs and not self.applies_to(settings):
                other, wanted = self.needs
                raise ConfigError(
                    f"{param} applies only with {other} {wanted}. Set {other} to {wanted}, or leave {param} out.",
                    param=param,
                )


def between(low: int, high: int = LARGEST_COUNT) -> Rule:
    return Rule(f"between {low} and {high}", lambda value: low <= value <= high)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices, choices=choices)


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
EITHER = Rule("true or false", lambda value: isinstance(value, bool))
