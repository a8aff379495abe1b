"""A memory plan: what the planner chose, and what lives where."""

from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from megatune_cli.display import units
from megatune_cli.display.console import details_table

_TIERS = {"gpu": "GPU", "host": "Host memory", "disk": "Disk"}
_ACTIVATIONS = {"gpu": "on the GPU", "host": "in host memory", "both": "on the GPU and in host memory"}


def memory_plan(plan: dict[str, Any], capacity: dict[str, int] | None = None) -> RenderableType:
    """`capacity` gives each tier's bytes, where they are known."""
    trained = plan["trainable_parameters"]
    share = "all" if trained == plan["parameters"] else units.count(trained)
    choices = details_table(
        {
            "Parameters": f"{units.count(plan['parameters'])}, {share} trained",
            "Device": plan["device"],
            "Optimizer state": plan["optimizer_state"] + (", on disk" if plan["state_on_disk"] else ""),
            "Frozen weights": f"packed as {packing}" if (packing := plan.get("packed_as")) else None,
            "A step": _step(plan) if "step_seconds" in plan else None,
            "Experts": f"in groups of {group}" if (group := plan.get("expert_group")) else None,
            "Micro-batch": f"{plan['micro_batch_tokens']:,} tokens",
            "Activations": _ACTIVATIONS[plan["activations"]],
            "Cached on the GPU": f"{plan['cached_units']} units" if plan["cached_units"] else None,
        }
    )
    table = Table.grid(Column(), Column(justify="right"), Column(), Column(), padding=(0, 2))
    for tier, title in _TIERS.items():
        if not (used := plan[f"{tier}_bytes"]):
            continue
        room = (capacity or {}).get(tier)
        gauge = (ProgressBar(room, used, width=24), Text(f"of {units.size(room)}", "dim")) if room else ()
        table.add_row()
        table.add_row(Text(title, "bold"), Text(units.size(used), "bold"), *gauge)
        for part, size in plan[tier].items():
            if size:
                table.add_row(f"  {part.replace('_', ' ')}", units.size(size))
    return Group(choices, table)


def _step(plan: dict[str, Any]) -> str:
    card = f", if the GPU is as fast as the {plan['timed_as']}" if plan["timed_as"] else ""
    return f"{plan['tokens_per_step']:,} tokens, in about {plan['step_seconds']:g} s{card}"
