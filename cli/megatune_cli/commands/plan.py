"""`megatune plan`: whether a model fits a machine, and how. It needs no service and no weights."""

import re
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from megatune_cli.display import units
from megatune_cli.display.console import err, literal, out, print_json
from megatune_cli.display.memory import memory_plan
from megatune_cli.options import AsJson, TrainingFlags, with_flags
from megatune_engine.catalog import DEFAULT_METHOD


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([MGT])(I?)B?", text.strip().upper(), re.ASCII)
    if not match:
        raise BadParameter(f"Give a size such as 80GB, 512GiB or 1.5TB, not {text!r}.")
    amount, prefix, binary = match.groups()
    return round(float(amount) * (1024 if binary else 1000) ** (" KMGT".index(prefix)))


def _size(text: str) -> Any:
    return Option(parser=parse_size, metavar="SIZE", help=text, rich_help_panel="Another machine")


@with_flags
def plan(
    flags: TrainingFlags,
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, a local model or a folder.")],
    tokens_per_step: Annotated[int | None, Option(min=1, help="Tokens in one optimizer step.")] = None,
    gpu_memory: Annotated[int | None, _size("Its GPU's memory, such as 141GB.")] = None,
    host_memory: Annotated[int | None, _size("Its RAM, such as 1.5TB.")] = None,
    disk: Annotated[int | None, _size("Its free disk; ample unless given.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a model would be trained on this machine, or on one that you describe."""
    with err.status("Planning"):
        from megatune_cli import local_plan

        machine = local_plan.machine_with(gpu=gpu_memory, host=host_memory, disk=disk)
        method = flags.method or DEFAULT_METHOD
        memory = local_plan.plan(model, method, flags.hyperparameters({}), tokens_per_step, machine)
    if as_json:
        print_json(memory | {"machine": asdict(machine)})
        return
    capacity = {"gpu": machine.gpu_bytes, "host": machine.host_bytes}
    if machine.disk_bytes != local_plan.AMPLE_DISK:
        capacity["disk"] = machine.disk_bytes
    gpu = f"a GPU of {units.size(machine.gpu_bytes)}" if machine.gpu_bytes else "no GPU"
    out.print(
        literal(f"{model} fits a machine with {gpu} and {units.size(machine.host_bytes)} of RAM.\n", "bold")
    )
    out.print(memory_plan(memory, capacity))
