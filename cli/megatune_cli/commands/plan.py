"""`megatune plan`: whether a model fits a machine, and how. It needs no service and no weights."""

import re
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from megatune_cli.display import units
from megatune_cli.display.console import err, literal, out, print_json, print_warnings
from megatune_cli.display.memory import memory_plan
from megatune_cli.job_flags import TrainingFlags, with_flags
from megatune_cli.options import AsJson
from megatune_engine.catalog import DEFAULT_METHOD
from megatune_engine.system.cards import CARDS

_MACHINE_FIELDS = ("gpu_name", "gpu_bytes", "host_bytes", "disk_bytes", "cores", "unified_memory", "rates")
_POWERS = {"M": 2, "G": 3, "T": 4}
_GPU_HELP = f"Its GPU, which sets the GPU memory and the speed: {', '.join(card.name for card in CARDS)}."


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([MGT])(I?)B?", text.strip().upper(), re.ASCII)
    if not match:
        raise BadParameter(f"Give a size such as 80GB, 512GiB or 1.5TB, not {text!r}.")
    amount, prefix, binary = match.groups()
    return round(float(amount) * (1024 if binary else 1000) ** _POWERS[prefix])


def _size(text: str) -> Any:
    return Option(parser=parse_size, metavar="SIZE", help=text, rich_help_panel="Another machine")


@with_flags
def plan(
    flags: TrainingFlags,
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, a local model or a ./folder.")],
    tokens_per_step: Annotated[int | None, Option(min=1, help="Tokens in one optimizer step.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help=_GPU_HELP, rich_help_panel="Another machine")
    ] = None,
    gpu_memory: Annotated[int | None, _size("Its GPU's memory, such as 141GB.")] = None,
    host_memory: Annotated[int | None, _size("Its RAM, such as 1.5TB.")] = None,
    disk: Annotated[int | None, _size("Its free disk space. Assumed to be enough unless given.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show whether and how a model fits this machine, or one that you describe. Needs no weights."""
    with err.status("Planning"):
        from megatune_cli import local_plan

        machine = local_plan.machine_with(card=gpu, gpu=gpu_memory, host=host_memory, disk=disk)
        method = flags.method or DEFAULT_METHOD
        is_another = (gpu, gpu_memory, host_memory) != (None, None, None)
        given = flags.hyperparameters({})
        memory = local_plan.plan(model, method, given, tokens_per_step, machine, is_another=is_another)
    if as_json:
        shown = {name: value for name, value in asdict(machine).items() if name in _MACHINE_FIELDS}
        print_json(memory | {"machine": shown})
        return
    capacity = {"gpu": machine.gpu_bytes, "host": machine.host_bytes}
    if machine.disk_bytes != local_plan.AMPLE_DISK:
        capacity["disk"] = machine.disk_bytes
    card = f"a GPU of {units.size(machine.gpu_bytes)}" if machine.gpu_bytes else "no GPU"
    verdict = f"{model} fits a machine with {card} and {units.size(machine.host_bytes)} of RAM.\n"
    out.print(literal(verdict, "bold"))
    out.print(memory_plan(memory, capacity))
    print_warnings(memory["warnings"])
