"""bfloat16 rows times int8, int4, NVFP4 or FP8 weights on Hopper, dense or in groups, for any number of rows.

The weights are the tensor cores' first operand, which may come from registers, so a decoder expands them there and
they are never written back. One warpgroup copies. Up to four take 64 outputs each, and one decodes while another's
products run. The four threads of an output read the same stored words and each picks its own pairs from them, so
neither the weights nor the rows need another order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.common.tiles import ALIGN, Tiles, cut
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, Quantised, QuantisedActivations, as_one_group, is_weight_only, merge_parts
from pallas_kernels.matmul import sm90_fp4
from pallas_kernels.matmul.sm80_decoders import DECODERS, Decoder
from pallas_kernels.matmul.sm90_walk import Item, Walk
from pallas_kernels.weight_only import Int4Groups

SLAB = 64  # Outputs of a warpgroup.
SHARED_BYTES = 226 * 1024
BATCH = 4  # Products that start together, each of 16 inputs.
ITEM_TIMES = {4: 1.0, 2: 0.58, 1: 0.45}  # By the warpgroups that multiply, as measured.
LEAST_GROUP = 32  # Of int4. The factors of smaller ones would crowd out the weights.


def is_meant(x: Array | QuantisedActivations, weights: Any, *_: Any) -> bool:
    return is_weight_only(weights)


def unsupported_reason(x: Array | QuantisedActivations, weights: Quantised, *_: Any) -> str | None:
    if isinstance(x, QuantisedActivations) or x.dtype != jnp.bfloat16:
        return "the rows are not bfloat16"
    if problem := weights.misfit():
        return problem
    outputs, inputs = weights.shape[-2:]
    if outputs % 16 or inputs % BLOCK or outputs < SLAB:
        return f"matrices of {outputs} x {inputs} are not a multiple of 16 x {BLOCK}, from {SLAB} x {BLOCK} up"
    if isinstance(weights, Int4Groups) and 0 < weights.block[1] < LEAST_GROUP:
        return f"groups of {weights.block[1]} inputs are fewer than {LEAST_GROUP}"
    return None


class Shape(NamedTuple):
    warpgroups: int  # That multiply.
    widths: tuple[int, ...]  # Of the products. A tile takes the least that holds its rows.
    depth: int  # Inputs of a step.

    @property
    def rows(self) -> int:
        return self.widths[-1]

    @property
    def columns(self) -> int:
        return self.warpgroups * SLAB


def choose_shape(rows: int, groups: int, weights: Quantised) -> Shape:
    """A tile holds most groups' rows whole, since each tile decodes its weights anew."""
    outputs, inputs = weights.shape[-2:]
    each = rows / groups
    likely = rows if groups == 1 else each + 2 * each**0.5 + ALIGN - 1
    widths = next((widths for widths in [(16,), (32,), (32, 64)] if likely <= widths[-1]), (32, 64, 96, 128))
    widths = widths[-1:] if groups == 1 else widths
    tiles = max(pl.cdiv(rows, widths[-1]), min(groups, rows))

    def time(warpgroups: int) -> float:
        return pl.cdiv(tiles * pl.cdiv(outputs, warpgroups * SLAB), multiprocessors()) * ITEM_TIMES[warpgroups]

    # Four-bit weights come in whole lines only where the rows leave room for that many inputs.
    deep = weights.values_per_byte == 2 and widths[-1] <= 32 and inputs % (2 * BLOCK) == 0
    return Shape(min((n for n in ITEM_TIMES if n * SLAB <= outputs), key=time), widths, 2 * BLOCK if deep else BLOCK)


class _Shared(NamedTuple):
    x: Ref
    weights: Ref
    factors: Ref  # For each stage, each vector of an output's factors, and each output.
    ready: Ref
    free: Ref


@dataclass
class _Block:
    x: Ref
    weights: Any  # A `Quantised`, of refs.
    tiles: Tiles
    out: Ref
    smem: _Shared
    shape: Shape
    walk: Walk
    decoder: Decoder

    def __post_init__(self) -> None:
        self.stages, _, self.row_bytes = self.smem.weights.shape
        self.vector = min(self.decoder.factor_words, 2)
        self.last_output = self.out.shape[1] - 1

    def run(self) -> None:
        def role(work: Any, registers: int, action: Any) -> None:
            if self.shape.warpgroups == 4 and self.shape.rows >= SLAB:
                plgpu.set_max_registers(registers, action=action)
            self.walk.each_item(self.tiles, work)

        multiplies = lax.axis_index("warpgroup") < self.shape.warpgroups
        lax.cond(multiplies, partial(role, self.multiply, 112, "increase"), partial(role, self.copy, 32, "decrease"))

    def _matrix(self, item: Item) -> Any:
        return jax.tree.map(lambda part: part.at[item.group], self.weights)

    def _factors_at(self, stage: Array, output: Array) -> Array:
        stage_words = self.decoder.factor_words * self.shape.columns
        return simt.shared_address(self.smem.factors) + 4 * (stage * stage_words + output * self.vector)

    def copy(self, item: Item, done: Array) -> None:
        smem = self.smem
        shape = self.shape
        matrix = self._matrix(item)
        thread = simt.thread_id() & (WARPGROUP - 1)
        mine = [jnp.minimum(thread + first, shape.columns - 1) for first in range(0, shape.columns, WARPGROUP)]

        @pl.loop(0, self.walk.steps)
        def _(step: Array) -> None:
            stage = lax.rem(done + step, self.stages)
            pl.when(done + step >= self.stages)(lambda: plgpu.barrier_wait(smem.free.at[stage]))
            start = partial(plgpu.copy_gmem_to_smem, barrier=smem.ready.at[stage])
            stored = pl.ds(step * self.row_bytes, self.row_bytes)
            start(self.weights.values.at[item.group, pl.ds(item.column, shape.columns), stored], smem.weights.at[stage])
            start(self.x.at[pl.ds(item.window, shape.rows), pl.ds(step * shape.depth, shape.depth)], smem.x.at[stage])
            outputs = [jnp.minimum(item.column + i, self.last_output) for i in mine]
            both = [self.decoder.factors(self.decoder.read(matrix, i, step), i) for i in outputs]
            for output, words in zip(mine, both, strict=True):
                for i in range(0, len(words), 2):
                    simt.store_shared(self._factors_at(stage, output) + 4 * i * shape.columns, *words[i : i + 2])
            plgpu.barrier_arrive(smem.ready.at[stage])

    def multiply(self, item: Item, done: Array) -> None:
        widths = self.shape.widths
        narrower = sum(jnp.where(item.end - item.window > width, 1, 0) for width in widths[:-1])
        branches = [partial(self._multiply, item, done, width) for width in widths]
        lax.switch(simt.shuffle(jnp.int32(narrower), 0), branches)  # The shuffle shows that a warp's threads agree.

    def _multiply(self, item: Item, done: Array, width: int) -> None:
        """A thread has this output and the next but one, so that it ends with four neighbours of one row."""
        smem = self.smem
        thread = simt.thread_id()
        quad = thread & 3
        output = ((thread >> 3) << 2) + ((thread >> 2) & 1)
        layout = _weight_layout(self.row_bytes)
        swizzle = output & 7 if self.row_bytes == 128 else (output >> 1) & 3
        weights = simt.shared_address(smem.weights, layout) + output * self.row_bytes + 16 * swizzle
        x = simt.shared_address(smem.x, simt.swizzled(jnp.bfloat16))
        selector = self.decoder.selector(quad)
        text = _StepText(self.decoder, self.shape, width).text()

        def one(step: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            stage = lax.rem(done + step, self.stages)
            plgpu.barrier_wait(smem.ready.at[stage])
            addresses = (
                weights + stage * self.shape.columns * self.row_bytes,
                self._factors_at(stage, output),
                (x + stage * self.shape.rows * 2 * self.shape.depth) >> 4,
            )
            totals = simt.ptx(text, *totals, *addresses, selector, out=(jnp.float32,) * len(totals))
            plgpu.barrier_arrive(smem.free.at[stage])
            return totals

        totals = lax.fori_loop(0, self.walk.steps, one, (jnp.float32(0),) * (width // 2))
        outputs = [jnp.minimum(item.column + output + i, self.last_output) for i in (0, 2)]
        scales = [jnp.float32(self.decoder.output_scale(self._matrix(item), i)) for i in outputs]
        column = item.column + 16 * (thread >> 5) + 4 * quad
        for first in range(0, width, 8):
            row = item.window + first + ((thread >> 2) & 7)
            wanted = (row >= item.start) & (row < item.end) & (column <= self.last_output)
            _store(totals[first // 2 : first // 2 + 4], scales, self.out.at[row, pl.ds(column, 1)], wanted)


def _store(sums: Sequence[Array], scales: Sequence[Array], target: Ref, where: Array) -> None:
    """`sums` are two outputs' for two rows. A warp transposes them, so that a thread writes four outputs of a row."""
    text = ".reg .f32 a, b; .reg .b32 y<2>; "
    for i in range(2):
        text += f"mul.rn.f32 a, ${2 * i}, ${4 + i}; mul.rn.f32 b, ${2 * i + 1}, ${4 + i}; "
        text += f"cvt.rn.bf16x2.f32 y{i}, b, a; movmatrix.sync.aligned.m8n8.trans.b16 y{i}, y{i}; "
    simt.ptx(text + "@$6 st.global.v2.b32 [$7], {y0, y1};", *sums, *scales, where, target)


@dataclass
class _StepText:
    """The PTX of one step. It takes the totals; the addresses of the weights, factors and rows; and the selector."""

    decoder: Decoder
    shape: Shape
    width: int

    def text(self) -> str:
        sums = self.width // 2
        self.weights, self.factors, self.x, selector = (f"${2 * sums + i}" for i in range(4))
        self.loaded: set[tuple[str, int, int]] = set()
        products = self.shape.depth // 16
        text = f".reg .b32 t, u, v, f, selector, w<8>, s<4>, a<{4 * products}>; .reg .b16 h<2>; .reg .b64 b; "
        text += f"mov.b32 selector, {selector}; " + "".join(f"mov.b32 ${i}, ${sums + i}; " for i in range(sums))
        for first in range(0, products, BATCH):
            batch = range(first, first + BATCH)
            text += "".join(self._decode(product, half) for product in batch for half in range(2))
            text += "wgmma.wait_group.sync.aligned 0; " * (first > 0) + "wgmma.fence.sync.aligned; "
            text += "".join(map(self._start, batch)) + "wgmma.commit_group.sync.aligned; "
        return text + "wgmma.wait_group.sync.aligned 0;"

    def _is_new(self, *what: Any) -> bool:
        new = what not in self.loaded
        self.loaded.add(what)
        return new

    def _decode(self, product: int, half: int) -> str:
        """16 inputs of one of the thread's two outputs."""
        packed = self.decoder.weights.values_per_byte
        row_bytes = self.shape.depth // packed
        chunk = product // packed
        text = ""
        if self._is_new("weights", chunk, half):
            swizzled = chunk ^ half * row_bytes // 64
            text += f"xor.b32 t, {self.weights}, {16 * swizzled}; "
            text += f"ld.shared.v4.b32 {_names('w', 4 * half, 4)}, [t+{2 * half * row_bytes}]; "
        for eight in range(2):
            word = 4 * half + (2 * (product % 2) + eight if packed == 2 else 2 * eight)
            words = f"w{word}, 0" if packed == 2 else f"w{word}, w{word + 1}"
            target = f"a{4 * product + 2 * eight + half}"
            text += self.decoder.pair(target, words, 16 * product + 8 * eight, partial(self._factor, half))
        return text

    def _factor(self, half: int, index: int) -> str:
        count = min(self.decoder.factor_words, 2)
        vector, word = divmod(index // 2, count)
        text = ""
        if self._is_new("factors", vector, half):
            at = 4 * count * (vector * self.shape.columns + 2 * half)
            text += f"ld.shared{'.v2' * (count > 1)}.b32 {_names('s', 2 * half, count)}, [{self.factors}+{at}]; "
        return text + f"mov.b32 {{h0, h1}}, s{2 * half + word}; mov.b32 f, {{h{index % 2}, h{index % 2}}}; "

    def _start(self, product: int) -> str:
        """`simt.start_product` explains the descriptor."""
        offset = product // 4 * 64 + product % 4 * 2
        text = f"add.s32 t, {self.x}, {offset}; mov.b64 b, {{t, {(1 << 30) + self.shape.depth}}}; "
        operands = f"{simt.registers(0, self.width // 2)}, {_names('a', 4 * product, 4)}, b"
        return text + f"wgmma.mma_async.sync.aligned.m64n{self.width}k16.f32.bf16.bf16 {operands}, 1, 1, 1, 0; "


def _names(letter: str, first: int, count: int) -> str:
    return "{" + ", ".join(f"{letter}{first + i}" for i in range(count)) + "}"


def _weight_layout(row_bytes: int) -> tuple[Any, ...]:
    return simt.swizzled(jnp.uint8) if row_bytes == 128 else sm90_fp4.PACKED


def multiply(x: Array, weights: Quantised, tiles: Tiles, shape: Shape) -> Array:
    """`weights` is [groups, outputs, inputs], and `tiles` have up to `shape.rows` rows from a multiple of `ALIGN`."""
    rows, inputs = x.shape
    groups, outputs, _ = weights.shape
    decoder = DECODERS[type(weights)](weights, shape.depth)
    blocks = min(multiprocessors(), len(tiles.counts) * pl.cdiv(outputs, shape.columns))
    walk = Walk(outputs, shape.columns, inputs // shape.depth, blocks)
    row_bytes = shape.depth // weights.values_per_byte
    stage_bytes = shape.rows * 2 * shape.depth + shape.columns * (row_bytes + 4 * decoder.factor_words)
    stages = min(12, SHARED_BYTES // stage_bytes)

    def decoded_matmul(*refs: Any) -> None:
        _Block(*refs, shape=shape, walk=walk, decoder=decoder).run()  # type: ignore[misc]

    smem = _Shared(
        x=plgpu.SMEM((stages, shape.rows, shape.depth), x.dtype, transforms=simt.swizzled(x.dtype)),
        weights=plgpu.SMEM(
            (stages, shape.columns, row_bytes), weights.values.dtype, transforms=_weight_layout(row_bytes)
        ),
        factors=plgpu.SMEM((max(stages * decoder.factor_words * shape.columns, 1),), jnp.int32),
        ready=plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        free=plgpu.Barrier(num_arrivals=shape.warpgroups, num_barriers=stages),
    )
    return launch(
        decoded_matmul,
        pad_to(x, round_up(max(rows, shape.rows), ALIGN)),
        weights,
        tiles,
        out_type=jax.ShapeDtypeStruct((rows, outputs), jnp.bfloat16),
        blocks=blocks,
        warpgroups=shape.warpgroups + 1,
        scratch_types=[smem],
        name="grouped_decoded_matmul" if groups > 1 else None,
    )


@jax.jit
def grouped_matmul(x: Array, weights: Quantised, sizes: Array) -> Array:
    weights = merge_parts(weights)
    shape = choose_shape(len(x), len(sizes), weights)
    return multiply(x, weights, cut(sizes, len(x), shape.rows, ALIGN), shape)


@partial(jax.jit, static_argnames="all_outputs")
def matmul(x: Array, weight: Quantised, all_outputs: int = 0) -> Array:
    shape = choose_shape(len(x), 1, weight)
    starts = np.arange(0, len(x), shape.rows)
    tiles = Tiles(*map(jnp.asarray, (0 * starts, starts, np.minimum(len(x) - starts, shape.rows))))
    return multiply(x, as_one_group(weight), tiles, shape)
