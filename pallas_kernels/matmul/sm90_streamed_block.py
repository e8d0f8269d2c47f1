"""One block of the streamed matmul. Its weights pass through shared memory, as the tensor cores' first operand.

A step brings 128 lines of 128 bytes: one of each of 128 outputs, or neighbouring ones, called slices, of fewer. The
blocks of a cluster may split the steps. At the end, shared memory serves to add up the slices and the splits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Quantised, QuantisedActivations
from pallas_kernels.matmul import sm90_streamed_norm
from pallas_kernels.matmul.product import Normed
from pallas_kernels.matmul.sm90_streamed_norm import NormedRows
from pallas_kernels.matmul.sm90_streamed_sums import LINE, Operands, Step

LINES = 128
THREADS = 256
WARPS = THREADS // 32
AT_ONCE = THREADS // 8  # Lines that one copy by every thread brings.
WEIGHT_BYTES = LINES * LINE
SUMS_BYTES = 4 * (LINES + 4)  # Of a row. The padding keeps a warp's writes in different banks.


def _values(operand: Any) -> Any:
    return operand.values if isinstance(operand, QuantisedActivations | Quantised) else operand


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Family:
    """Products of the same rows with matrices of one type, which share their code."""

    x: Any
    weights: list[Any]
    dtype: DTypeLike = field(metadata={"static": True})
    groups: int = field(metadata={"static": True})

    @property
    def outputs(self) -> int:
        return sum(weight.shape[0] for weight in self.weights)

    @property
    def lines(self) -> int:
        """Of one output."""
        values = _values(self.weights[0])
        return values.shape[1] * values.dtype.itemsize // LINE

    @property
    def row_lines(self) -> int:
        """Those of a row that come with one of the weights."""
        if isinstance(self.x, Normed):
            return 0
        return _values(self.x).dtype.itemsize // _values(self.weights[0]).dtype.itemsize

    def tiles(self, rows: int, outputs: int) -> list[int]:
        return [pl.cdiv(self.x.shape[0], rows) * pl.cdiv(weight.shape[0], outputs) for weight in self.weights]


class Shape(NamedTuple):
    rows: int  # In eights.
    splits: int
    slices: int
    stages: int = 3

    @property
    def outputs(self) -> int:
        return LINES // self.slices

    @property
    def scale_bytes(self) -> int:
        """Of a stage: a word for each warp's weights, and then one for each slice of each row."""
        return 4 * (WARPS + self.slices * self.rows)

    def stage_bytes(self, family: Family) -> int:
        return WEIGHT_BYTES + family.row_lines * self.slices * self.rows * LINE

    def shared_bytes(self, family: Family) -> int:
        resident = sm90_streamed_norm.shared_bytes(family.x) if isinstance(family.x, Normed) else 0
        return resident + self.stages * (self.stage_bytes(family) + self.scale_bytes)

    def filling(self, room: int, family: Family) -> "Shape":
        """With more stages if they fit, up to the most that help."""
        deeper = (self._replace(stages=stages) for stages in (6, 5, 4))
        return next((shape for shape in deeper if shape.shared_bytes(family) <= room), self)


def _pointer(refs: Sequence[Ref], which: Array, row: Array) -> Array:
    """The address of a row of one of some matrices with equal rows."""
    text = "".join(f"setp.eq.s32 p, $which, {i}; @p mov.b64 at, $refs{i}; " for i in range(1, len(refs)))
    row_bytes = refs[0].shape[1] * refs[0].dtype.itemsize
    text = f".reg .pred p; .reg .b64 at; mov.b64 at, $refs; {text} mad.wide.s32 $out, $row, {row_bytes}, at;"
    return simt.named_ptx(text, (jnp.int64,), refs=list(refs), which=which, row=row)[0]


def _copy_word(source: Any, offset: Array, target: Array, wanted: Array) -> None:
    simt.ptx(simt.address(0) + "@$2 cp.async.ca.shared.global [$3], [at], 4;", source, offset, wanted, target)


@dataclass
class Block:
    family: Family  # Of refs.
    shape: Shape
    outs: Sequence[Ref]
    rounded: Sequence[Ref]  # Values and scales, if `ue8m0` says how to round the one result.
    ue8m0: bool | None
    shared: Array  # Its address.
    tile: Array

    def run(self) -> None:
        family = self.family
        shape = self.shape
        self.thread = simt.thread_id()
        self._find_work()
        self.normed = NormedRows(family.x, self.shared) if isinstance(family.x, Normed) else None
        self.ring = self.shared + (sm90_streamed_norm.shared_bytes(family.x) if self.normed else 0)

        def step(i: Array, totals: Sequence[Array]) -> Sequence[Array]:
            simt.ptx(f"cp.async.wait_group {shape.stages - 2}; fence.proxy.async.shared::cta; barrier.sync 0;")
            self._copy(i + shape.stages - 1)
            return self._multiply(i, totals)

        if self.normed:
            self.normed.load()
        pl.loop(0, shape.stages - 1)(self._copy)
        if self.normed:
            self.normed.store()
        self._finish(lax.fori_loop(0, self.count, step, (jnp.float32(0),) * (shape.rows // 2)))

    def _find_work(self) -> None:
        family = self.family
        shape = self.shape
        tile = self.tile
        self.which = jnp.int32(0)
        self.outputs = jnp.int32(family.weights[0].shape[0])
        for i, first in enumerate(accumulate(family.tiles(shape.rows, shape.outputs)[:-1]), start=1):
            later = jnp.int32(i), self.tile - first, jnp.int32(family.weights[i].shape[0])
            so_far = self.which, tile, self.outputs
            self.which, tile, self.outputs = map(partial(lax.select, self.tile >= first), later, so_far)
        row_tiles = pl.cdiv(family.x.shape[0], shape.rows)
        self.row = lax.rem(tile, row_tiles) * shape.rows
        self.output = lax.div(tile, row_tiles) * shape.outputs
        self.member = lax.axis_index("member") if shape.splits > 1 else jnp.int32(0)
        steps = family.lines // shape.slices
        self.first = lax.div(self.member * steps, shape.splits)
        self.count = lax.div((self.member + 1) * steps, shape.splits) - self.first
        self.weights = _pointer([_values(weight) for weight in family.weights], self.which, self.output)
        if isinstance(family.weights[0], Quantised):  # A thread copies the scales of the warp with its number.
            output = lax.min(self.output + (16 * self.thread & shape.outputs - 1), self.outputs - 1)
            block = lax.div(output, family.weights[0].block[0])
            self.scales = _pointer([weight.scales for weight in family.weights], self.which, block)

    def _stage(self, i: Array) -> tuple[Array, Array]:
        """The addresses of its tiles and of its scales."""
        shape = self.shape
        stage = lax.rem(i, shape.stages)
        size = shape.stage_bytes(self.family)
        return self.ring + stage * size, self.ring + shape.stages * size + stage * shape.scale_bytes

    def _copy(self, i: Array) -> None:
        """Lines past the last output or row keep what they held, which spoils only their own sums."""
        family = self.family
        shape = self.shape
        x = family.x
        tiles, scales = self._stage(i)
        line = (self.first + i) * shape.slices
        wanted = i < self.count
        outputs = jnp.where(wanted, self.outputs - self.output, 0)
        rows = jnp.where(wanted, x.shape[0] - self.row, 0)
        self._copy_lines(self.weights, family.lines, line, 1, shape.outputs, outputs, tiles)
        before = lax.div(self.output, family.outputs // family.groups) * family.lines if family.groups > 1 else 0
        for half in range(family.row_lines):
            source = _values(x).at[self.row]
            first = (before + line) * family.row_lines + half
            target = tiles + WEIGHT_BYTES + half * shape.slices * shape.rows * LINE
            length = family.lines * family.groups * family.row_lines
            self._copy_lines(source, length, first, family.row_lines, shape.rows, rows, target)
        if isinstance(family.weights[0], Quantised):
            own = line + lax.div(16 * self.thread, shape.outputs)
            _copy_word(self.scales, 4 * own, scales + 4 * self.thread, wanted & (self.thread < WARPS))
        if isinstance(x, QuantisedActivations):
            own = lax.div(self.thread, shape.rows)
            row = lax.rem(self.thread, shape.rows)
            at = (before + line + own) * x.shape[0] + self.row + row
            _copy_word(x.scales, 4 * at, scales + 4 * (WARPS + self.thread), (own < shape.slices) & (row < rows))
        simt.ptx("cp.async.commit_group;")

    def _copy_lines(
        self, source: Any, length: int, first: Array, stride: int, height: int, real: Array, target: Array
    ) -> None:
        """Each slice of `real` rows of `length` lines, to a tile of `height` rows. Slices lie `stride` lines apart."""
        slices = self.shape.slices
        together = AT_ONCE // height if AT_ONCE % height == 0 else 1  # Slices that one copy brings.
        place = self.thread >> 3
        chunk = self.thread & 7
        own, row = (lax.div(place, height), lax.rem(place, height)) if together > 1 else (jnp.int32(0), place)
        left = jnp.where(own < slices, lax.min(real, height) - row, 0)
        text = ".reg .pred p; " + simt.address(0)
        for done in range(0, height, AT_ONCE):
            text += f"setp.gt.s32 p, $2, {done}; "
            for i in range(0, slices, together):
                to, offset = (i * height + done) * LINE, (done * length + i * stride) * LINE
                text += f"@p cp.async.cg.shared.global [$3+{to}], [at+{offset}], 16; "
        at = (row * length + first + own * stride) * LINE + 16 * chunk
        simt.ptx(text, source, at, left, target + simt.swizzled_offset(place, chunk, LINE))

    def _multiply(self, i: Array, totals: Sequence[Array]) -> Sequence[Array]:
        shape = self.shape
        tiles, scales = self._stage(i)
        rows, row_scales = tiles + WEIGHT_BYTES, scales + 4 * WARPS
        if self.normed:
            rows, row_scales = self.normed.line((self.first + i) * shape.slices)
        warpgroup = self.thread >> 7
        own = lax.div(self._own_line(), shape.outputs)
        quad = self.thread & 3
        parts = max(1, shape.slices // 2)
        operands = Operands(
            weights=(tiles + warpgroup * (WEIGHT_BYTES // 2)) >> 4,
            rows=(rows + warpgroup * (shape.slices // 2 * shape.rows * LINE)) >> 4,
            scale=scales + 4 * (self.thread >> 5),
            row_scales=row_scales + own * 4 * shape.rows + 8 * quad,
            own_line=tiles + simt.swizzled_offset(self._own_line(), 0, LINE),
            own_bytes=0x9180 + 0x2222 * quad,
            part=own & parts - 1,
        )
        rounded = isinstance(self.family.x, QuantisedActivations | Normed)
        return Step(self.family.weights[0], rounded, shape.rows, parts, shape.slices * shape.rows)(totals, operands)

    def _own_line(self) -> Array:
        """The thread also has the eighth after it."""
        return (self.thread >> 5) * 16 + ((self.thread & 31) >> 2)

    def _finish(self, totals: Sequence[Array]) -> None:
        """The sums go to shared memory, and then a warp adds up all those of a row."""
        shape = self.shape
        meet = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
        simt.sync_block()
        places = ((i // 4 * 8 + i % 2) * SUMS_BYTES + 32 * (i // 2 % 2) for i in range(len(totals)))
        text = "".join(f"st.shared.f32 [$0+{place}], ${i + 1}; " for i, place in enumerate(places))
        text += f"fence.release.sync_restrict::shared::cta.cluster; {meet}" if shape.splits > 1 else "barrier.sync 0;"
        simt.ptx(text, self.shared + 2 * (self.thread & 3) * SUMS_BYTES + 4 * self._own_line(), *totals)
        first = self.member * WARPS + (self.thread >> 5)
        left = lax.min(self.family.x.shape[0] - self.row, shape.rows) - first
        stride = shape.splits * WARPS
        pl.loop(0, lax.div(left + stride - 1, stride))(lambda turn: self._write(first + turn * stride))
        if shape.splits > 1:  # A block's shared memory must outlast the others' reads of it.
            simt.ptx(meet)

    def _write(self, row: Array) -> None:
        shape = self.shape
        first = 4 * (self.thread & 31)
        address = self.shared + row * SUMS_BYTES + 4 * (first & shape.outputs - 1)
        text = ".reg .b32 at; .reg .f32 x<4>; " + "".join(f"mov.f32 ${i}, 0.0; " for i in range(4))
        for member in range(shape.splits):
            text += f"mapa.shared::cluster.u32 at, $4, {member}; " if shape.splits > 1 else "mov.b32 at, $4; "
            for part in range(0, 4 * LINES, 4 * shape.outputs):
                text += f"ld.shared{'::cluster' * (shape.splits > 1)}.v4.f32 {{x0, x1, x2, x3}}, [at+{part}]; "
                text += "".join(f"add.f32 ${i}, ${i}, x{i}; " for i in range(4))
        sums = list(simt.ptx(text, address, out=(jnp.float32,) * 4))
        output = self.output + first
        real = (first < shape.outputs) & (output < self.outputs)
        for i, out in enumerate(self.outs):
            lanes.store(out.at[self.row + row], output, sums, real & (self.which == i))
        if self.ue8m0 is not None:
            lanes.store_rounded(self.rounded, self.row + row, output, lanes.to_bfloat16(sums), self.ue8m0, True)
