"""`megatune webhooks ...`."""

import typer

app = typer.Typer(help="Be told when a job ends.", no_args_is_help=True)
