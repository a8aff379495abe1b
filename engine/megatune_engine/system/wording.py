"""Sizes and times as messages give them."""

import math


def gigabytes(size: int, *, rounded_up: bool = False) -> str:
    unit, name = (1e9, "GB") if size >= 1e8 else (1e6, "MB")
    return f"{math.ceil(size / unit * 10) / 10 if rounded_up else size / unit:,.1f} {name}"


def duration(seconds: float) -> str:
    for length, name in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {name}"
    return f"{seconds:.0f} seconds" if seconds >= 2 else f"{seconds:.1g} s"
