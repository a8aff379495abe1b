"""`megatune keys ...`. These work on the database itself, so that no key can make another."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from megatune_cli.display import units
from megatune_cli.display.console import list_table, note, out, print_json, print_result
from megatune_cli.options import AsJson

app = typer.Typer(
    help="Create and revoke API keys. Opens the database, so it needs the service's settings.",
    no_args_is_help=True,
)

KeyName = Annotated[str, Argument(metavar="NAME", help="Who or what the key is for.")]


@app.command()
def create(
    name: KeyName,
    project: Annotated[str, Option(help="The key sees only this project's files and jobs.")] = "default",
    as_json: AsJson = False,
) -> None:
    """Create a key. It is printed only this once."""
    from megatune_cli.embedded import migrate
    from megatune_core import keys

    secret = keys.create_key(migrate(), name, project)
    print_result({"name": name, "project": project, "key": secret}, secret, as_json)
    if not as_json:
        note("Keep it now: only its hash is stored.", "dim")


@app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List keys, revoked ones too."""
    from megatune_cli.embedded import migrate
    from megatune_core import keys

    found = keys.list_keys(migrate())
    if as_json:
        print_json([asdict(key) for key in found])
        return
    table = list_table("NAME", "PROJECT", "KEY", "CREATED", "REVOKED")
    for key in found:
        revoked = units.moment(key.revoked_at) if key.revoked_at else ""
        table.add_row(key.name, key.project, key.hint, units.moment(key.created_at), revoked)
    out.print(table)


@app.command()
def revoke(name: KeyName, as_json: AsJson = False) -> None:
    """Stop a key from working, at once."""
    from megatune_cli.embedded import migrate
    from megatune_core import keys

    keys.revoke_key(migrate(), name)
    print_result({"name": name, "revoked": True}, f"{name} is revoked.", as_json)
