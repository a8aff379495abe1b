"""A line chart in Braille characters, each of which holds two by four dots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

_BRAILLE_BLANK = 0x2800
_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # by column, then row
_LABEL_WIDTH = 9
_WIDEST = 100


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    points: Sequence[tuple[float, float]]  # (step, value), at least one


@dataclass(frozen=True)
class Curve:
    """Where lines cross, the later one gives the cell its colour."""

    lines: Sequence[Line]
    height: int = 10

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        legend = [Text(f"{line.name} {line.points[-1][1]:.4g}", line.style) for line in self.lines]
        if not options.ascii_only:
            yield from self._plot(width=max(min(options.max_width, _WIDEST) - _LABEL_WIDTH - 2, 10))
        yield Text(" " * (_LABEL_WIDTH + 2)) + Text("   ").join(legend)

    def _plot(self, width: int) -> Iterator[Text]:
        steps, values = zip(*(point for line in self.lines for point in line.points), strict=True)
        first, last, low, high = min(steps), max(steps), min(values), max(values)
        bits = [[0] * width for _ in range(self.height)]
        styles = [[""] * width for _ in range(self.height)]
        for line in self.lines:
            corners = [
                (_scale(step, first, last, 2 * width), _scale(value, high, low, 4 * self.height))
                for step, value in line.points
            ]
            for x, y in _dots_along(corners):
                bits[y // 4][x // 2] |= _DOT_BITS[x % 2][y % 4]
                styles[y // 4][x // 2] = line.style

        labels = {0: f"{high:.4g}", self.height - 1: f"{low:.4g}"}
        for row in range(self.height):
            text = Text.assemble((f"{labels.get(row, ''):>{_LABEL_WIDTH}} │", "dim"))
            for cell, style in zip(bits[row], styles[row], strict=True):
                text.append(chr(_BRAILLE_BLANK + cell) if cell else " ", style)
            yield text
        start = f"step {first:,}"
        yield Text(f"{'':{_LABEL_WIDTH + 2}}{start}{last:>{max(width - len(start), 1)},}", "dim")


def _scale(value: float, start: float, end: float, dots: int) -> int:
    return round((value - start) / (end - start) * (dots - 1)) if start != end else 0


def _dots_along(corners: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield corners[0]
    for (x0, y0), (x1, y1) in pairwise(corners):
        length = max(abs(x1 - x0), abs(y1 - y0))
        for i in range(1, length + 1):
            yield x0 + round((x1 - x0) * i / length), y0 + round((y1 - y0) * i / length)
