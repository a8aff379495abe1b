"""`megatune files ...`."""

import typer

app = typer.Typer(help="List and delete uploaded files.", no_args_is_help=True)
