"""The `megatune` command."""

import io
import sys
from typing import Annotated, NoReturn

import typer

from megatune_cli.commands import (
    chat,
    download,
    evaluations,
    exports,
    files,
    grade,
    jobs,
    keys,
    plan,
    preview,
    service,
    train,
    webhooks,
)
from megatune_cli.display.console import err, literal
from megatune_cli.errors import CommandError, ExitCode
from megatune_core.errors import ServiceError
from megatune_core.processes.hang_up import on_hang_up
from megatune_engine.errors import CapacityError, EngineError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for command in (train.train, preview.preview, plan.plan, grade.grade):
    app.command(rich_help_panel="Fine-tune")(command)
app.command("eval", rich_help_panel="Use a model")(evaluations.evaluate)
for command in (chat.chat, download.download, exports.export):
    app.command(rich_help_panel="Use a model")(command)
_GROUPS = {"jobs": jobs, "evals": evaluations, "exports": exports, "files": files, "webhooks": webhooks}
for name, group in _GROUPS.items():
    app.add_typer(group.app, name=name, rich_help_panel="Manage")
for command in (service.serve, service.worker, service.migrate):
    app.command(rich_help_panel="Run the service")(command)
app.add_typer(keys.app, name="keys", rich_help_panel="Run the service")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"megatune {version('megatune')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune models larger than your GPU.

    Commands use the service at MEGATUNE_URL, with the key in MEGATUNE_API_KEY.
    Without that, they use the one that is running on this machine, or start their own.
    """


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text may not exist in the locale
    try:
        with on_hang_up(_interrupt):
            app(arguments, prog_name="megatune")
    except CommandError as error:
        _fail(str(error), error.exit_code)
    except EngineError as error:
        _fail(str(error), ExitCode.FAILED if isinstance(error, CapacityError) else ExitCode.BAD_INPUT)
    except ServiceError as error:
        _fail(str(error), ExitCode.BAD_INPUT if error.status < 500 else ExitCode.FAILED)
    except OSError as error:
        if error.filename:
            _fail(f"{error.filename}: {error.strerror}.", ExitCode.BAD_INPUT)
        _fail(str(error), ExitCode.FAILED)


def _interrupt() -> NoReturn:
    """Closing the terminal does what Ctrl-C does."""
    raise KeyboardInterrupt


def _fail(message: str, code: ExitCode) -> NoReturn:
    err.print(literal("Error:", "bold red"), literal(message), soft_wrap=True)
    sys.exit(code)
