"""One block's share of an FP4 expert's matmul with few rows.

The weights are the tensor cores' long operand, and come from registers. Each warp streams its 16 outputs through
shared memory of its own, so there is no barrier in the loop. A value's bits, at the low end of an E4M3's exponent, are
the value times 2^-6. One `wgmma` covers the 32 inputs under one scale, which is then applied to its sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes, simt
from pallas_kernels.formats import BLOCK, FP4_BLOCK
from pallas_kernels.lanes import WARP
from pallas_kernels.simt import Ref

OUTPUTS, INPUTS = 16, 256  # Of a warp's stage.
VALUE_BYTES = OUTPUTS * INPUTS // 2
STAGE_BYTES = VALUE_BYTES + OUTPUTS * INPUTS // FP4_BLOCK


class Shape(NamedTuple):
    rows: int  # A multiple of 8.
    warps: int
    passes: int  # Over the inputs, each for other outputs.
    stages: int

    @property
    def outputs(self) -> int:
        return OUTPUTS * self.warps * self.passes

    def shared_bytes(self, inputs: int) -> int:
        return self.rows * (inputs + 4 * inputs // BLOCK) + self.warps * self.stages * STAGE_BYTES


def scratch(shape: Shape, inputs: int) -> Any:
    return plgpu.SMEM((shape.shared_bytes(inputs) // 4,), jnp.int32)


def _add_block(
    totals: Sequence[Array], words: Sequence[Array], exponents: Sequence[Array], x: Array, scales: Array, depth: int
) -> Sequence[Array]:
    """128 inputs. `words` alternate between this thread's two outputs; `x` and its `scales` are shared addresses."""
    n, word, exponent, address = len(totals), 2 * len(totals), 2 * len(totals) + 8, 2 * len(totals) + 10
    text = f".reg .b32 t, u, a<16>, low; .reg .f32 d<{4 * n}>, s<{n}>, w, x<2>; .reg .b64 b; "
    for i in range(8):  # Low halves of bytes become the first 16 inputs, and high halves the rest.
        first, source = i // 2 * 4 + i % 2, f"${word + i}"
        for target, sign, size in (first, "shl.b32 u, {}, 4", "shl"), (first + 2, "mov.b32 u, {}", "shr"):
            text += f"{size}.b32 t, {source}, 2; and.b32 t, t, 0x1C1C1C1C; {sign.format(source)}; "
            text += f"lop3.b32 a{target}, u, 0x80808080, t, 0xEA; "
    text += f"shr.u32 t, ${address}, 4; wgmma.fence.sync.aligned; "
    for j in range(4):  # `simt.start_product` explains the descriptor.
        sums, a = (", ".join(f"{name}{size * j + i}" for i in range(size)) for name, size in (("d", n), ("a", 4)))
        text += f"add.s32 low, t, {2 * j}; mov.b64 b, {{low, {(1 << 30) + depth // 2}}}; "
        text += f"wgmma.mma_async.sync.aligned.m64n{2 * n}k32.f32.e4m3.e4m3 {{{sums}}}, {{{a}}}, b, 0, 1, 1; "
    text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; "
    for j in range(4):
        for half in range(2):
            shift = f"shl.b32 t, ${exponent + half}, {23 - 8 * j}" if j < 3 else f"shr.b32 t, ${exponent + half}, 1"
            text += f"{shift}; and.b32 t, t, 0x7F800000; mov.b32 w, t; "
            for i in (i for i in range(n) if i // 2 % 2 == half):
                text += f"fma.rn.f32 s{i}, d{n * j + i}, w, s{i}; " if j else f"mul.rn.f32 s{i}, d{i}, w; "
    for i in range(n):
        text += f"ld.shared.v2.f32 {{x0, x1}}, [${address + 1}+{8 * i}]; " * (i % 4 == 0)
        text += f"fma.rn.f32 ${i}, s{i}, x{i % 2}, ${n + i}; "
    return simt.ptx(text, *totals, *words, *exponents, x, scales, out=(jnp.float32,) * n)


@dataclass
class Tile:
    """`shape.outputs` outputs from `first_output`, for `count` rows. `place` is as in `gpu_few.Tile`."""

    x: Any
    weights: Any
    out: Ref
    scratch: Ref
    shape: Shape
    first_output: Array
    place: Callable[[Array], tuple[Array, Array, Array]]
    count: Array

    def run(self) -> None:
        shape, thread, self.inputs = self.shape, simt.thread_id(), self.x.shape[1]
        self.lane, self.steps = thread & (WARP - 1), self.inputs // INPUTS
        self.output = self.first_output + (thread >> 5) * OUTPUTS
        self.rows = simt.shared_address(self.scratch)
        self.row_scales = self.rows + shape.rows * self.inputs
        self.ring = self.row_scales + shape.rows * 4 * self.inputs // BLOCK + (thread >> 5) * shape.stages * STAGE_BYTES
        pl.loop(0, shape.stages - 1)(self._copy)
        threads, pieces = WARP * shape.warps, self.count * (self.inputs // FP4_BLOCK)
        pl.loop(0, lax.div(pieces - thread + threads - 1, threads))(lambda i: self._stage_rows(thread + i * threads))
        simt.ptx("fence.proxy.async.shared::cta;")
        simt.sync_block()
        widths = range(8, shape.rows + 1, 8)
        lax.switch((self.count - 1) >> 3, [lambda rows=rows: self._multiply(rows) for rows in widths])  # type: ignore[misc]

    def _stage_rows(self, piece: Array) -> None:
        """32 inputs of a row, even ones first, as the weights will be."""
        row, block = lax.div(piece, self.inputs // FP4_BLOCK), lax.rem(piece, self.inputs // FP4_BLOCK)
        source = self.place(row)[0]
        words, scale = simt.read(self.x.values.at[source], block * FP4_BLOCK, 8), self.x.scales[block >> 2, source]
        for half, order in enumerate(("0x6420", "0x7531")):
            text = "".join(f"prmt.b32 ${i}, ${4 + 2 * i}, ${5 + 2 * i}, {order}; " for i in range(4))
            at = (block >> 2) * 1024 + simt.swizzled_offset(row, 2 * (block & 3) + half, self.inputs)
            simt.store_shared(self.rows + at, *simt.ptx(text, *words, out=(jnp.int32,) * 4, pure=True))
        simt.store_shared(
            self.row_scales + 4 * ((block >> 2) * self.shape.rows + row), scale * 64, where=block & 3 == 0
        )

    def _copy(self, done: Array) -> None:
        """A stage's row r is output 2r, and row 8 + r the next, so that a thread's two outputs are neighbours."""
        shape, lane, last = self.shape, self.lane, self.weights.shape[0] - 1
        first, step = self.output + lax.div(done, self.steps) * OUTPUTS * shape.warps, lax.rem(done, self.steps)
        stage, wanted = self.ring + lax.rem(done, shape.stages) * STAGE_BYTES, done < shape.passes * self.steps
        first = jnp.minimum(first, last + 1 - OUTPUTS)
        at = (first + 2 * (lane >> 3)) * (self.inputs // 2) + step * (INPUTS // 2) + 16 * (lane & 7)
        targets = [stage + simt.swizzled_offset(4 * i + (lane >> 3), lane & 7, 128) for i in range(2)]
        text = simt.address(0)
        for i in range(4):
            target, source = f"${3 + i % 2}+{1024 * (i // 2)}", (8 * (i % 2) + i // 2) * self.inputs // 2
            text += f"@$2 cp.async.cg.shared.global.L2::256B [{target}], [at+{source}], 16; "
        simt.ptx(text, self.weights.values, at, wanted, *targets)
        at = (first + (lane >> 1)) * (self.inputs // FP4_BLOCK) + 8 * step + 4 * (lane & 1)
        text = simt.address(0) + "@$2 cp.async.ca.shared.global.L2::128B [$3], [at], 4; cp.async.commit_group;"
        simt.ptx(text, self.weights.scales, at, wanted, stage + VALUE_BYTES + 4 * lane)

    def _multiply(self, rows: int) -> None:
        shape, lane = self.shape, self.lane

        def step(done: Array, i: Array, totals: Sequence[Array]) -> Sequence[Array]:
            simt.ptx(f"cp.async.wait_group {shape.stages - 2}; bar.warp.sync -1;")
            self._copy(done + i + shape.stages - 1)
            stage = self.ring + lax.rem(done + i, shape.stages) * STAGE_BYTES
            exponents = simt.load_shared(stage + VALUE_BYTES + 16 * (lane >> 2), *[jnp.int32] * 4)
            for half in range(2):
                words: list[Array] = []
                for chunk in 4 * half, 4 * half + 2:
                    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {simt.registers(0, 4)}, [$4];"
                    at = stage + simt.swizzled_offset(lane & 15, chunk + (lane >> 4), 128)
                    words += simt.ptx(text, at, out=(jnp.int32,) * 4)
                block = 2 * i + half
                x, scales = self.rows + 1024 * block, self.row_scales + 4 * shape.rows * block + 8 * (lane & 3)
                totals = _add_block(totals, words, exponents[half::2], x, scales, self.inputs)
            return totals

        @pl.loop(0, shape.passes)
        def _(turn: Array) -> None:
            zeros = (jnp.float32(0),) * (rows // 2)
            totals = lax.fori_loop(0, self.steps, lambda i, so_far: step(turn * self.steps, i, so_far), zeros)
            output, outputs = self.output + turn * OUTPUTS * shape.warps + 2 * (lane >> 2), self.out.shape[1]
            for i in (i for i in range(rows // 2) if i % 4 < 2):
                _, row, real = self.place(2 * (i - i % 4) + 2 * (lane & 3) + i % 4)
                lanes.store(self.out, row * outputs + output, [totals[i], totals[i + 2]], real & (output < outputs))
