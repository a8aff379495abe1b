"""`megatune serve`, `worker` and `migrate`. They import the service late, so that the other commands start quickly."""

from pathlib import Path
from typing import Annotated

from typer import Option


def serve(
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 opens it to others.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    data_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Where jobs, files and models are kept.", show_default="MEGATUNE_DATA_DIR"
        ),
    ] = None,
    no_worker: Annotated[
        bool, Option("--no-worker", help="Start no worker, as when they run elsewhere.")
    ] = False,
) -> None:
    """Run the API, the dashboard, the broker and one worker."""
    from megatune_cli import embedded

    embedded.serve(host, port, data_dir, worker=not no_worker)


def worker(device: Annotated[str, Option(help="auto, cpu, or a GPU such as cuda:1.")] = "auto") -> None:
    """Run a worker alone, to add a GPU or a machine to a service."""
    from megatune_worker.app import run

    run(device)


def migrate() -> None:
    """Bring the database up to this release. `serve` does so by itself."""
    from megatune_cli import embedded

    embedded.migrate()
