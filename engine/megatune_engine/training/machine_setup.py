"""What a training job and an evaluation both do to their process before any other work."""

from pathlib import Path

import torch

from megatune_engine.reports import Message, Reporter
from megatune_engine.system.machine import Machine
from megatune_engine.system.streams import use_expandable_segments


def set_up_machine(
    device: str, folder: Path, report: Reporter, *, activity: str, host_bytes: int | None, cores: int | None
) -> Machine:
    """Configure torch, and return the share of the machine that the work may use.

    `activity` begins the warning about a GPU that cannot be used: "Training on the CPU."
    """
    use_expandable_segments()  # first, since detecting the machine starts CUDA
    machine = Machine.detect(device, folder).within(host_bytes, cores)
    if machine.gpu_problem:
        report(Message(f"{activity} on the CPU. {machine.gpu_problem}", "warn"))
    torch.set_num_threads(min(torch.get_num_threads(), machine.cores))
    return machine
