"""Quantised matrices as bfloat16, in NumPy so that converting needs no device."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from checkpoints_convert.listing import Entry
from checkpoints_convert.tensors import DTYPES, Tensor
from checkpoints_convert.weights import as_type
from pallas_kernels.formats import BLOCK, FP4_BLOCK

_BYTES = np.arange(256, dtype=np.uint8)
# The values that each byte stands for. A table is several times faster than a cast.
VALUES = {
    "fp8": _BYTES[:, None].view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "fp4": np.stack([_BYTES & 15, _BYTES >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
}


@dataclass(frozen=True)
class Expanded(Tensor):
    entry: Entry

    def read(self, rows: range) -> np.ndarray:
        entry = self.entry
        assert entry.storage and entry.scales
        high, wide = (BLOCK, BLOCK) if entry.storage == "fp8" else (1, FP4_BLOCK)
        codes = entry.values.read(rows).view(np.uint8)
        if codes.ndim == 2:  # Then the rows cut through one matrix, perhaps in the middle of a block.
            rows, skipped = range(rows.start // high, (rows.stop - 1) // high + 1), rows.start % high
        else:
            skipped = 0
        scales = as_type(entry.scales, rows, np.dtype(np.float32))
        out = np.empty((*codes.shape[:-1], self.shape[-1]), DTYPES[self.dtype])
        for start in range(0, codes.shape[-2], BLOCK):  # Few enough rows to stay in the processor's cache.
            band = np.arange(start, min(start + BLOCK, codes.shape[-2]))
            values = VALUES[entry.storage].take(codes[..., band, :], axis=0).reshape(*codes.shape[:-2], len(band), -1)
            values *= scales[..., (band + skipped) // high, :].repeat(wide, -1)[..., : self.shape[-1]]
            out[..., start : start + BLOCK, :] = values
        return out


def expanded(entry: Entry) -> Tensor:
    values = entry.values
    return Expanded(values.name, "BF16", entry.shape, values.file, entry) if entry.storage else values
