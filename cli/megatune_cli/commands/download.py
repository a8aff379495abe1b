"""`megatune download`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megatune_cli import names
from megatune_cli.connection import connect
from megatune_cli.display import units
from megatune_cli.display.console import literal, out, print_json
from megatune_cli.downloads import download_checkpoint
from megatune_cli.options import AsJson

CheckpointName = Annotated[
    str, Argument(metavar="NAME", help="The id of a job, an export or a checkpoint, or an ft: name.")
]
Best = Annotated[bool, Option("--best", help="Take the job's best checkpoint, not its last.")]


def download(
    name: CheckpointName,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="DIR", help="Where the files go.", show_default="the checkpoint's id"
        ),
    ] = None,
    best: Best = False,
    as_json: AsJson = False,
) -> None:
    """Download a model. Run it again to resume; every file's SHA-256 is checked."""
    with connect() as client:
        checkpoint_id = names.checkpoint_id(client, name, best=best)
        folder = output or Path(checkpoint_id)
        files = download_checkpoint(client, checkpoint_id, folder)
    if as_json:
        print_json({"checkpoint_id": checkpoint_id, "folder": str(folder), "files": files})
    else:
        size = units.size(sum(file["bytes"] for file in files))
        summary = f"{folder} holds the model: {len(files)} files, {size}, all checked."
        out.print(literal(summary), soft_wrap=True)
