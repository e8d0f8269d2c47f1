"""What each NVIDIA GPU offers to a kernel."""

import os
import re
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from jax.experimental.mosaic.gpu import utils

KIB = 1024
PORTABLE_SHARED_BYTES = 99 * KIB  # What every GPU from Ampere on allows a block.
MOSAIC_BYTES = 16  # Of those, for a static byte of its own.
PORTABLE_SCRATCH_BYTES = PORTABLE_SHARED_BYTES - KIB  # What that leaves to arrays, which take whole KiB.
_MORE_SHARED_BYTES = {(8, 0): 163 * KIB, (9, 0): 227 * KIB, (10, 0): 227 * KIB, (10, 3): 227 * KIB}

# The sets of instructions that kernels are written in, and who has each.
TARGETS = {"sm90": "a Hopper GPU", "sm80": "a GPU from Ampere on"}

# `DSA_JAX_GPU` holds a newer GPU to the instructions of one of these, and to the least shared memory.
_FORCIBLE = {"sm80": (8, 0), "sm89": (8, 9)}
FORCED = os.environ.get("DSA_JAX_GPU", "")
if FORCED and FORCED not in _FORCIBLE:
    raise ValueError(f"DSA_JAX_GPU={FORCED!r} is unknown; use {' or '.join(map(repr, _FORCIBLE))}, or unset it")


class Gpu(NamedTuple):
    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most for a block. A multiprocessor has 1 KiB more, and each block takes 1 KiB of that.

    @property
    def targets(self) -> list[str]:
        if self.is_hopper:
            return ["sm90", "sm80"]
        return ["sm80"] if self.compute_capability >= (8, 0) else []

    @property
    def is_hopper(self) -> bool:
        """No later GPU has `wgmma`."""
        return self.compute_capability == (9, 0)

    @property
    def has_fp8(self) -> bool:
        """E4M3 in `cvt`, and in tensor cores of some kind."""
        return self.compute_capability >= (8, 9)

    @property
    def multiplies_fp8(self) -> bool:
        """Whether `mma.sync` takes E4M3 as it is. For Hopper and the B200, ptxas widens it at every instruction."""
        return self.has_fp8 and self.compute_capability[0] not in (9, 10)

    @property
    def has_bf16_arithmetic(self) -> bool:
        """`add`, `sub` and `mul` in bfloat16, and `cvt` from it. Earlier GPUs have only `fma`."""
        return self.compute_capability >= (9, 0)

    @property
    def largest_cluster(self) -> int:
        """A cluster's blocks must fit in one GPC, or Mosaic ends the process. An H20's GPCs may have fewer than 16."""
        if self.compute_capability[0] not in (9, 10):
            return 1  # The desktop Blackwells have clusters too, but with too few multiprocessors in reach to count on.
        # A GPU has up to 8 GPCs, which are made of pairs of multiprocessors.
        return 16 if self.multiprocessors > 8 * 14 else 8


def _gpu(capability: tuple[int, int], multiprocessors: int) -> Gpu:
    return Gpu(capability, multiprocessors, _MORE_SHARED_BYTES.get(capability, PORTABLE_SHARED_BYTES))


GPUS = {  # That can be assumed.
    "a100": _gpu((8, 0), 108),
    "l40s": _gpu((8, 9), 142),
    "rtx4090": _gpu((8, 9), 128),
    "h20": _gpu((9, 0), 78),
    "h100": _gpu((9, 0), 132),
    "h200": _gpu((9, 0), 132),
    "b200": _gpu((10, 0), 148),
    "rtx5090": _gpu((12, 0), 170),
}


def most_alike(gpu: Gpu) -> str:
    """The one of `GPUS` whose generation, and then size, is nearest."""

    def distance(name: str) -> list[int]:
        known = GPUS[name]
        versions = [abs(a - b) for a, b in zip(known.compute_capability, gpu.compute_capability, strict=True)]
        return [*versions, abs(known.multiprocessors - gpu.multiprocessors)]

    return min(GPUS, key=distance)


def compute_capability(device: Any) -> tuple[int, int]:
    """Zeros for what is not NVIDIA's: AMD's are named like "gfx942"."""
    found = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def describe(device: Any) -> Gpu:
    capability = compute_capability(device)
    if FORCED:
        return Gpu(min(capability, _FORCIBLE[FORCED]), device.core_count, PORTABLE_SHARED_BYTES)
    return _gpu(capability, device.core_count)


def lowering_for(capability: tuple[int, int]) -> AbstractContextManager:
    """For a process that has no GPU, in which Mosaic would write Hopper's instructions. It affects every thread."""
    return mock.patch.object(utils, "_infer_arch", lambda: capability)
