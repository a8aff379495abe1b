"""Lends a model in host memory to the GPU for forward passes: what fits stays there, and the rest streams."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatune_engine.errors import CapacityError
from megatune_engine.system.machine import resolve_device
from megatune_engine.system.streams import StreamEvent, open_streams

_ALIGNMENT = 256
_BUFFERS = 2
_GPU_TO_BUS_SPEED = 40  # reading a weight from GPU memory, against fetching it from the host
_USABLE_SHARE = 0.9
CPU_WORKING_BYTES = 1 << 30  # fixed, because batches that follow free memory would not repeat bit for bit
# cuDNN plans anew for each shape, and here nearly every pass has a shape of its own.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Terms:
    streamed_layers: int
    working_bytes: int  # what the weights leave for caches and activations


def device_and_dtype(name: str) -> tuple[torch.device, torch.dtype]:
    """For a model that is only run. It computes in the precision that training would."""
    device = torch.device(resolve_device(name))
    return device, torch.float32 if device.type == "cpu" else torch.bfloat16


def choose_terms(
    model: nn.Module, device: torch.device, *, least: int, wanted: int, budget: int | None
) -> Terms:
    """Split memory between weights and work that needs `wanted` bytes at once, or `least` a piece.

    Streaming one more layer slows every pass, but the room that it frees may save whole batches.
    """
    if budget is None and device.type == "cpu":
        return Terms(0, max(least, CPU_WORKING_BYTES))
    budget = _free_gpu_bytes(device) if budget is None else budget
    total = _bytes(model)
    sizes = [_bytes(layer) for layer in _layers(model)]
    costs: dict[Terms, int] = {}
    for count in (0, *range(_BUFFERS + 1, len(sizes) + 1)):
        streamed = [sizes[index] for index in _spread(count, len(sizes))]
        working = budget - (total - sum(streamed)) - _BUFFERS * max(streamed, default=0)
        if working >= least:
            costs[Terms(count, working)] = math.ceil(wanted / working) * (
                total + _GPU_TO_BUS_SPEED * sum(streamed)
            )
    if not costs:
        raise CapacityError(
            f"One sequence needs {least / 1e9:.1f} GB beside the model's embeddings and two layers, and the GPU has "
            f"{budget / 1e9:.1f} GB free. Use shorter prompts or replies.",
        )
    return min(costs, key=costs.__getitem__)


@contextmanager
def lend(model: nn.Module, device: torch.device, streamed_layers: int = 0) -> Iterator[None]:
    """Inside, `model` runs on `device` under `forward_only`. Nothing is copied back, and the GPU is freed."""
    layers = _layers(model)
    streamed = [layers[index] for index in _spread(streamed_layers, len(layers))]
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.empty_cache)
            stack.callback(torch.cuda.synchronize, device)  # the host's weights may change once we return
        slots = _slots(model)
        for slot in slots:
            stack.callback(slot.bind, slot.host)
        if streamed:
            stack.enter_context(_streaming(streamed, device))
        _copy_unbound(slots, device)
        yield


@contextmanager
def forward_only() -> Iterator[None]:
    with torch.no_grad(), sdpa_kernel(_ATTENTION_BACKENDS):
        yield


@dataclass(frozen=True)
class _Slot:
    """Where a module keeps one of its tensors."""

    table: dict[str, Any]
    name: str
    host: Tensor

    def bind(self, tensor: Tensor) -> None:
        self.table[self.name] = tensor


def _copy_unbound(slots: list[_Slot], device: torch.device) -> None:
    copies: dict[int, Tensor] = {}  # tied tensors share one
    for slot in slots:
        if slot.table[slot.name] is slot.host:
            if id(slot.host) not in copies:
                copies[id(slot.host)] = slot.host.detach().to(device, non_blocking=True)
            slot.bind(copies[id(slot.host)])


@contextmanager
def _streaming(layers: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Layer i lives in buffer i % 2. When it has run, the buffer's next tenant starts to arrive."""
    streams = open_streams(device)
    size = max(sum(_aligned(slot.host) for slot in _slots(layer)) for layer in layers)
    buffers = torch.empty((_BUFFERS, size), dtype=torch.uint8, device=device)
    copies = [_bind_to_buffer(layer, buffers[index % _BUFFERS]) for index, layer in enumerate(layers)]
    tenants: list[int | None] = [None] * _BUFFERS
    arrivals: list[StreamEvent] = [None] * _BUFFERS

    def fetch(index: int) -> None:
        tenants[index % _BUFFERS] = index
        last_tenant_has_run = streams.mark()
        arrivals[index % _BUFFERS] = streams.upload(copies[index], last_tenant_has_run)

    def before(index: int) -> None:
        if tenants[index % _BUFFERS] != index:  # the first pass, or one after a pass that failed midway
            fetch(index)
        streams.wait(arrivals[index % _BUFFERS])

    def after(index: int) -> None:
        fetch(index + _BUFFERS if index + _BUFFERS < len(layers) else index % _BUFFERS)

    with ExitStack() as hooks:
        hooks.callback(streams.close)  # an upload must not outlive its buffer
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_, index=index: before(index)))
            hooks.enter_context(layer.register_forward_hook(lambda *_, index=index: after(index)))
        yield


def _bind_to_buffer(layer: nn.Module, buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
    slots = _slots(layer)
    copies = []
    for slot, start in zip(
        slots, accumulate((_aligned(slot.host) for slot in slots), initial=0), strict=False
    ):
        view = buffer[start : start + slot.host.nbytes].view(slot.host.dtype).view(slot.host.shape)
        slot.bind(view)
        copies.append((view, slot.host))
    return copies


def _slots(model: nn.Module) -> list[_Slot]:
    """Tensors on the meta device, such as a vision tower's, are never used and stay there."""
    tables: list[dict[str, Any]] = [
        t for module in model.modules() for t in (module._parameters, module._buffers)
    ]
    return [
        _Slot(table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and not tensor.is_meta
    ]


def _layers(model: nn.Module) -> list[nn.Module]:
    lists = (list(module) for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda layers: sum(map(_bytes, layers)), default=[])


def _spread(count: int, total: int) -> list[int]:
    """Evenly, so that resident layers compute while streamed ones arrive."""
    return [index * total // count for index in range(count)]


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()) if not tensor.is_meta)


def _aligned(tensor: Tensor) -> int:
    return math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT


def _free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    allowed = total * torch.cuda.get_per_process_memory_fraction(index) - torch.cuda.memory_reserved(device)
    return int(min(free, allowed) * _USABLE_SHARE)
