import io
import random

from rich.console import Console

from megatune_cli.display import console
from megatune_cli.display.console import literal, print_verbatim


def test_controls_are_spelled_out_and_tabs_are_kept(capsys):
    print_verbatim(literal("all:\n\tcc [bold]x\x04\r\x1b[2J  "))
    assert capsys.readouterr().out == "all:\n\tcc [bold]x\\x04\\r\\x1b[2J  \n"


def test_text_comes_out_whole_however_a_stream_cuts_it(capsys):
    draw = random.Random(0)
    pieces = ["", "\t", "\n", "  ", "é", "語", "\u2028", "[red]", ":smile:", "long " * 60]
    for _ in range(100):
        chunks = ["".join(draw.choices(pieces, k=draw.randrange(4))) for _ in range(10)]
        for chunk in chunks:
            print_verbatim(literal(chunk), end="")
        assert capsys.readouterr().out == "".join(chunks)


def test_each_part_keeps_its_style(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(console, "out", Console(file=screen, color_system="standard", no_color=False))
    print_verbatim(literal("a\t"), literal("b\t", "green"))
    assert screen.getvalue() == "a\t\x1b[32mb\t\x1b[0m\n"
