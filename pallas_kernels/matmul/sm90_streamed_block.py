"""One block of the streamed matmul. Its weights pass through shared memory, as the tensor cores' first operand.

A step brings 128 lines of 128 bytes: one of each of 128 outputs, or neighbouring ones, called slices, of fewer. One
warp copies, and two warpgroups multiply 64 lines each. A block may take several tiles in turn, or the blocks of a
cluster may split one's steps. After a tile, shared memory serves to add up the slices and the splits.
"""

from collections.abc import Callable, Sequence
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
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.simt import Ref, TensorMap
from pallas_kernels.common.stacks import StackSlice, Weight
from pallas_kernels.formats import BLOCK, Quantised, QuantisedActivations
from pallas_kernels.matmul import sm90_ring as ring
from pallas_kernels.matmul import sm90_streamed_norm
from pallas_kernels.matmul.product import Normed
from pallas_kernels.matmul.sm90_streamed_norm import MEET, WARPS, NormedRows
from pallas_kernels.matmul.sm90_streamed_sums import FIRST_TURN, LINE, Operands, Step, start_turns

LINES = 128
MOST_STAGES = 6
WEIGHT_BYTES = LINES * LINE
SUMS_BYTES = 4 * (LINES + 4)  # Of a row. The padding keeps a warp's writes in different banks.
SLOTS = 8  # For steps' scales. With more of them than stages, freeing a stage cannot overtake the loads of its scales.
BARRIER_BYTES = 2 * 8 * SLOTS


def _values(operand: Any) -> Any:
    return operand.values if isinstance(operand, QuantisedActivations | Quantised) else operand


class Lines(NamedTuple):
    """A matrix for the copy engine, which needs a whole stack."""

    values: Any  # [layers * rows, steps, lines of a step, a line's values]
    layer: Any

    @staticmethod
    def of(matrix: Weight, each: int) -> "Lines":
        stack, layer = (matrix.stack, matrix.layer) if isinstance(matrix, StackSlice) else (matrix, None)
        line = LINE // stack.dtype.itemsize
        return Lines(stack.reshape(-1, stack.shape[-1] // (each * line), each, line), layer)

    def boxes(self, slices: int, rows: int) -> TensorMap:
        _, _, each, line = self.values.shape
        return TensorMap(self.values, (each, slices, rows, line), 128, order=(2, 1, 0, 3))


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

    def sources(self) -> list[Lines]:
        """The matrices, and then any rows that are copied."""
        matrices = [Lines.of(_values(weight), 1) for weight in self.weights]
        return [*matrices, Lines.of(_values(self.x), self.row_lines)] if self.row_lines else matrices


class Shape(NamedTuple):
    rows: int  # In eights.
    splits: int
    slices: int
    turns: int
    stages: int = 2

    @property
    def outputs(self) -> int:
        return LINES // self.slices

    @property
    def scale_bytes(self) -> int:
        """Of a step: a word for each warp's weights, and then one for each slice of each row."""
        return 4 * (WARPS + self.slices * self.rows)

    def blocks(self, family: Family) -> int:
        """Or clusters."""
        return pl.cdiv(sum(family.tiles(self.rows, self.outputs)), self.turns)

    def stage_bytes(self, family: Family) -> int:
        return WEIGHT_BYTES + family.row_lines * self.slices * self.rows * LINE

    def offsets(self, family: Family) -> tuple[int, int, int, int]:
        """Of the stages, the sums, the scales and the end. With no tile to follow, the sums take the stages' place."""
        tiles = sm90_streamed_norm.shared_bytes(family.x) if isinstance(family.x, Normed) else 0
        after = tiles + self.stages * self.stage_bytes(family)
        sums = after if self.turns > 1 else tiles
        scales = max(after, sums + self.rows * SUMS_BYTES)
        return tiles, sums, scales, scales + SLOTS * self.scale_bytes

    def filling(self, room: int, family: Family) -> "Shape":
        """With more stages if they fit, up to the most that help."""
        deeper = (self._replace(stages=stages) for stages in range(MOST_STAGES, self.stages, -1))
        return next((shape for shape in deeper if shape.offsets(family)[-1] <= room), self)


class _Tile(NamedTuple):
    which: Array  # Of the family's matrices.
    outputs: Array  # That one's.
    output: Array
    row: Array


def start_barriers(first: Array) -> None:
    """A stage is full once one warp has arrived, and free once the others have."""
    arrivals = dict(enumerate([1] * SLOTS + [WARPS] * SLOTS))
    pl.when(simt.shuffle(simt.thread_id() >> 5, 0) == WARPS)(partial(ring.start_barriers, first, arrivals))
    simt.sync_block()


def _pick(which: Array, values: Sequence[Array | int]) -> Array:
    picked = jnp.int32(values[0])
    for i, value in enumerate(values[1:], start=1):
        picked = lax.select(which == i, jnp.int32(value), picked)
    return picked


def _choose(count: int) -> str:
    """PTX that sets `at` to one of some addresses."""
    others = (f"setp.eq.s32 it, $which, {i}; @it mov.b64 at, $choices{i}; " for i in range(1, count))
    return ".reg .pred it; .reg .b64 at; mov.b64 at, $choices; " + "".join(others)


def _address(choices: Sequence[Ref | TensorMap], which: Array) -> Array:
    text = _choose(len(choices)) + "mov.b64 $out, at;"
    return simt.named_ptx(text, (jnp.int64,), choices=list(choices), which=which)[0]


def _copy_box(boxes: Any, row: Array, step: Array, target: Array, barrier: Array, once: bool) -> None:
    text = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" + ".L2::cache_hint" * once
    operands = "[$3], [$0, {0, $1, $2, 0}], [$4]" + f", {ring.EVICT_FIRST}" * once
    simt.ptx(f"{ring.ELECT} @leader {text} {operands};", boxes, row, step, target, barrier)


def _copy_word(source: Any, offset: Array, target: Array, wanted: Array) -> None:
    simt.ptx(simt.address(0) + "@$2 cp.async.ca.shared.global [$3], [at], 4;", source, offset, wanted, target)


@dataclass
class Block:
    family: Family  # Of refs.
    sources: Sequence[Lines]
    shape: Shape
    outs: Sequence[Ref]
    rounded: Sequence[Ref]  # Values and scales, if `ue8m0` says how to round the one result.
    ue8m0: bool | None
    shared: Array  # Its address.
    barriers: Array
    index: Array  # Among the family's blocks.

    def __post_init__(self) -> None:
        shape = self.shape
        self.thread = simt.thread_id()
        self.ring = ring.Ring(self.barriers, self.barriers + 8 * SLOTS, shape.stages)
        self.tiles, self.sums, self.scales, _ = (self.shared + offset for offset in shape.offsets(self.family))
        self.member = lax.axis_index("member") if shape.splits > 1 else jnp.int32(0)
        steps = self.family.lines // shape.slices
        self.first = lax.div(self.member * steps, shape.splits)
        self.steps = lax.div((self.member + 1) * steps, shape.splits) - self.first

    def _each_tile(self, work: Callable[[_Tile, Array], None]) -> None:
        """Calls `work(tile, steps done)`."""
        blocks = self.shape.blocks(self.family)
        left = sum(self.family.tiles(self.shape.rows, self.shape.outputs)) - self.index
        turns = lax.div(left + blocks - 1, blocks) if self.shape.turns > 1 else 1
        pl.loop(0, turns)(lambda turn: work(self._find(self.index + turn * blocks), turn * self.steps))

    def _find(self, number: Array) -> _Tile:
        family = self.family
        shape = self.shape
        *firsts, _ = accumulate(family.tiles(shape.rows, shape.outputs), initial=0)
        which = sum(((number >= first).astype(jnp.int32) for first in firsts[1:]), jnp.int32(0))
        outputs = _pick(which, [weight.shape[0] for weight in family.weights])
        tile = number - _pick(which, firsts)
        row_tiles = pl.cdiv(family.x.shape[0], shape.rows)
        return _Tile(which, outputs, lax.div(tile, row_tiles) * shape.outputs, lax.rem(tile, row_tiles) * shape.rows)

    def _stage(self, count: Array) -> tuple[ring.Turn, Array, Array]:
        """For the block's step `count`, with the addresses of its tiles and of its scales."""
        turn = self.ring.turn(count)
        tiles = self.tiles + turn.stage * self.shape.stage_bytes(self.family)
        return turn, tiles, self.scales + (count & SLOTS - 1) * self.shape.scale_bytes

    def copy(self) -> None:
        pl.when(simt.shuffle(self.thread >> 5, 0) == WARPS)(partial(self._each_tile, self._copy))
        if self.shape.splits > 1:  # As in `_finish`.
            ring.sync_cluster()
            ring.sync_cluster()

    def _copy(self, tile: _Tile, done: Array) -> None:
        """Lines past the last output are another layer's or zeros, which spoils only their own sums."""
        family = self.family
        shape = self.shape
        x = family.x
        lane = self.thread & WARP - 1
        matrices = self.sources[: len(family.weights)]
        boxes = _address([matrix.boxes(shape.slices, shape.outputs) for matrix in matrices], tile.which)
        layers = [0 if matrix.layer is None else matrix.layer[...] for matrix in matrices]
        first_row = _pick(tile.which, layers) * tile.outputs + tile.output
        before = lax.div(tile.output, family.outputs // family.groups) * family.lines if family.groups > 1 else 0
        scaled = isinstance(family.weights[0], Quantised)
        if scaled:  # A lane copies the scales of the warp with its number.
            scales = _address([weight.scales for weight in family.weights], tile.which)
            output = lax.min(tile.output + (16 * lane & shape.outputs - 1), tile.outputs - 1)
            own_scale = lax.div(output, family.weights[0].block[0]) * family.lines + lax.div(16 * lane, shape.outputs)

        @pl.loop(0, self.steps)
        def _(i: Array) -> None:
            turn, tiles, slot = self._stage(done + i)
            line = (self.first + i) * shape.slices
            turn.wait_until_free()
            _copy_box(boxes, first_row, line, tiles, turn.full, once=x.shape[0] <= shape.rows)
            if family.row_lines:
                rows = self.sources[-1].boxes(shape.slices, shape.rows)
                _copy_box(rows, tile.row, before + line, tiles + WEIGHT_BYTES, turn.full, once=False)
            if scaled:
                _copy_word(scales, 4 * (own_scale + line), slot + 4 * lane, lane < WARPS)
                if isinstance(x, QuantisedActivations):
                    self._copy_row_scales(tile.row, before + line, slot + 4 * WARPS)
                simt.ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", turn.full)
            ring.expect(turn.full, shape.stage_bytes(family))

    def _copy_row_scales(self, first: Array, line: Array, target: Array) -> None:
        x = self.family.x
        shape = self.shape
        for done in range(0, shape.slices * shape.rows, WARP):
            word = done + (self.thread & WARP - 1)
            own = lax.div(word, shape.rows)
            row = first + lax.rem(word, shape.rows)
            wanted = (own < shape.slices) & (row < x.shape[0])
            _copy_word(x.scales, 4 * ((line + own) * x.shape[0] + row), target + 4 * word, wanted)

    def multiply(self) -> None:
        self.warpgroup = lax.axis_index("warpgroup")
        start_turns(self.warpgroup)
        self.normed = NormedRows(self.family.x, self.shared) if isinstance(self.family.x, Normed) else None
        if self.normed:
            self.normed.load()
            self.normed.store()

        def one(tile: _Tile, done: Array) -> None:
            zeros = (jnp.float32(0),) * (self.shape.rows // 2)
            self._finish(tile, lax.fori_loop(0, self.steps, partial(self._step, done), zeros))

        self._each_tile(one)

    def _step(self, done: Array, i: Array, totals: Sequence[Array]) -> Sequence[Array]:
        shape = self.shape
        turn, tiles, scales = self._stage(done + i)
        rows, row_scales = tiles + WEIGHT_BYTES, scales + 4 * WARPS
        if self.normed:
            rows, row_scales = self.normed.line((self.first + i) * shape.slices)
        warpgroup = self.warpgroup
        own = lax.div(self._own_line(), shape.outputs)
        quad = self.thread & 3
        parts = max(1, shape.slices // 2)
        operands = Operands(
            weights=(tiles + warpgroup * (WEIGHT_BYTES // 2)) >> 4,
            rows=(rows + warpgroup * (shape.slices // 2 * shape.rows * LINE)) >> 4,
            scale=scales + 4 * (self.thread >> 5),
            row_scales=row_scales + own * 4 * shape.rows + 8 * quad,
            own_line=tiles + simt.swizzled_offset(self._own_line(), 0, LINE) + 2 * (quad & 2),
            own_bytes=0x9180 + 0x2222 * (quad & 1),
            part=own & parts - 1,
            turn=FIRST_TURN + warpgroup,
            next_turn=FIRST_TURN + 1 - warpgroup,
        )
        rounded = isinstance(self.family.x, QuantisedActivations | Normed)
        turn.wait_until_full()
        totals = Step(self.family.weights[0], rounded, shape.rows, parts, shape.slices * shape.rows)(totals, operands)
        ring.arrive(turn.free)
        return totals

    def _own_line(self) -> Array:
        """The thread also has the eighth after it."""
        return (self.thread >> 5) * 16 + ((self.thread & 31) >> 2)

    def _finish(self, tile: _Tile, totals: Sequence[Array]) -> None:
        """The sums go to shared memory, and then eight threads add up all those of a row."""
        shape = self.shape
        places = ((i // 4 * 8 + i % 2) * SUMS_BYTES + 32 * (i // 2 % 2) for i in range(len(totals)))
        text = MEET + "".join(f"st.shared.f32 [$0+{place}], ${i + 1}; " for i, place in enumerate(places))
        text += "fence.release.sync_restrict::shared::cta.cluster;" if shape.splits > 1 else MEET
        simt.ptx(text, self.sums + 2 * (self.thread & 3) * SUMS_BYTES + 4 * self._own_line(), *totals)
        if shape.splits > 1:
            ring.sync_cluster()
        rows = lax.min(self.family.x.shape[0] - tile.row, shape.rows)
        first = 4 * (self.member + shape.splits * (self.thread >> 5))
        stride = 4 * shape.splits * WARPS

        @pl.loop(0, lax.div(rows - first + stride - 1, stride))
        def _(turn: Array) -> None:
            row = first + turn * stride + (self.thread >> 3 & 3)
            self._write(tile, tile.row + row, self._add_up(lax.min(row, rows - 1)), row < rows)

        if shape.splits > 1:  # A block's shared memory must outlast the others' reads of it.
            ring.sync_cluster()

    def _add_up(self, row: Array) -> list[Array]:
        """Four of every 32 outputs."""
        shape = self.shape
        count = max(4, shape.outputs // 8)
        text = ".reg .b32 at; .reg .f32 x<4>; " + "".join(f"mov.f32 $out{i}, 0.0; " for i in range(count))
        for member in range(shape.splits):
            text += f"mapa.shared::cluster.u32 at, $sums, {member}; " if shape.splits > 1 else "mov.b32 at, $sums; "
            for part in range(0, LINES, shape.outputs):
                for first in range(0, count, 4):
                    place = 4 * (part + 8 * first)
                    text += f"ld.shared{'::cluster' * (shape.splits > 1)}.v4.f32 {{x0, x1, x2, x3}}, [at+{place}]; "
                    text += "".join(f"add.f32 $out{first + i}, $out{first + i}, x{i}; " for i in range(4))
        sums = self.sums + row * SUMS_BYTES + 4 * (4 * (self.thread & 7) & shape.outputs - 1)
        return list(simt.named_ptx(text, (jnp.float32,) * count, sums=sums))

    def _write(self, tile: _Tile, row: Array, sums: list[Array], real: Array) -> None:
        mine = 4 * (self.thread & 7)
        size = jnp.dtype(self.family.dtype).itemsize
        outputs = [tile.output + mine + 8 * i for i in range(0, len(sums), 4)]
        words = sums if size == 4 else lanes.pack(sums)
        text = ".reg .pred p; " + _choose(len(self.outs)) + f"mad.wide.s32 at, $output, {size}, at; "
        for i in range(len(outputs)):
            each = ", ".join(f"$words{size * i + j}" for j in range(size))
            text += f"setp.gt.s32 p, $left, {32 * i}; @p st.global.v{size}.b32 [at+{32 * i * size}], {{{each}}}; "
        left = jnp.where(real & (mine < self.shape.outputs), tile.outputs - outputs[0], 0)
        rows = [out.at[row] for out in self.outs]
        simt.named_ptx(text, choices=rows, which=tile.which, output=outputs[0], left=left, words=words)
        if self.ue8m0 is not None:
            values, scales = self.rounded
            codes, scale = lanes.quantise(lanes.unpack(words), BLOCK, self.ue8m0)
            for output, word in zip(outputs, codes, strict=True):
                simt.write(values.at[row], output, [word], real)
            simt.write(scales.at[lax.div(tile.output, BLOCK)], 4 * row, [scale], real & (mine == 0))
