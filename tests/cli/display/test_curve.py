import io

import pytest
from rich.console import Console

from megatune_cli.display.curve import Curve, Line


def draw(points, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    Console(file=stream, width=40).print(Curve([Line("loss", "", points)], height=4))
    stream.seek(0)
    return stream.read().splitlines()


def inked_columns(row):
    return [column for column, cell in enumerate(row.partition("│")[2]) if cell != " "]


def test_a_falling_loss_runs_from_top_left_to_bottom_right():
    *rows, axis, legend = draw([(0, 4.0), (100, 1.0)])
    assert inked_columns(rows[0])[0] == 0
    assert inked_columns(rows[-1])[-1] == 28
    assert [row.split()[0] for row in (rows[0], rows[-1])] == ["4", "1"]
    assert axis.split() == ["step", "0", "100"]
    assert legend.strip() == "loss 1"


def test_one_spike_among_many_steps_is_drawn():
    top = draw([(step, 9.0 if step == 5000 else 1.0) for step in range(10_001)])[0]
    assert inked_columns(top) == [14]


@pytest.mark.parametrize("points", [[(0, 2.0)], [(1, 2.0), (9, 2.0)]])
def test_a_single_point_or_a_flat_line_is_drawn(points):
    assert inked_columns(draw(points)[0])


def test_a_terminal_without_unicode_gets_the_figures_alone():
    assert [line.strip() for line in draw([(0, 4.0), (1, 1.5)], encoding="ascii")] == ["loss 1.5"]
