"""The values that a setting may take, and the error for one that is out of range."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatune_engine.errors import ConfigError

LARGEST_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Rule:
    wanted: str  # completes "beta must be ..."
    holds: Callable[[Any], bool]

    def require(self, settings: object, *names: str, prefix: str = "") -> None:
        for name in names:
            if (value := getattr(settings, name)) is not None and not self.holds(value):
                raise ConfigError(
                    f"{prefix}{name} must be {self.wanted}, not {value!r}.", param=prefix + name
                )


def between(low: int, high: int = LARGEST_COUNT) -> Rule:
    return Rule(f"between {low} and {high}", lambda value: low <= value <= high)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
EITHER = Rule("true or false", lambda value: isinstance(value, bool))
