"""`megatune grade`: try a grader on one reply."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatune_cli.connection import connect
from megatune_cli.display.console import details_table, err, out, print_json
from megatune_cli.job_file import parse_yaml, read_grader
from megatune_cli.local_models import model_name, with_model_names
from megatune_cli.options import AsJson


def grade(
    grader: Annotated[Path, Argument(metavar="GRADER", help="The grader, as YAML or JSON.")],
    reply: Annotated[str, Argument(metavar="REPLY", help="The text to grade.")],
    item: Annotated[str, Option(metavar="JSON", help='The row that it answers: {"answer": "42"}.')] = "{}",
    model: Annotated[
        str | None, Option("--model", "-m", help="Read reasoning and tool calls as this model writes them.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Try a grader on one reply, before training on it."""
    config, row = read_grader(grader), parse_yaml(item, place="--item")
    with connect(worker=True) as client, err.status("Grading"):  # a reward model runs on a worker
        request = {
            "grader": with_model_names(client, config),
            "model_sample": reply,
            "item": row,
            "model": model and model_name(client, model),
        }
        trial = client.post("/fine_tuning/alpha/graders/run", request)
    if as_json:
        print_json(trial)
        return
    parts = {f"  {name}": f"{reward:g}" for name, reward in trial["sub_rewards"].items()}
    out.print(details_table({"Reward": f"{trial['reward']:g}", **parts, "Error": trial["metadata"]["error"]}))
