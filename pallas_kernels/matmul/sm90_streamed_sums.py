"""One step of the streamed matmul: a warpgroup's 64 lines of weights, times the rows, added to the totals.

A thread's i-th total is of its first or second line, by `i // 2 % 2`, and of row `8 * (i // 4) + i % 2` from its own.
Where the lines are of several slices, each meets the rows of all those slices, and a warp keeps its own part.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import simt
from pallas_kernels.formats import Fp8Blocks, Fp8SmallBlocks, Quantised
from pallas_kernels.matmul import sm80_fragments as fragments

LINE = 128  # Bytes.
DOTS = 32  # Registers for products under way.
TOGETHER = 2  # Products that start at once, of weights that must be widened.
_FENCE = "wgmma.fence.sync.aligned; "
_COMMIT = "wgmma.commit_group.sync.aligned; "
_WAIT = "wgmma.wait_group.sync.aligned 0; "
FIRST_TURN = 9  # The barriers by which the two warpgroups take turns at the tensor cores.
TURN_ROWS = 32


class Operands(NamedTuple):
    """Shared addresses, as far as `own_line`."""

    weights: Array  # Swizzled tiles of lines, in units of 16 bytes.
    rows: Array
    scale: Array  # The weights': a float32, or four exponents.
    row_scales: Array  # From the thread's first row on.
    own_line: Array  # The word with its first two weights.
    own_bytes: Array  # For `prmt`: its two of a word, each followed by its sign.
    part: Array
    turn: Array  # The warpgroup's barrier.
    next_turn: Array


@dataclass
class Step:
    weights: object  # Only their type counts.
    rounded: bool  # Whether the rows are in FP8, or else in bfloat16.
    rows: int
    parts: int
    second_half: int  # Lines to the rows' second tile, if they have twice the weights' bytes.

    def __call__(self, totals: Sequence[Array], operands: Operands) -> Sequence[Array]:
        n = self.n = len(totals)
        text = ".reg .b32 t, u, v, e, w<32>, p<32>; .reg .b64 a, b; .reg .pred mine; "
        text += f".reg .f32 d<{4 * n * self.parts}>, s, s<{n}>, x<{n}>, y<{n}>; "
        text += "ld.shared.b32 e, [$scale]; " * isinstance(self.weights, Quantised)
        text += "mov.b32 s, e; " if isinstance(self.weights, Fp8Blocks) else "mov.f32 s, 1.0; "
        for i in range(0, n // 2 * self.rounded, 2):
            text += f"ld.shared.v2.f32 {{s{i}, s{i + 1}}}, [$row_scales+{16 * i}]; "
            text += f"mul.f32 s{i}, s{i}, s; mul.f32 s{i + 1}, s{i + 1}, s; "
        sums = "y"
        if isinstance(self.weights, Fp8SmallBlocks) and self.rounded:
            text += self._by_small_blocks()
            sums = "x"
        elif isinstance(self.weights, Quantised) and not self.rounded:
            text += self._widened() + self._keep(0)
        else:
            text += _FENCE + "".join(self._start(0, quarter, quarter > 0) for quarter in range(4))
            text += _COMMIT + _WAIT + self._keep(0)
        for i in range(n):
            scale = f"s{i // 4 * 2 + i % 2}" if self.rounded else "s"
            text += f"fma.rn.f32 $out{i}, {sums}{i}, {scale}, $totals{i}; "
        return simt.named_ptx(text, (jnp.float32,) * n, totals=list(totals), **operands._asdict())

    def _product(self, kind: str, dots: int) -> str:
        columns = self.rows * self.parts
        return f"wgmma.mma_async.sync.aligned.m64n{columns}{kind} {_names('d', dots, columns // 2)}"

    def _start(self, dots: int, quarter: int, adds: bool) -> str:
        kind, flags = ("k32.f32.e4m3.e4m3", "1, 1") if self.rounded else ("k16.f32.bf16.bf16", "1, 1, 0, 0")
        text = _descriptor("a", "$weights", 32 * quarter) + _descriptor("b", "$rows", 32 * quarter)
        return text + f"{self._product(kind, dots)}, a, b, {int(adds)}, {flags}; "

    def _keep(self, dots: int) -> str:
        """The warp's part of a product becomes `y`."""
        text = ""
        for part in range(self.parts):
            text += f"setp.eq.s32 mine, $part, {part}; " * (part > 0)
            for i in range(self.n):
                text += f"{'@mine' * (part > 0)} mov.f32 y{i}, d{(dots * self.parts + part) * self.n + i}; "
        return text

    def _by_small_blocks(self) -> str:
        """A product covers the 32 inputs under one scale, which is then applied to its sums."""
        together = next((count for count in (4, 2) if count * self.n * self.parts <= DOTS), 1)
        text = ""
        for first in range(0, 4, together):
            some = range(first, first + together)
            text += _FENCE + "".join(self._start(j, j, False) for j in some) + _COMMIT + _WAIT
            for j in some:
                text += self._keep(j) + f"bfe.u32 t, e, {8 * j}, 8; shl.b32 t, t, 23; mov.b32 s, t; "
                text += "".join(f"fma.rn.f32 x{i}, y{i}, s, {f'x{i}' if j else 0.0}; " for i in range(self.n))
        return text

    def _widened(self) -> str:
        """The weights become bfloat16 in registers. Some are multiplied while the next are widened.

        With many rows the warpgroups take turns, or both would leave the tensor cores idle at the same time.
        """
        in_turn = self.rows >= TURN_ROWS
        text = ""
        for k in range(8):
            text += f"xor.b32 u, $own_line, {16 * k}; "
            text += "".join(f"ld.shared.b32 w{4 * k + i}, [u+{i % 2 * 8 * LINE + i // 2 * 8}]; " for i in range(4))
        for first in range(0, 8, TOGETHER):
            for i in range(4 * first, 4 * (first + TOGETHER)):
                text += f"prmt.b32 t, w{i}, 0, $own_bytes; " + fragments.fp8_pair(f"p{i}")
                if isinstance(self.weights, Fp8SmallBlocks):
                    text += f"bfe.u32 v, e, {i // 8 * 8}, 8; mul.lo.u32 v, v, 0x00800080; mul.rn.bf16x2 p{i}, p{i}, v; "
            text += "bar.sync $turn, 256; " * (in_turn and first == 0) + _FENCE
            for k in range(first, first + TOGETHER):
                text += _descriptor("b", "$rows", k // 4 * self.second_half * LINE + k % 4 * 32)
                text += f"{self._product('k16.f32.bf16.bf16', 0)}, {_names('p', k, 4)}, b, {min(k, 1)}, 1, 1, 0; "
        return text + _COMMIT + "bar.arrive $next_turn, 256; " * in_turn + _WAIT


def start_turns(warpgroup: Array) -> None:
    """The second warpgroup gives the first its turn."""
    simt.ptx(f"@$0 bar.arrive {FIRST_TURN}, 256;", warpgroup == 1)


def _descriptor(name: str, tile: str, offset: int) -> str:
    """`simt.start_product` explains it."""
    return f"add.s32 t, {tile}, {offset // 16}; mov.b64 {name}, {{t, {(1 << 30) + LINE // 2}}}; "


def _names(letter: str, group: int, count: int) -> str:
    return "{" + ", ".join(f"{letter}{group * count + i}" for i in range(count)) + "}"
