"""`megatune grade`: try a grader on one reply."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatune_cli.connection import connect
from megatune_cli.display.console import details_table, err, literal, note, out, print_json
from megatune_cli.errors import InputError
from megatune_cli.job_file import read_grader
from megatune_cli.local_models import model_name, with_model_names
from megatune_cli.options import AsJson
from megatune_cli.yaml_reader import parse_yaml

_SHOWN_LABELS = 8


def grade(
    grader: Annotated[Path | None, Argument(metavar="GRADER", help="The grader, as YAML or JSON.")] = None,
    reply: Annotated[str | None, Argument(metavar="REPLY", help="The text to grade.")] = None,
    item: Annotated[
        str, Option(metavar="JSON", help='The data row that the reply answers, as in {"answer": "42"}.')
    ] = "{}",
    model: Annotated[
        str | None,
        Option("--model", "-m", help="Parse the reply's reasoning and tool calls in this model's format."),
    ] = None,
    judges: Annotated[
        bool, Option("--judges", help="Only list the remote judges that the service has.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Try a grader on one reply, before training on it."""
    if judges:
        _list_judges(as_json)
        return
    if grader is None or reply is None:
        raise InputError('Give a grader and a reply, as in: megatune grade grader.yaml "The reply"')
    config, row = read_grader(grader), parse_yaml(item, place="--item")
    with connect(worker=True) as client, err.status("Grading"):  # a local model runs on a worker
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
    metadata = trial["metadata"]
    likeliest = sorted(metadata["scores"].items(), key=lambda score: -score[1])[:_SHOWN_LABELS]
    details = {
        "Labels": ", ".join(f"{label} {probability:.0%}" for label, probability in likeliest) or None,
        "Tokens": f"{tokens:,}" if (tokens := metadata.get("token_usage")) else None,
        "Error": metadata["error"],
    }
    out.print(details_table({"Reward": f"{trial['reward']:g}", **parts, **details}))


def _list_judges(as_json: bool) -> None:
    with connect() as client:
        judges = client.get("/judges")["data"]
    if as_json:
        print_json(judges)
    elif judges:
        out.print(literal("\n".join(judge["id"] for judge in judges)))
    else:
        note("The operator has set no MEGATUNE_JUDGES. Any model that a job could name can still be a judge.")
