"""Sparse attention on Hopper. Each block works through items: up to 64 heads of one token, over some of its rows.

Three warpgroups share an item. One gathers 64 rows a step into two buffers. One scores them, takes the online softmax
and mixes the first half of the values. The last mixes the second half, since one warpgroup's registers cannot hold
the whole output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import Plain
from pallas_kernels.rows import Merge, Rows
from pallas_kernels.sparse_attention import sm90_gather as gather
from pallas_kernels.sparse_attention import sm90_widen
from pallas_kernels.sparse_attention.sm90_gather import ROWS
from pallas_kernels.sparse_attention.source import Source

HEADS = 64
TILE = plgpu.Layout.WGMMA
PER_HEAD = TILE.reduce(1)
PER_ROW = TILE.reduce(0)
LOG2_E = math.log2(math.e)
# A head's peak follows its scores only once they pass it by this, in powers of two. So outputs are seldom rescaled.
SLACK = 4.0


def unsupported_reason(
    q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int
) -> str | None:
    dim = q.shape[2]
    if q.dtype != jnp.bfloat16:
        return f"queries are {q.dtype}, not bfloat16"
    if dim % 64 or dim > 576 or value_dim % 128:
        return f"rows of {dim} with values of {value_dim} are not multiples of 64 and 128, up to 576"
    for source in sources:
        layout = source.format
        if not (isinstance(layout, Plain) and layout.dtype == jnp.bfloat16) and not sm90_widen.can_widen(layout):
            return f"it cannot read rows stored as {layout}"
    return None


def _splits(items: int, steps: int) -> int:
    """How many blocks share one token's rows, when there are too few tokens to fill the GPU."""
    return max(1, min(multiprocessors() // items, steps, 32))


class _Shared(NamedTuple):
    q: Ref
    rows: Ref  # Two buffers. The one that an item reads last also stages its output.
    mask: Ref  # 0 or -inf for each row of each buffer.
    probs: Ref
    factor: Ref  # What each head's output is to be multiplied by.
    q_ready: Ref
    rows_ready: Ref
    rows_free: Ref
    probs_ready: Ref
    probs_free: Ref


class _Item(NamedTuple):
    token: Array
    heads: Any
    split: Array
    first_step: Array  # Steps are counted through the sources, one after the other.
    steps: Array
    source_steps: list[Array]


def _by_head(column: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(column, like.shape, (0,))


def in_any_lane(test: Array) -> Array:
    """It also shows the compiler that a branch is the whole warp's."""
    return simt.ptx("vote.sync.any.pred $0, $1, -1;", test, out=(jnp.bool_,))[0]


def _full(shape: tuple[int, ...], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


@dataclass
class _Block:
    q: Ref
    sources: Sequence[Source]
    sink: Ref | None  # Heads past its end are padding.
    out: Ref  # [splits, tokens, heads, value_dim]
    log_totals: Ref | None
    smem: _Shared
    scale: float
    blocks: int
    interpret: bool

    def __post_init__(self) -> None:
        self.splits, tokens, heads, value_dim = self.out.shape
        self.heads = min(heads, HEADS)
        self.head_blocks = pl.cdiv(heads, HEADS)
        self.half = value_dim // 2
        self.items = tokens * self.head_blocks * self.splits

    def item(self, index: Array) -> _Item:
        rest = lax.div(index, self.head_blocks)
        head_block = lax.rem(index, self.head_blocks)
        token = lax.div(rest, self.splits)
        split = lax.rem(rest, self.splits)
        source_steps = [lax.div(jnp.minimum(s.lengths[token], s.slots) + ROWS - 1, ROWS) for s in self.sources]
        total = sum(source_steps[1:], source_steps[0])
        each = lax.div(total + self.splits - 1, self.splits)
        steps = jnp.maximum(jnp.minimum(each, total - split * each), 1)  # With nothing to read, one step of padding.
        return _Item(token, pl.ds(head_block * HEADS, self.heads), split, split * each, steps, source_steps)

    def each_item(self, work: Callable[[Array, _Item, Array], None]) -> Array:
        """Call `work(index, item, steps done)`. Step n of the block uses buffer n % 2."""
        block = lax.axis_index("block")

        def one(i: Array, done: Array) -> Array:
            item = self.item(block + i * self.blocks)
            work(block + i * self.blocks, item, done)
            return done + item.steps

        return lax.fori_loop(0, lax.div(self.items - block + self.blocks - 1, self.blocks), one, jnp.int32(0))

    def sync(self) -> None:
        if not self.interpret:
            simt.sync_warpgroup()

    def gather(self) -> None:
        smem = self.smem

        def fill(source: Source, token: Array, shift: Array, step: Array, found: Any) -> Any:
            buffer = (step + shift) & 1
            claim = partial(plgpu.barrier_wait, smem.rows_free.at[buffer])
            move = gather.interpret_step if self.interpret else gather.move_step
            found = move(source, token, step, found, claim, smem.rows.at[buffer], smem.mask.at[buffer])
            plgpu.barrier_arrive(smem.rows_ready.at[buffer])
            return found

        def work(_: Array, item: _Item, done: Array) -> None:
            loops = []
            first = item.first_step
            for source, steps in zip(self.sources, item.source_steps, strict=True):
                start = jnp.maximum(first, 0)
                stop = first + item.steps
                stop = stop if source is self.sources[-1] else jnp.minimum(stop, steps)
                found = None if self.interpret else gather.find_first(source, item.token, start)
                loops.append((start, stop, partial(fill, source, item.token, done - first), found))
                first -= steps
            for loop in loops:
                lax.fori_loop(*loop)

        self.each_item(work)
        for buffer in range(2):
            plgpu.barrier_wait(smem.rows_free.at[buffer])

    def fetch_q(self, index: Array) -> None:
        # With fewer than 64 heads the tile's other rows hold anything: they never meet the real ones.
        item = self.item(index)
        target = self.smem.q.at[pl.ds(0, self.heads)]
        plgpu.copy_gmem_to_smem(self.q.at[item.token, item.heads], target, self.smem.q_ready)

    def rescale(self, out: Array, factor: Array) -> Array:
        if self.interpret:
            return out * _by_head(factor, out)
        first, _, second, _ = simt.scalars(plgpu.layout_cast(lax.broadcast_in_dim(factor, (HEADS, 8), (0,)), TILE))
        return lax.cond(in_any_lane((first != 1) | (second != 1)), lambda: out * _by_head(factor, out), lambda: out)

    def mix(self, out: Array, half: int, buffer: Array, last: Array) -> Array:
        probs = self.smem.probs
        values = self.smem.rows.at[buffer, :, pl.ds(half * self.half, self.half)]
        if self.interpret:  # The interpreter's accumulators can only start from zero.
            out += _product(probs, values)
        else:
            out = pl.run_state(lambda acc: plgpu.wgmma(acc, probs, values))(plgpu.ACC.init(out))
        pl.when(~last)(lambda: plgpu.barrier_arrive(self.smem.rows_free.at[buffer]))
        return out

    def write(self, out: Array, half: int, item: _Item, done: Array) -> None:
        buffer = (done + item.steps - 1) & 1
        columns = pl.ds(half * self.half, self.half)
        self.sync()
        self.smem.rows[buffer, :, columns] = out.astype(self.out.dtype)
        plgpu.commit_smem()
        for head in range(0, self.heads, 8):  # Only 8 rows of half a tile are contiguous.
            target = self.out.at[item.split, item.token, pl.ds(item.heads.start + head, 8), columns]
            plgpu.copy_smem_to_gmem(self.smem.rows.at[buffer, pl.ds(head, 8), columns], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(self.smem.rows_free.at[buffer])

    def hand_over(self, factor: Array, probs: Array | None = None) -> None:
        plgpu.barrier_wait(self.smem.probs_free)
        self.smem.factor[...] = factor
        if probs is not None:
            self.smem.probs[...] = probs
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.smem.probs_ready)

    def load_sink(self, first_head: Array) -> Array:
        logits = _full((HEADS,), -jnp.inf, PER_HEAD)
        if self.sink is None:
            return logits
        (count,) = self.sink.shape
        if count % HEADS == 0:
            mine = self.sink.at[pl.ds(first_head, HEADS)]
            return plgpu.load(mine, layout=PER_HEAD, optimized=False).astype(jnp.float32)
        # A whole tile would read past the end, and padding the sink first would cost a launch.
        heads = plgpu.broadcasted_iota(jnp.int32, (HEADS,), 0, layout=PER_HEAD)
        for i in range(min(count, HEADS)):
            logit = self.sink[jnp.minimum(first_head + i, count - 1)].astype(jnp.float32)
            logits = jnp.where(heads == i, logit, logits)
        return logits

    def score(self) -> None:
        smem = self.smem

        def work(index: Array, item: _Item, done: Array) -> None:
            def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                out, peak, total = carry
                buffer = (done + i) & 1
                last = i == item.steps - 1
                plgpu.barrier_wait(smem.rows_ready.at[buffer])
                rows = smem.rows.at[buffer]
                scores = _product(smem.q, rows.transpose((1, 0))) if self.interpret else simt.product(smem.q, rows)

                @pl.when(last & (index + self.blocks < self.items))
                def _() -> None:
                    self.sync()
                    self.fetch_q(index + self.blocks)

                mask = plgpu.load(smem.mask.at[buffer], layout=PER_ROW, optimized=False)
                scores = scores * (self.scale * LOG2_E) + lax.broadcast_in_dim(mask, scores.shape, (1,))
                new_peak = scores.max(1)
                new_peak = jnp.where(new_peak > peak + SLACK, new_peak, peak)
                decay = jnp.exp2(peak - new_peak)
                probs = jnp.exp2(scores - _by_head(new_peak, scores))
                self.hand_over(decay, probs.astype(self.q.dtype))
                total = total * decay + probs.sum(1)
                return self.mix(self.rescale(out, decay), 0, buffer, last), new_peak, total

            # The sink is a first key, with no value.
            sink = self.load_sink(item.heads.start)
            peak = jnp.maximum(sink * LOG2_E + jnp.where(item.split == 0, 0.0, -jnp.inf), -1e30)
            plgpu.barrier_wait(smem.q_ready)
            start = _full((HEADS, self.half), 0, TILE), peak, _full((HEADS,), 1, PER_HEAD)
            out, peak, total = lax.fori_loop(0, item.steps, step, start)
            self.hand_over(1 / total)
            if self.log_totals is not None:
                self.log_totals[item.split, item.token, pl.ds(item.heads.start, HEADS)] = peak / LOG2_E + jnp.log(total)
            self.write(out * _by_head(1 / total, out), 0, item, done)

        self.fetch_q(lax.axis_index("block"))
        self.each_item(work)
        plgpu.barrier_wait(smem.probs_free)

    def follow(self) -> None:
        smem = self.smem

        def rescale(out: Array) -> Array:
            plgpu.barrier_wait(smem.probs_ready)
            return out * _by_head(plgpu.load(smem.factor, layout=PER_HEAD, optimized=False), out)

        def work(_: Array, item: _Item, done: Array) -> None:
            def step(i: Array, out: Array) -> Array:
                buffer = (done + i) & 1
                plgpu.barrier_wait(smem.rows_ready.at[buffer])
                out = self.mix(rescale(out), 1, buffer, i == item.steps - 1)
                plgpu.barrier_arrive(smem.probs_free)
                return out

            out = rescale(lax.fori_loop(0, item.steps, step, _full((HEADS, self.half), 0, TILE)))
            plgpu.barrier_arrive(smem.probs_free)
            self.write(out, 1, item, done)

        plgpu.barrier_arrive(smem.probs_free)
        self.each_item(work)

    def run(self) -> None:
        def role(warpgroup: int, work: Callable[[], None], registers: int) -> None:
            @pl.when(lax.axis_index("warpgroup") == warpgroup)
            def _() -> None:
                plgpu.set_max_registers(registers, action="increase" if registers > 168 else "decrease")
                if work != self.gather:
                    for buffer in range(2):
                        plgpu.barrier_arrive(self.smem.rows_free.at[buffer])
                work()

        role(0, self.score, 208)
        role(1, self.follow, 168)
        role(2, self.gather, 128)


def _product(a: Ref, b: Ref) -> Array:
    def multiply(acc: Ref) -> Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def attend(
    q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int, interpret: bool
) -> Array | Merge:
    """Heads are copied in eights, and computed 64 at a time whatever their number. So padding them costs little."""
    heads = q.shape[1]
    padded = round_up(heads, 8 if heads < HEADS else HEADS)
    found = launch_kernel(pad_to(q, padded, axis=1), sources, sink, scale, value_dim, interpret)
    if padded == heads:
        return found
    return Rows(found, "xla" if interpret else "gpu").array()[:, :heads]


@partial(jax.jit, static_argnames=("scale", "value_dim", "interpret", "unmerged"))
def launch_kernel(
    q: Array,
    sources: Sequence[Source],
    sink: Weight | None,
    scale: float,
    value_dim: int,
    interpret: bool,
    unmerged: bool = False,
) -> Array | Merge:
    """With `unmerged`, even one block's result comes with the logarithms of its softmax's totals."""
    tokens, heads, dim = q.shape
    items = tokens * pl.cdiv(heads, HEADS)
    splits = _splits(items, sum(pl.cdiv(source.slots, ROWS) for source in sources))
    unmerged = unmerged or splits > 1
    rounds = pl.cdiv(items * splits, 2 if interpret else multiprocessors())
    blocks = pl.cdiv(items * splits, rounds)  # More would finish no sooner, and share the L2 cache's bandwidth.
    padded_heads = max(heads, HEADS)

    def sparse_attention_kernel(q: Ref, sources: Sequence[Source], sink: Ref, out: Ref, *rest: Any) -> None:
        _Block(q, sources, sink, out, rest[0] if unmerged else None, rest[-1], scale, blocks, interpret).run()

    def tile(*shape: int) -> Any:
        return plgpu.SMEM(shape, q.dtype, transforms=simt.swizzled(q.dtype))

    smem = _Shared(
        q=tile(HEADS, dim),
        rows=tile(2, ROWS, dim),
        mask=plgpu.SMEM((2, ROWS), jnp.float32),
        probs=tile(HEADS, ROWS),
        factor=plgpu.SMEM((HEADS,), jnp.float32),
        q_ready=plgpu.Barrier(),
        rows_ready=plgpu.Barrier(num_barriers=2),
        rows_free=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        probs_ready=plgpu.Barrier(),
        probs_free=plgpu.Barrier(),
    )
    out_types = [jax.ShapeDtypeStruct((splits, tokens, heads, value_dim), q.dtype)]
    out_types += [jax.ShapeDtypeStruct((splits, tokens, padded_heads), jnp.float32)] * unmerged
    out, *log_totals = launch(
        sparse_attention_kernel,
        q,
        list(sources),
        sink,
        out_type=out_types,
        blocks=blocks,
        warpgroups=3,
        scratch_types=[smem],
        approx_math=True,
        interpret=interpret,
    )
    return Merge(out, log_totals[0]) if unmerged else out[0]
