"""Spares a cluster's radix select most of a long row's keys.

The warps divide k among them. Each finds a score that so many of its threads reach, and then at least k scores reach
the lowest of those. No quad below that bound can hold a chosen key.
"""

from dataclasses import replace
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.topk.sm80_radix import WORST, Quads, Span, key_of, maximum, top_bit

LARGEST_SHARE = 8  # Of a warp's 32 threads. Beyond it, few quads lie below the bound.
LEAST_QUADS = 2  # A thread's, up to which the barrier costs more than it saves.


def _warp_reduce(op: str, key: Array) -> Array:
    return simt.ptx(f"redux.sync.{op}.u32 $0, $1, -1;", key, out=(jnp.uint32,))[0]


def prune(quads: Quads, k: int, size: Array, most: int, zeros: Array) -> tuple[Quads, Span]:
    """Of `size` scores, which are not keys yet. A thread has up to `most` quads, and `zeros` is an empty quad."""
    team = quads.team
    share = pl.cdiv(k, team.full_size // 32)
    everything = Span(jnp.uint32(0), jnp.int32(32))
    if team.blocks == 1 or share > LARGEST_SHARE:
        return quads, everything
    held = (1 << team.divide(quads.count - team.member() + team.size - 1)) - 1

    merged = zeros + 8

    def merge(lane: Array) -> None:
        word = team.load((lane >> 1) & (team.blocks - 1), zeros + 4 * (lane & 1), where=lane < 2 * team.blocks)
        simt.store_shared(merged, *(_warp_reduce("max", jnp.where(lane & 1 == i, word, 0)) for i in range(2)))

    def find_bound() -> tuple[Array, Span]:
        numbers, addresses = zip(*map(quads.own, range(most)), strict=True)
        keys = [key_of(reduce(maximum, simt.load_shared(address, *[jnp.float32] * 4))) for address in addresses]

        def best_before(end: Array) -> Array:
            own = zip(numbers, keys, strict=True)
            return reduce(lax.min, [jnp.where(quad < end, key, jnp.uint32(WORST)) for quad, key in own])

        # The last quad may end in anything, which can widen the span but must not set the bound.
        best = _warp_reduce("min", best_before(quads.count))
        left = best_before(size >> 2)
        for _ in range(share - 1):
            left = jnp.where(left == _warp_reduce("min", left), jnp.uint32(WORST), left)
        lane = simt.thread_id() & 31
        word = jnp.where(lane == 0, _warp_reduce("min", left), ~best)
        simt.ptx("@$0 red.shared.max.u32 [$1], $2;", lane < 2, zeros + 4 * lane, word)
        team.share()
        team.in_one_warp(merge)
        bound, inverse = simt.load_shared(merged, jnp.uint32, jnp.uint32)

        live = sum(jnp.where(key <= bound, 1 << i, 0) for i, key in enumerate(keys))
        shift = jnp.minimum(top_bit(bound - ~inverse) + 2, 32)
        return held & live, Span(~inverse & (-1 << jnp.maximum(shift - 8, 0)).astype(jnp.uint32), shift)

    pays = quads.count > LEAST_QUADS * team.full_size
    live, span = lax.cond(pays & (team.halvings == 0), find_bound, lambda: (held, everything))  # It needs every block.
    return replace(quads, live=live), span
