"""Exact top-k on a GPU: one pass over each row, and radix selects among few enough keys to fit shared memory.

Level 0 is the row, and each level above it has the maximum of every 8 neighbours of the one below. A level's best k lie
under the best k of the level above, ties included, since the lowest column wins them at every level. So the kernel goes
up until a level fits, selects there, and comes down with 8k keys a level. No input makes it read more than that.

With few rows, a cluster of blocks shares each, on a GPU that has clusters.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.dispatch import gpu, multiprocessors
from pallas_kernels.topk import sm80_radix as radix
from pallas_kernels.topk.sm80_prune import prune
from pallas_kernels.topk.sm80_radix import maximum
from pallas_kernels.topk.sm80_team import SUMS_WORDS, Team

MAX_K = 2048
FAN = 8  # Neighbours under one maximum: a 32-byte sector, the least that memory reads.
CHUNK = 1024  # The columns that a warp reduces at a time.
LARGEST_CLUSTER = 16
NEGATIVE_INFINITY = "0fFF800000"


def unsupported_reason(scores: Array, lengths: Array, k: int) -> str | None:
    return f"k={k} is over {MAX_K}" if k > MAX_K else None


class _Shape(NamedTuple):
    team: Team
    keys: int  # That a thread holds. It has a bit for each in one word.

    @property
    def capacity(self) -> int:
        return self.team.full_size * self.keys


def _served_by(blocks: int) -> int:
    """The longest row for which more blocks would not pay: each reads every other's histograms."""
    return 1024 * blocks**2


def _shape(rows: int, width: int, k: int) -> _Shape:
    """Small blocks hide each other's barriers, but few rows each need all the threads that they can get."""
    at_once = 2 if gpu().is_hopper else 1  # Large blocks on a multiprocessor.
    if rows > at_once * multiprocessors():
        threads = max(simt.WARPGROUP, FAN * pl.next_power_of_2(k) // 32)
        # Larger blocks take fewer rows at once, so that the L2 cache still has a row when its best are read again.
        if width > 32 * threads and 256 < k <= 1024:  # A lower k leaves little to read, and a higher has large blocks.
            return _Shape(Team(1, 2 * threads), 16)
        return _Shape(Team(1, threads), 32)
    blocks = min(gpu().largest_cluster, max(pl.next_power_of_2(multiprocessors() // rows + 1) // 2, 1))
    if blocks == LARGEST_CLUSTER and 2 * blocks * rows > multiprocessors():
        blocks //= 2  # The GPU has no room for so many of that size at once.
    while blocks > 1 and width <= _served_by(blocks // 2):
        blocks //= 2
    return _Shape(Team(blocks, 512), 32)


def _level_starts(width: int, capacity: int, kept: int) -> list[int]:
    """In a row of the scratch array, of levels 1 and up, and then the row's end. The top one need not be stored."""
    starts = [0]
    while (width := pl.cdiv(width, FAN)) > capacity or len(starts) <= kept:
        starts.append(starts[-1] + round_up(width, FAN))
    return starts


@dataclass(frozen=True)
class _Levels:
    """Of one row."""

    scores: Ref
    scratch: Ref
    starts: list[int]
    length: Array
    kept: int  # So many levels are stored for the caller, whether the selection needs them or not.

    @property
    def aligned(self) -> bool:
        return self.scores.shape[0] % 4 == 0

    def size(self, level: Array | int) -> Array:
        return ((self.length - 1) >> (3 * level)) + 1

    def start(self, level: Array) -> Array:
        start = jnp.int32(0)
        for number, first in enumerate(self.starts[1:-1], 2):
            start = jnp.where(level == number, first, start)
        return start

    def ptx(self, text: str, level: Array, column: Array, *args: Array, outputs: int = 0) -> tuple[Array, ...]:
        """Runs `text` with `at` as the address of a column, and `left` as the number from there to the level's end."""
        n = outputs + len(args)
        head = f".reg .b64 at; .reg .b32 left; .reg .pred p; selp.b64 at, ${n}, ${n + 1}, ${n + 2}; "
        head += f"mad.wide.s32 at, ${n + 3}, 4, at; mov.b32 left, ${n + 4}; "
        where = self.scores, self.scratch, level == 0, self.start(level) + column, self.size(level) - column
        return simt.ptx(head + text, *args, *where, out=(jnp.float32,) * outputs)


def _reduce(levels: _Levels, level: Array, top: Array, team: Team, keys: Array) -> None:
    """Makes `level` from the one below. The top one goes to shared memory, where each warp writes its own quads."""
    lane = simt.thread_id() & 31
    size = levels.size(level - 1)
    is_stored = level < jnp.maximum(top, levels.kept + 1)
    loads = range(CHUNK // 128)
    # With `L1::no_allocate`, the L2 cache too would drop these before the way down.
    whole = "".join(f"ld.global.cg.v4.f32 {simt.registers(4 * i, 4)}, [at+{512 * i}]; " for i in loads)
    ragged = "".join(
        f"setp.gt.s32 p, left, {128 * i + j}; mov.f32 ${4 * i + j}, {NEGATIVE_INFINITY}; "
        f"@p ld.global.f32 ${4 * i + j}, [at+{512 * i + 4 * j}]; "
        for i in loads
        for j in range(4)
    )

    def reduce_chunk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, address = state

        def load(text: str) -> list[Array]:
            x = levels.ptx(text, level - 1, first + 4 * lane, outputs=4 * len(loads))
            return [maximum(maximum(x[4 * i], x[4 * i + 1]), maximum(x[4 * i + 2], x[4 * i + 3])) for i in loads]

        is_whole = (first + CHUNK <= size) & levels.aligned
        halves = lax.cond(is_whole, lambda: load(whole), lambda: load(ragged))
        # Two lanes have the halves of each 8. The even one finishes those of one load, and the odd one the next's.
        odd = (lane & 1) == 1
        for i in loads[::2]:
            kept = jnp.where(odd, halves[i + 1], halves[i])
            sent = jnp.where(odd, halves[i], halves[i + 1])
            best = maximum(kept, simt.shuffle(sent, 1, "bfly"))
            place = 16 * (i + (lane & 1)) + (lane >> 1)
            simt.store_shared(address + 4 * place, best, where=level == top)
            if len(levels.starts) > 1:
                column = (first >> 3) + place
                offset = 4 * (levels.start(level) + column)
                simt.write(levels.scratch, offset, [best], jnp.logical_and(is_stored, column < levels.size(level)))
        return first + team.size * (CHUNK // 32), address + 16 * team.threads

    start = (team.member() >> 5) * CHUNK, keys + 512 * (simt.thread_id() >> 5)
    lax.while_loop(lambda state: state[0] < size, reduce_chunk, start)


def _fetch(levels: _Levels, level: Array, quads: radix.Quads) -> None:
    """Starts copying each quad's scores to shared memory."""
    if levels.aligned:
        text = "setp.gt.s32 p, left, 0; @p cp.async.cg.shared.global [$0], [at], 16;"
    else:
        text = "".join(
            f"setp.gt.s32 p, left, {i}; @p cp.async.ca.shared.global [$0+{4 * i}], [at+{4 * i}], 4; " for i in range(4)
        )

    def copy(quad: Array, address: Array, _: None) -> None:
        levels.ptx(text, level, quads.first_column(quad), address)

    quads.each(copy)


def _make_keys(quads: radix.Quads, size: Array) -> None:
    def convert(quad: Array, address: Array, _: None) -> None:
        left = size - quads.first_column(quad)
        scores = simt.load_shared(address, *[jnp.float32] * 4)
        keys = [jnp.where(i < left, radix.key_of(x), jnp.uint32(radix.WORST)) for i, x in enumerate(scores)]
        simt.store_shared(address, *keys)

    quads.each(convert)


def _chosen(quads: radix.Quads, limit: Array) -> Array:
    """A bit for each of this thread's keys."""

    def mark(quad: Array, address: Array, bits: Array) -> Array:
        four = sum(jnp.where(key <= limit, 1 << i, 0) for i, key in enumerate(radix.load_keys(address)))
        return bits | (four << 4 * quads.team.divide(quad))

    return quads.each(mark, jnp.int32(0))


def _select(levels: _Levels, out: Ref, k: int, shape: _Shape, smem: list[Array]) -> None:
    team = shape.team
    keys, lists, histograms, sums = smem
    too_large = [levels.size(level) > shape.capacity for level in range(len(levels.starts))]
    top = reduce(lax.add, (flag.astype(jnp.int32) for flag in too_large))

    def go_up(level: Array, _: None) -> None:
        _reduce(levels, level, top, team, keys)
        pl.when(level < top)(team.sync)

    def come_down(step: Array, _: None) -> None:
        level = top - step
        size = levels.size(level)
        # Two lists take turns at holding the chosen columns of the level above.
        parents = lists + 4 * k * (step & 1)
        next_parents = lists + 4 * k * ((step + 1) & 1)

        def first_column(quad: Array) -> Array:
            (parent,) = simt.load_shared(parents + 4 * jnp.minimum(quad >> 1, k - 1), jnp.int32)
            return jnp.where(step == 0, 4 * quad, FAN * parent + 4 * (quad & 1))

        quads = radix.Quads(team, keys, jnp.where(step == 0, (size + 3) >> 2, 2 * k), first_column)
        pl.when((step > 0) | (top == 0))(lambda: _fetch(levels, level, quads))
        team.clear_sums(sums)
        radix.clear(histograms, team)
        simt.ptx("cp.async.wait_all;")
        quads, span = prune(quads, k, size, shape.keys // 4, histograms + 4 * radix.UNUSED)
        _make_keys(quads, size)
        chosen = _chosen(quads, radix.select(quads, k, size, span, histograms))

        def write(state: tuple[Array, Array]) -> tuple[Array, Array]:
            bits, place = state
            bit = radix.top_bit(bits)
            column = first_column(team.member() + (bit >> 2) * team.size) + (bit & 3)
            simt.write(out, 4 * place, [column], level == 0)
            reader = lax.rem(lax.div(2 * place, team.threads), team.blocks)
            team.store(reader, next_parents + 4 * place, column, where=level > 0)
            return bits ^ (1 << bit), place + 1

        # Places come from a prefix sum, not from an atomic, so the order is the same on every run.
        (count,) = simt.ptx("popc.b32 $0, $1;", chosen, out=(jnp.int32,), pure=True)
        place = team.sum_before(count, sums)
        team.stop_reading(where=level == 0)
        lax.while_loop(lambda state: state[0] != 0, write, (chosen, place))
        pl.when(level > 0)(team.sync)

    lax.fori_loop(1, jnp.maximum(top, levels.kept) + 1, go_up, None)
    lax.fori_loop(0, top + 1, come_down, None)
    team.leave()


@partial(jax.jit, static_argnames="k")
def top_k(scores: Float[Array, "tokens entries"], lengths: Int[Array, " tokens"], k: int) -> Int[Array, "tokens k"]:
    return _top_k(scores, lengths, k, kept_levels=0)[0]


@partial(jax.jit, static_argnames="k")
def top_k_and_maxima(scores: Array, lengths: Array, k: int) -> tuple[Array, Array]:
    """Each row of the second array begins with level 1, if the row is longer than `k`."""
    return _top_k(scores, lengths, k, kept_levels=1)


def _top_k(scores: Array, lengths: Array, k: int, kept_levels: int) -> tuple[Array, Array]:
    rows, width = scores.shape
    shape = _shape(rows, width, k)
    team = shape.team
    starts = _level_starts(width, shape.capacity, kept_levels)

    def top_k_kernel(scores: Ref, lengths: Ref, out: Ref, scratch: Ref, *smem: Ref) -> None:
        row = rows - 1 - lax.axis_index("block")  # The last rows are the longest, and were written last.
        length = jnp.minimum(lengths[row], width)

        @pl.when(length <= k)
        def _() -> None:
            for first in range(0, k, team.full_size):
                column = first + team.member()
                simt.write(out.at[row], 4 * column, [jnp.where(column < length, column, -1)], column < k)

        halvings = sum(jnp.int32(length <= _served_by(2**i)) for i in range(team.blocks.bit_length() - 1))
        needed = replace(team, halvings=halvings)

        @pl.when((length > k) & (team.block() < needed.active))
        def _() -> None:
            levels = _Levels(scores.at[row], scratch.at[row], starts, length, kept_levels)
            _select(levels, out.at[row], k, shape._replace(team=needed), [simt.shared_address(ref) for ref in smem])

    words = shape.keys * team.threads, round_up(2 * k, 4), radix.HISTOGRAM_WORDS, round_up(SUMS_WORDS, 4)
    return launch(
        top_k_kernel,
        scores,
        lengths,
        out_type=(
            jax.ShapeDtypeStruct((rows, k), jnp.int32),
            jax.ShapeDtypeStruct((rows, max(FAN, starts[-1])), jnp.float32),
        ),
        blocks=rows,
        cluster=team.blocks,
        warpgroups=team.threads // simt.WARPGROUP,
        scratch_types=[plgpu.SMEM((size,), jnp.int32) for size in words],
    )
