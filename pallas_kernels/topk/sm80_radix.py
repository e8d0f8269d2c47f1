"""A radix select among the keys that a team holds in shared memory, four to a quad."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.topk.sm80_team import Team

BINS = 256
ROUNDS = 8  # Four on the keys, and as many on the columns of those that tie.
STRIDE = BINS + 8  # A spare bin takes the keys that no longer count, which costs less than a branch for each.
UNUSED = BINS + 4  # An aligned quad that is cleared with the histograms, and belongs to none.
HISTOGRAM_WORDS = ROUNDS * STRIDE + BINS + 4  # After them come the cluster's sum, and a round's result.
WORST = 0xFFFFFFFF


def maximum(a: Array, b: Array) -> Array:
    """It passes over NaN."""
    return simt.ptx("max.f32 $0, $1, $2;", a, b, out=(jnp.float32,), pure=True)[0]


def top_bit(word: Array) -> Array:
    """-1 if none is set."""
    return simt.ptx("bfind.u32 $0, $1;", word, out=(jnp.int32,), pure=True)[0]


def key_of(score: Array) -> Array:
    """Smaller for a better score. The maximum turns NaN into -inf, and the sum turns -0.0 into 0.0."""
    # All in PTX, since Mosaic goes on comparing with signs after a bitcast to uint32.
    text = ".reg .b32 x, flip; max.f32 x, $1, 0fFF800000; add.f32 x, x, 0f00000000; "
    text += "slct.b32.s32 flip, 0x7FFFFFFF, 0, x; xor.b32 $0, x, flip;"
    return simt.ptx(text, score, out=(jnp.uint32,), pure=True)[0]


@dataclass(frozen=True)
class Quads:
    """Member m holds quads m, m + the team's size, and so on, and no other reads them."""

    team: Team
    address: Array
    count: Array
    first_column: Callable[[Array], Array]  # Of a quad.
    live: Array | None = None  # A bit for each of this thread's that may hold a chosen key, if not all may.

    def each(self, visit: Callable[[Array, Array, Any], Any], carry: Any = None) -> Any:
        """`visit(quad, its address, carry)` for this thread's."""

        def step(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            quad, address, carry = state
            return quad + self.team.size, address + 16 * self.team.threads, visit(quad, address, carry)

        def live_step(state: tuple[Array, Any]) -> tuple[Array, Any]:
            live, carry = state
            bit = top_bit(live)
            return live ^ (1 << bit), visit(*self.own(bit), carry)

        if self.live is None:
            return lax.while_loop(lambda state: state[0] < self.count, step, (*self.own(0), carry))[2]
        return lax.while_loop(lambda state: state[0] != 0, live_step, (self.live, carry))[1]

    def own(self, i: Array | int) -> tuple[Array, Array]:
        """This thread's quad `i`, and its address."""
        return self.team.member() + i * self.team.size, self.address + 16 * (simt.thread_id() + i * self.team.threads)


def load_keys(address: Array) -> tuple[Array, ...]:
    return simt.load_shared(address, *[jnp.uint32] * 4)


class Span(NamedTuple):
    """The chosen keys lie among the `2**shift` from `low` on, which is a multiple of a 256th of that."""

    low: Array
    shift: Array


class _Cut(NamedTuple):
    """Smaller keys than `low` are chosen, and `wanted` of the `size` among the next `2**shift`."""

    low: Array
    shift: Array
    wanted: Array
    size: Array


def clear(histograms: Array, team: Team) -> None:
    zeros = [jnp.int32(0)] * 4
    for first in range(0, ROUNDS * STRIDE, 4 * team.threads):
        word = first + 4 * simt.thread_id()
        simt.store_shared(histograms + 4 * word, *zeros, where=word < ROUNDS * STRIDE)
    simt.sync_block()


def select(quads: Quads, k: int, columns: Array, span: Span, histograms: Array) -> Array:
    """Returns a limit that exactly `k` keys reach, after rewriting them if some tie. It needs `clear` first."""

    def break_ties(cut: _Cut) -> _Cut:
        def rewrite(quad: Array, address: Array, _: None) -> None:
            first = quads.first_column(quad).astype(jnp.uint32)
            keys = [
                jnp.where(key == cut.low, first + (1 + i), jnp.where(key < cut.low, jnp.uint32(0), jnp.uint32(WORST)))
                for i, key in enumerate(load_keys(address))
            ]
            simt.store_shared(address, *keys)

        quads.each(rewrite)
        return cut._replace(low=jnp.uint32(1), shift=top_bit(columns) + 1)

    def narrow(state: tuple[Array, _Cut]) -> tuple[Array, _Cut]:
        histogram, cut = state
        cut = lax.cond(cut.shift == 0, break_ties, lambda cut: cut, cut)
        shift = jnp.maximum(cut.shift - 8, 0)

        def count(quad: Array, address: Array, carry: None) -> None:
            offsets = [key - cut.low for key in load_keys(address)]
            bits = shift.astype(jnp.uint32)

            # After two rounds, few quads have a key that counts.
            @pl.when(reduce(lax.min, offsets) >> bits < BINS)
            def _() -> None:
                for offset in offsets:
                    digit = jnp.minimum(offset >> bits, BINS).astype(jnp.int32)
                    simt.ptx("red.shared.add.u32 [$0], 1;", histogram + 4 * digit)

        quads.each(count)
        digit, below, size = _find_digit(quads.team, histogram, cut.wanted, histograms + 4 * ROUNDS * STRIDE)
        low = cut.low + (digit << shift).astype(jnp.uint32)
        return histogram + 4 * STRIDE, _Cut(low, shift, cut.wanted - below, size)

    start = _Cut(*span, jnp.int32(k), jnp.int32(k + 1))
    _, cut = lax.while_loop(lambda state: state[1].size > state[1].wanted, narrow, (histograms, start))
    return cut.low + ((1 << cut.shift) - 1).astype(jnp.uint32)


def _find_digit(team: Team, histogram: Array, wanted: Array, merged: Array) -> tuple[Array, Array, Array]:
    """The bin of the `wanted`-th key over the team, the keys in earlier bins, and those in it."""
    thread = simt.thread_id()
    result = merged + 4 * BINS
    team.share()
    if team.blocks > 1:
        own = histogram

        @pl.when(thread < BINS)
        def _() -> None:
            counts = [team.load(block, own + 4 * thread, where=block < team.active) for block in range(team.blocks)]
            simt.store_shared(merged + 4 * thread, reduce(lax.add, counts))

        simt.sync_block()
        histogram = merged

    @pl.when(thread < 32)
    def _() -> None:
        counts = [n for half in (0, 16) for n in simt.load_shared(histogram + 32 * thread + half, *[jnp.int32] * 4)]
        total = reduce(lax.add, counts)
        through = simt.warp_cumsum(total)
        here = (through - total < wanted) & (through >= wanted)
        digit = 8 * thread + 7
        size = counts[-1]
        for count in reversed(counts[:-1]):
            too_far = through - size >= wanted
            digit -= too_far.astype(jnp.int32)
            through = jnp.where(too_far, through - size, through)
            size = jnp.where(too_far, count, size)
        simt.store_shared(result, digit, through - size, size, size, where=here)

    simt.sync_block()
    digit, below, size = simt.load_shared(result, *[jnp.int32] * 4)[:3]
    return digit, below, size
