"""`megatune webhooks ...`."""

from typing import Annotated

import httpx
import typer
from rich.table import Table
from typer import Argument, Option

from megatune_cli.client import Json, escaped
from megatune_cli.commands.lists import print_list
from megatune_cli.connection import connect
from megatune_cli.display import units
from megatune_cli.display.console import (
    details_table,
    list_table,
    literal,
    note,
    out,
    print_json,
    print_result,
)
from megatune_cli.errors import CommandError, InputError
from megatune_cli.options import AsJson, Limit, Yes, confirm

app = typer.Typer(help="Manage the URLs that are called when a job ends.", no_args_is_help=True)

_ENDPOINTS = "/webhook_endpoints"
_EVENT_PREFIX = "fine_tuning.job."
_EVENT_HELP = "A job's outcome: succeeded, failed or cancelled."
_URL_HELP = "The URL to call. Its host must be in the service's MEGATUNE_WEBHOOK_HOSTS."

EndpointId = Annotated[str, Argument(metavar="ENDPOINT", help="The endpoint's id.")]
Name = Annotated[str | None, Option(help="A name to show in lists.")]
Events = Annotated[list[str] | None, Option("--event", help=f"{_EVENT_HELP} Repeatable.")]


@app.command()
def create(
    url: Annotated[str, Argument(metavar="URL", help=_URL_HELP)],
    name: Name = None,
    events: Events = None,
    as_json: AsJson = False,
) -> None:
    """Add an endpoint, by default for every event. Its signing secret is printed only this once."""
    with connect() as client:
        event_types = _event_types(events) or client.get("/webhook_event_types")["data"]
        endpoint = client.post(
            _ENDPOINTS, {"url": url, "name": name or "webhook", "event_types": event_types}
        )
    _print_secret(endpoint, as_json)


@app.command("list")
def list_endpoints(as_json: AsJson = False) -> None:
    """List endpoints, newest first."""
    if_empty = "No endpoints yet. Add one with: megatune webhooks create URL"
    print_list(_ENDPOINTS, _endpoint_table, if_empty, as_json)


@app.command()
def show(endpoint_id: EndpointId, as_json: AsJson = False) -> None:
    """Show an endpoint."""
    with connect() as client:
        _print_endpoint(client.get(_path(endpoint_id)), as_json)


@app.command()
def update(
    endpoint_id: EndpointId,
    url: Annotated[str | None, Option(help=_URL_HELP)] = None,
    name: Name = None,
    events: Events = None,
    as_json: AsJson = False,
) -> None:
    """Change an endpoint's URL, name or events."""
    changes = {"url": url, "name": name, "event_types": _event_types(events)}
    if all(value is None for value in changes.values()):
        raise InputError("Say what to change, with --url, --name or --event.")
    with connect() as client:
        _print_endpoint(client.post(_path(endpoint_id), changes), as_json)


@app.command()
def rotate_secret(
    endpoint_id: EndpointId,
    keep_old: Annotated[bool, Option("--keep-old", help="Also sign with the old one, for 24 hours.")] = False,
    as_json: AsJson = False,
) -> None:
    """Replace an endpoint's secret, and print the new one."""
    body = {"keep_old_secret_active_for_24_hours": keep_old}
    with connect() as client:
        _print_secret(client.post(_path(endpoint_id, "rotate_secret"), body), as_json)


@app.command("test")
def send_sample(
    endpoint_id: EndpointId,
    event: Annotated[str, Option(help=_EVENT_HELP)] = "succeeded",
    as_json: AsJson = False,
) -> None:
    """Send a sample event now. It fails unless the receiver answers 2xx."""
    with connect() as client:
        result = client.post(_path(endpoint_id, "test"), {"event_type": _event_type(event)})
    answer = f"The receiver answered {result['status_code']}."
    is_accepted = httpx.codes.is_success(result["status_code"])
    if as_json or is_accepted:
        print_result(result, answer, as_json)
    if not is_accepted:
        raise CommandError(f"{answer} A delivery needs a 2xx.")


@app.command()
def deliveries(endpoint_id: EndpointId, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List what an endpoint was sent, newest first, and why any failed."""
    if_empty = (
        f"No deliveries in the last 7 days. Try the endpoint with: megatune webhooks test {endpoint_id}"
    )
    print_list(_path(endpoint_id, "deliveries"), _delivery_table, if_empty, as_json, limit)


@app.command()
def delete(endpoint_id: EndpointId, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete an endpoint, with any deliveries that are still pending."""
    confirm(f"Delete {endpoint_id} and its secret?", yes)
    with connect() as client:
        print_result(client.delete(_path(endpoint_id)), f"{endpoint_id} is deleted.", as_json)


def _path(endpoint_id: str, *rest: str) -> str:
    return "/".join([_ENDPOINTS, escaped(endpoint_id), *rest])


def _event_type(event: str) -> str:
    return event if "." in event else _EVENT_PREFIX + event


def _event_types(events: list[str] | None) -> list[str] | None:
    return [_event_type(event) for event in events] if events else None


def _short(*event_types: str) -> str:
    return ", ".join(event_type.removeprefix(_EVENT_PREFIX) for event_type in event_types)


def _endpoint_table(endpoints: list[Json]) -> Table:
    table = list_table("ENDPOINT", "NAME", "URL", "EVENTS")
    for each in endpoints:
        table.add_row(each["id"], literal(each["name"]), literal(each["url"]), _short(*each["event_types"]))
    return table


def _delivery_table(deliveries: list[Json]) -> Table:
    table = list_table("JOB", "EVENT", "TIME", "STATUS", "ATTEMPTS", "PROBLEM")
    for each in deliveries:
        table.add_row(
            each["job_id"],
            _short(each["event_type"]),
            units.moment(each["created_at"]),
            each["status"],
            str(each["attempts"]),
            literal(each["error"] or ""),
        )
    return table


def _print_secret(endpoint: Json, as_json: bool) -> None:
    print_result(endpoint, endpoint["signing_secret"], as_json)
    if not as_json:
        note(f"That is the signing secret of {endpoint['id']}. Keep it now: it is not shown again.", "dim")


def _print_endpoint(endpoint: Json, as_json: bool) -> None:
    if as_json:
        print_json(endpoint)
        return
    details = {
        "Endpoint": endpoint["id"],
        "Name": endpoint["name"],
        "URL": endpoint["url"],
        "Events": _short(*endpoint["event_types"]),
        "Secret": endpoint["signing_secret_hint"],
        "Updated": units.moment(endpoint["updated_at"]),
    }
    out.print(details_table(details))
