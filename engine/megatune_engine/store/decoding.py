"""Decoding packed weights on the device: in a fused kernel, or in plain torch where that fails."""

import torch
from torch import Tensor

from megatune_engine.models.packing import PackedParts, Packing
from megatune_engine.models.skeleton import TensorSpec
from megatune_engine.reports import Message, Reporter
from megatune_engine.system.failures import first_line

_CHECKED_ROWS = 256
_CHECKED_VALUES_OF_ONE_ROW = 2**20


class WeightDecoder:
    """The fused kernel is held to the plain one on the first tensor of each format and shape."""

    def __init__(self, report: Reporter = lambda report: None) -> None:
        self._report, self._fused = report, True
        self._checked: set[tuple[Packing, torch.Size, torch.dtype]] = set()

    def decode(self, spec: TensorSpec, stored: Tensor, into: Tensor) -> Tensor:
        """The weight, as a view of the start of the flat tensor `into`."""
        packing = spec.packing
        assert packing
        parts = packing.parts(stored, spec.shape)
        out = into[: spec.shape.numel()].view(*spec.shape[:-2], *packing.matrix(spec.shape))
        if not (self._fused and out.is_cuda and self._decode_fused(packing, parts, out)):
            packing.unpack_into(parts, out)
        return packing.as_weight(out, spec.shape)

    def _decode_fused(self, packing: Packing, parts: PackedParts, out: Tensor) -> bool:
        try:
            from megatune_engine.store.triton_decoding import decode_fused  # only a GPU build has Triton

            decode_fused(packing, parts, out)
            if (kind := (packing, out.shape[-2:], out.dtype)) not in self._checked:
                _require_plain_bits(packing, parts, out)
                self._checked.add(kind)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            self._fused = False
            text = "The kernel that decodes packed weights failed its check, so a slower one decodes them"
            self._report(Message(f"{text}: {first_line(failure)}.", "warn"))
        return self._fused


def _require_plain_bits(packing: Packing, parts: PackedParts, out: Tensor) -> None:
    """Compares only a corner of the last matrix, since the plain kernel takes several times its result's memory."""
    last, rows, columns = (-1,) * (out.ndim - 2), _CHECKED_ROWS, _CHECKED_VALUES_OF_ONE_ROW
    found = out[last][:rows, :columns]
    codes = parts.codes[last][:rows, : columns * packing.bits // 8]
    scales = parts.scales[last][: -(-rows // packing.block[0]), : -(-columns // packing.block[1])]
    packing.unpack_into(PackedParts(codes, scales), expected := torch.empty_like(found))
    if not torch.allclose(found, expected, rtol=0, atol=0, equal_nan=True):
        raise NotImplementedError(f"its {packing} weights differ from plain PyTorch's")
