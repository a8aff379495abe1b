from rich.console import Console

from megatune_cli.display.evaluations import comparison


def row(number, *scores):
    replies = [{"text": f"reply {index} \x1b[2J", "score": score} for index, score in enumerate(scores)]
    messages = [{"role": "user", "content": f"{'Context. ' * 100}Question\n{number}?"}]
    return {
        "place": f"line {number}",
        "messages": messages,
        "reference": {"content": "[gold]"},
        "replies": replies,
    }


def result(model, score):
    return {"model": model, "rows": 4, "loss": None, "score": score, "score_low": 0.1, "score_high": 0.9}


def test_models_stand_side_by_side_above_the_rows_on_which_they_differ():
    rows = [row(1, 1, 1), row(2, 0, 1), row(3, 1, 0), row(4, 0, 1)]
    console = Console(width=400, record=True)
    console.print(*comparison([result("base", 0.5), result("tuned", 0.75)], rows, most_shown=2), sep="\n")
    lines = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert lines[1:3] == ["A base - 0.500 0.100 to 0.900", "B tuned - 0.750 0.100 to 0.900 2 better, 1 worse"]
    assert "The scores differ on 3 of 4 rows. The first 2:" in lines
    assert [line[-11:] for line in lines if line.startswith("line")] == ["Question 2?", "Question 3?"]
    assert {"Expected [gold]", "A scores 0 reply 0 \\x1b[2J"} <= set(lines)
