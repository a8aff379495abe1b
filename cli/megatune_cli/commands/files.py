"""`megatune files ...`."""

from typing import Annotated

import typer
from rich.console import Group
from typer import Argument, Option

from megatune_cli.client import Json, escaped
from megatune_cli.commands.lists import print_list
from megatune_cli.connection import connect
from megatune_cli.display import units
from megatune_cli.display.console import list_table, literal, note, out, print_json
from megatune_cli.options import METHOD_HELP, AsJson, Yes, confirm
from megatune_engine.catalog import DEFAULT_METHOD
from megatune_engine.spec import Method

app = typer.Typer(help="List, inspect and delete uploaded files.", no_args_is_help=True)


@app.command("list")
def list_files(as_json: AsJson = False) -> None:
    """List files, newest first, with the space that they take."""
    print_list(
        "/files", _table, "No files yet. `megatune train` and `megatune preview` upload them.", as_json
    )


@app.command()
def fields(
    file_id: Annotated[str, Argument(metavar="FILE_ID", help="The file's id.")],
    method: Annotated[Method, Option(metavar="NAME", help=METHOD_HELP)] = DEFAULT_METHOD,
    as_json: AsJson = False,
) -> None:
    """Show the fields of a file's first rows, and the part that each plays in training."""
    with connect() as client:
        found = client.get(f"/files/{escaped(file_id)}/fields", method=method)
    if as_json:
        print_json(found)
        return
    table = list_table("FIELD", "PART", "EXAMPLE")
    for field in found["fields"]:
        table.add_row(literal(field["name"]), field["part"], literal(" ".join(field["example"].split())))
    out.print(table)
    if found["needs_columns"]:
        note(
            f"The method {method} cannot read these rows as they are. Say which field plays which part, as in "
            "--column prompt=FIELD, or choose another method.",
            "yellow",
        )


@app.command()
def delete(
    file_ids: Annotated[list[str], Argument(metavar="FILE_ID", help="The files' ids.")],
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete files. One that an unfinished job needs is refused."""
    with connect() as client:
        # All are looked up first, so that a mistyped id deletes nothing.
        files = [client.get(f"/files/{escaped(file_id)}") for file_id in dict.fromkeys(file_ids)]
        names = literal(", ".join(file["filename"] for file in files))
        confirm(f"Delete {names}?", yes)
        deleted = []
        try:
            for file in files:
                deleted.append(client.delete(f"/files/{file['id']}"))
                if not as_json:
                    print(f"{file['id']} is deleted, which frees {units.size(file['bytes'])}.")
        finally:  # a refusal midway must not hide what has gone
            if as_json:
                print_json(deleted)


def _table(files: list[Json]) -> Group:
    table = list_table("ID", "NAME", "SIZE", "STATUS", "CREATED", "EXPIRES")
    table.columns[2].justify = "right"
    for file in files:
        table.add_row(
            file["id"],
            literal(file["filename"]),
            units.size(file["bytes"]),
            file["status"] if file["purpose"] == "fine-tune" else "results",
            units.moment(file["created_at"]),
            units.moment(file["expires_at"]) if file["expires_at"] else "",
        )
    return Group(table, f"\nTotal: {units.size(sum(file['bytes'] for file in files))}")
