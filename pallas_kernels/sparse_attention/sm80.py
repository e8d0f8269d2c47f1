"""Sparse attention for any GPU from Ampere on. A block takes up to 64 heads of one token, over some of its rows.

Each step gathers 32 rows. The queries and the output stay in registers, so four warps share a group of 16 or 32 heads.
Each scores a quarter of the channels, takes the softmax of some of the heads, and mixes a quarter of the values.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import dispatch
from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.lanes import WARP, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.formats import Plain
from pallas_kernels.gpus import KIB, PORTABLE_SCRATCH_BYTES
from pallas_kernels.rows import Merge
from pallas_kernels.sparse_attention import sm80_gather as gather
from pallas_kernels.sparse_attention import sm80_warp as warp
from pallas_kernels.sparse_attention.sm80_warp import PEERS, ROWS, Softmax, Warp
from pallas_kernels.sparse_attention.source import Source

type State = tuple[Values, Softmax]  # A lane's share of the output, not yet divided by its heads' totals.

LONGEST_SPAN = 32  # Steps whose rows are looked up at once. The table of row numbers holds two spans.
MOST_SPLITS = 32
FIRST_BARRIER = 8  # Each group has one. Mosaic's own have the lowest numbers.
LOG2_E = math.log2(math.e)


class Plan(NamedTuple):
    heads: int  # In a block: 16, 32 or 64.
    splits: int  # Blocks that share a token's rows.

    @property
    def groups(self) -> int:
        return pl.cdiv(self.heads, 32)

    @property
    def threads(self) -> int:
        return self.groups * PEERS * WARP

    def blocks(self, tokens: int, heads: int) -> int:
        return tokens * self.splits * pl.cdiv(heads, self.heads)


def _most_steps(sources: Sequence[Source]) -> int:
    return sum(pl.cdiv(source.slots, ROWS) for source in sources)


def _staged_bytes(sources: Sequence[Source]) -> int:
    """For a row, or 0 if all rows are bfloat16. Then they go straight to two tiles in turn."""
    if all(isinstance(source.format, Plain) for source in sources):
        return 0
    return max(gather.staged_bytes(source.format) for source in sources)


class _Shared[T](NamedTuple):
    rows: T  # Two tiles, or a tile and the staged rows. The queries and the output pass through here too.
    mailboxes: T
    table: T


def _shared_bytes(plan: Plan, dim: int, sources: Sequence[Source]) -> _Shared[int]:
    row_bytes = 2 * dim
    gathered = ROWS * (row_bytes + (_staged_bytes(sources) or row_bytes))
    rows = max(gathered, plan.heads * row_bytes)
    mailboxes = plan.groups * warp.MAILBOXES_BYTES
    table = 2 * LONGEST_SPAN * 4 * ROWS
    while rows + mailboxes + table > PORTABLE_SCRATCH_BYTES:
        table //= 2
    return _Shared(rows, mailboxes, table)


def _resident_blocks(plan: Plan, dim: int, sources: Sequence[Source]) -> int:
    """How many the GPU runs at once. A multiprocessor has registers for 256 of these threads."""
    gpu = dispatch.gpu()
    by_memory = (gpu.shared_bytes + KIB) // (sum(_shared_bytes(plan, dim, sources)) + KIB)
    return gpu.multiprocessors * min(by_memory, 256 // plan.threads)


def _plan(q: Array, sources: Sequence[Source]) -> Plan:
    """Tokens that are too few to fill the GPU are split by their rows, and then by their heads."""
    tokens, heads, dim = q.shape
    plan = Plan(heads=min(max(pl.next_power_of_2(heads), 16), 64), splits=1)
    room = _resident_blocks(plan, dim, sources) // plan.blocks(tokens, heads)
    steps = _most_steps(sources)
    each = pl.cdiv(steps, max(min(room, MOST_SPLITS), 1))
    plan = plan._replace(splits=pl.cdiv(steps, each))
    while plan.heads > 16 and 2 * plan.blocks(tokens, heads) <= dispatch.multiprocessors():
        plan = plan._replace(heads=plan.heads // 2)
    return plan


@dataclass
class _Block:
    q: Ref  # [tokens, heads, dim]
    sources: Sequence[Source]
    sink: Ref | None
    out: Ref  # [splits, tokens, heads, value_dim]
    log_totals: Ref | None
    smem: _Shared[Ref]
    scale: float
    plan: Plan

    def __post_init__(self) -> None:
        plan = self.plan
        _, self.heads, self.dim = self.q.shape
        self.row_bytes = 2 * self.dim
        self.staged_bytes = _staged_bytes(self.sources)
        self.tiles, self.mailboxes, self.table = map(simt.shared_address, self.smem)
        self.span = self.smem.table.size // (2 * ROWS)

        self.octets = plan.heads // (8 * plan.groups)
        self.become(lax.axis_index("block"), simt.thread_id())

    def become(self, block: Array, thread: Array) -> None:
        head_blocks = pl.cdiv(self.heads, self.plan.heads)
        self.first_head = lax.rem(block, head_blocks) * self.plan.heads
        self.split = lax.rem(lax.div(block, head_blocks), self.plan.splits)
        self.token = lax.div(block, head_blocks * self.plan.splits)

        self.thread = thread
        self.lane = thread & (WARP - 1)
        self.chunk = thread & (gather.THREADS_PER_ROW - 1)
        self.group = thread >> 7
        self.part = (thread >> 5) & (PEERS - 1)

    def afresh(self, step: Array) -> "_Block":
        """The same, but the numbers of the block and the thread seem to depend on `step`.

        The compiler then works out addresses where they are used. It has no registers to keep them in.
        """
        same = copy.copy(self)
        (zero,) = simt.ptx("shr.u32 $0, $1, 31;", step, out=(jnp.int32,))
        same.become(lax.axis_index("block") + zero, self.thread + zero)
        return same

    def warp(self) -> Warp:
        box = self.mailboxes + self.group * warp.MAILBOXES_BYTES + self.part * warp.BOX
        return Warp(self.octets, self.row_bytes, self.lane, box, FIRST_BARRIER + self.group)

    def share_steps(self) -> None:
        """A token's steps run through its sources in turn. `bounds` counts from this block's first step."""
        self.lengths = [jnp.clip(source.lengths[self.token], 0, source.slots) for source in self.sources]
        bounds = [jnp.int32(0)]
        for length in self.lengths:
            bounds.append(bounds[-1] + lax.div(length + ROWS - 1, ROWS))
        each = lax.div(bounds[-1] + self.plan.splits - 1, self.plan.splits)
        self.bounds = [bound - self.split * each for bound in bounds]
        self.steps = jnp.clip(self.bounds[-1], 0, each)

    def places(self, count: int) -> Iterator[Array]:
        """Which of `count` rows in shared memory this thread helps to move."""
        for first in range(0, count, self.plan.threads // gather.THREADS_PER_ROW):
            yield first + (self.thread >> 3)

    def numbers(self, step: Array | int) -> Array:
        """The address of a step's row numbers."""
        return self.table + (step & (2 * self.span - 1)) * (4 * ROWS)

    def look_up(self, step: Array | int) -> None:
        """Fill the table for the span that begins at `step`."""
        threads = self.plan.threads
        steps = min(self.span, pl.cdiv(_most_steps(self.sources), self.plan.splits))
        slots = [step * ROWS + first + self.thread for first in range(0, steps * ROWS, threads)]
        found = [
            gather.find_rows(source, self.token, length, [slot - bound * ROWS for slot in slots])
            for source, length, bound in zip(self.sources, self.lengths, self.bounds, strict=False)
        ]
        first = self.numbers(step) + 4 * self.thread
        for i, rows in enumerate(zip(*found, strict=True)):
            simt.store_shared(first + 4 * i * threads, reduce(lax.max, rows))

    def each_row(self, step: Array | int, move: Callable[[Source, Array, Array], None]) -> None:
        """Call `move(source, row, place)` for this thread's rows of a step, if there is such a step."""

        def from_source(source: Source) -> None:
            for place in self.places(ROWS):
                (row,) = simt.load_shared(self.numbers(step) + 4 * place, jnp.int32)
                move(source, row, place)

        for source, start, stop in zip(self.sources, self.bounds, self.bounds[1:], strict=False):
            pl.when((start <= step) & (step < jnp.minimum(stop, self.steps)))(partial(from_source, source))

    def tile(self, step: Array | int) -> Array:
        return self.tiles if self.staged_bytes else self.tiles + (step & 1) * (ROWS * self.row_bytes)

    def in_tile(self, place: Array) -> Array:
        """The offset of the first chunk that this thread moves of a row."""
        return place * self.row_bytes + 16 * (self.chunk ^ (place & 7))

    def staged(self, place: Array) -> Array:
        return self.tiles + ROWS * self.row_bytes + place * self.staged_bytes

    def start_gather(self, step: Array | int) -> None:
        def start(source: Source, row: Array, place: Array) -> None:
            if self.staged_bytes:
                target = self.staged(place) + 16 * self.chunk
            else:
                target = self.tile(step) + self.in_tile(place)
            gather.start_copy(source.rows, row, target, self.chunk)

        self.each_row(step, start)

    def advance(self, step: Array) -> None:
        """Complete this step's tile, and start to gather the next."""

        def widen(source: Source, row: Array, place: Array) -> None:
            gather.widen(source.format, row, self.staged(place), self.tiles + self.in_tile(place), self.chunk)

        _finish_copies()
        if self.staged_bytes:
            self.each_row(step, widen)
            simt.sync_block()
        self.start_gather(step + 1)
        if _most_steps(self.sources) > self.span * self.plan.splits:
            is_due = (step & (self.span - 1) == 0) & (step + self.span < self.steps)
            pl.when(is_due)(lambda: self.look_up(step + self.span))

    def in_quarter(self, row: Array, chunk: Array | int) -> Array:
        """The offset of one of this warp's two chunks in a row's first line."""
        return row * self.row_bytes + 16 * ((2 * self.part + chunk) ^ (row & 7))

    def head(self, counted: Array) -> Array:
        """Which of the block's heads this warp counts so, from its own octet."""
        return 8 * self.octets * self.group + (counted ^ 8 * (self.part & (self.octets - 1)))

    def start_queries(self) -> None:
        for place in self.places(self.plan.heads):
            head = self.first_head + place
            row = jnp.where(head < self.heads, head, -1)
            gather.start_copy(self.q.at[self.token], row, self.tiles + self.in_tile(place), self.chunk)

    def start_softmax(self) -> Softmax:
        """The sink is a first key, with no value. Kept finite, it also gives zeros to a token that reads nothing."""
        peak = jnp.float32(-1e30)
        if self.sink is not None:
            head = jnp.minimum(self.first_head + self.head(self.lane >> 2), self.heads - 1)
            logit = self.sink[head].astype(jnp.float32) * LOG2_E
            peak = jnp.where(self.split == 0, jnp.maximum(logit, peak), peak)
        return Softmax(peak, jnp.float32(1 / 4))

    def load_queries(self) -> list[Array]:
        row, chunk = mma.a_place(self.lane)
        heads = [self.head(first + row) for first in range(0, 8 * self.octets, 16)]
        return self.warp().load_queries([self.tiles + self.in_quarter(head, chunk) for head in heads])

    def attend_to_tile(self, step: Array, queries: list[Array], sums: Values, softmax: Softmax) -> State:
        self.advance(step)
        keys = self.tile(step) + self.in_quarter(*mma.b_place(self.lane))
        scores = self.warp().score(queries, keys)
        scores = warp.scale_and_mask(scores, self.scale * LOG2_E, self.numbers(step) + 8 * (self.lane & 3))
        weights, decay, softmax = warp.weigh(scores, softmax)
        values = self.tile(step) + self.in_quarter(*mma.a_place(self.lane))
        return self.warp().mix(sums, decay, weights, values), softmax

    def run(self) -> None:
        self.start_queries()
        softmax = self.start_softmax()
        self.share_steps()
        self.look_up(0)
        _finish_copies()
        queries = self.load_queries()
        simt.sync_block()
        self.start_gather(0)

        def one_step(step: Array, state: State) -> State:
            return self.afresh(step).attend_to_tile(step, queries, *state)

        zeros = [jnp.float32(0)] * (self.plan.heads * self.out.shape[3] // self.plan.threads)
        state = lax.fori_loop(0, self.steps, one_step, (zeros, softmax))
        self.afresh(self.steps).write(*state)

    def write(self, sums: Values, softmax: Softmax) -> None:
        total = lanes.across(lax.add, softmax.total, 4)
        heads = [self.head(8 * octet + (self.lane >> 2)) for octet in range(self.octets)]
        if self.log_totals is not None:
            head = self.first_head + heads[0]
            is_writer = (head < self.heads) & (self.part < self.octets) & (self.lane & 3 == 0)
            log_total = softmax.peak / LOG2_E + jnp.log(total)
            simt.write(self.log_totals.at[self.split, self.token], 4 * head, [log_total], is_writer)

        targets = [self.tiles + self.in_quarter(head, 0) + 4 * (self.lane & 3) for head in heads]
        self.warp().store_output(sums, lanes.reciprocal(total), targets)
        simt.sync_block()
        out = self.out.at[self.split, self.token]
        for place in self.places(self.plan.heads):
            head = self.first_head + place
            gather.write_row(out, head, self.tiles + self.in_tile(place), self.chunk, head < self.heads)


def _finish_copies() -> None:
    """Every thread's."""
    simt.ptx("cp.async.wait_all;")
    simt.sync_block()


def beats_hoppers(q: Array, sources: Sequence[Source], *_: Any) -> bool:
    """In decode with few heads or very few tokens, where Hopper's blocks of 64 heads are mostly idle or too few."""
    plan = _plan(q, sources)
    return plan.heads == 16 and plan.splits > 1


def attend(q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int) -> Array | Merge:
    plan = _plan(q, sources)
    return launch_kernel(q, list(sources), sink, scale, value_dim, plan, plan.splits > 1)


def launch_unmerged(q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int) -> Merge:
    """Even one block's result comes with the logarithms of its softmax's totals."""
    return launch_kernel(q, list(sources), sink, scale, value_dim, _plan(q, sources), True)


@partial(jax.jit, static_argnames=("scale", "value_dim", "plan", "unmerged"))
def launch_kernel(
    q: Array, sources: list[Source], sink: Weight | None, scale: float, value_dim: int, plan: Plan, unmerged: bool
) -> Array | Merge:
    tokens, heads, dim = q.shape

    def sparse_attention_kernel(q: Ref, sources: Sequence[Source], sink: Ref, out: Ref, *rest: Any) -> None:
        _Block(q, sources, sink, out, rest[0] if unmerged else None, rest[-1], scale, plan).run()

    out_types = [jax.ShapeDtypeStruct((plan.splits, tokens, heads, value_dim), q.dtype)]
    out_types += [jax.ShapeDtypeStruct((plan.splits, tokens, heads), jnp.float32)] * unmerged
    out, *log_totals = launch(
        sparse_attention_kernel,
        q,
        sources,
        sink,
        out_type=out_types,
        blocks=plan.blocks(tokens, heads),
        warpgroups=plan.threads // simt.WARPGROUP,
        scratch_types=[_Shared(*(plgpu.SMEM((size // 4,), jnp.int32) for size in _shared_bytes(plan, dim, sources)))],
        approx_math=True,
    )
    return Merge(out, log_totals[0]) if unmerged else out[0]
