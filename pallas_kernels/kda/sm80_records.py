"""The first of prefill's two kernels: all that a chunk needs but the state. A warp takes one head of one chunk."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.kda import sm80_tiles as tiles
from pallas_kernels.kda.inputs import CHUNK, NORM_EPS, Projections, Weights
from pallas_kernels.kda.plan import Chunks
from pallas_kernels.kda.pool import Pool
from pallas_kernels.kda.sm80_step import DIM, TAPS
from pallas_kernels.kda.sm80_tiles import DECAY, KEYS, LAST_KEYS, QUERIES, RECORD, ROW, SCORES, SOLUTION, VALUES

WARPS = WARPGROUP // WARP
WIDTH = DIM // WARP  # A lane's channels.


def _load(address: Array) -> Values:
    return tiles.unpack(simt.load_shared(address, jnp.int32, jnp.int32))


def _store(address: Array, values: Values) -> None:
    simt.store_shared(address, *lanes.pack(values))


def _times(values: Values, factors: Values) -> Values:
    return list(map(lax.mul, values, factors))


@dataclass
class _Warp:
    x: Projections
    weights: Any  # `Weights`, as refs.
    head: Array
    lane: Array
    first: Array  # The chunk's first token in the step.
    count: Array
    record: Array  # In shared memory.

    def start_copies(self) -> None:
        """Each row begins as a token's projections, or as zeros."""
        for pair in range(0, CHUNK, 2):
            row = pair + (self.lane >> 4)
            token = self.first + jnp.minimum(row, self.count - 1)
            offset = (self.lane & 15) * 16
            target = self.record + row * ROW + offset
            size = jnp.where(row < self.count, 16, 0)
            for part in range(4):
                text = simt.address(0) + f"cp.async.cg.shared.global [$2+{2 * DIM * part}], [at], 16, $3;"
                simt.ptx(text, self.x[part].at[token, self.head], offset, target, size)

    def activate(self, history: list[list[Values]]) -> Values:
        """Rewrites the rows, with the keys once decayed and once divided by that decay. Returns the whole decay."""
        weights = self.weights
        channel = self.head * DIM + self.lane * WIDTH
        kernels = [lanes.load(kernel, channel * TAPS, WIDTH * TAPS) for kernel in weights.convolutions]
        biases = lanes.load(weights.decay_bias, channel, WIDTH)
        rate = lanes.exp(weights.log_rate[self.head])
        simt.ptx("cp.async.wait_all;")
        tiles.sync_warp()

        def convolve(window: list[Values], kernel: Values) -> Values:
            sums = [
                reduce(lax.add, (row[c] * kernel[c * TAPS + i] for i, row in enumerate(window))) for c in range(WIDTH)
            ]
            return [mixed * lanes.sigmoid(mixed) for mixed in sums]

        def one_token(i: Array, carry: tuple) -> tuple:
            history, log_decay = carry
            real = i < self.count
            row = self.record + i * ROW + 2 * WIDTH * self.lane

            def unit(values: Values, length: float) -> Values:
                squares = lanes.across(lax.add, reduce(lax.add, _times(values, values)), WARP)
                factor = jnp.where(real, lax.rsqrt(squares + NORM_EPS) * length, 0.0)
                return [value * factor for value in values]

            *signals, logits = (_load(row + 2 * DIM * part) for part in range(4))
            windows = [[*before, signal] for before, signal in zip(history, signals, strict=True)]
            q, k, v = map(convolve, windows, kernels)
            k = unit(k, 1.0)
            bound = jnp.where(real, weights.lower_bound, 0.0)
            log_decay = [
                so_far + bound * lanes.sigmoid(rate * (logit + bias))
                for so_far, logit, bias in zip(log_decay, logits, biases, strict=True)
            ]
            decay = list(map(lanes.exp, log_decay))
            _store(row + QUERIES, _times(unit(q, DIM**-0.5), decay))
            _store(row + KEYS, _times(k, decay))
            _store(row + VALUES, v)
            _store(row + LAST_KEYS, _times(k, list(map(lanes.reciprocal, decay))))
            return [window[1:] for window in windows], log_decay

        _, log_decay = lax.fori_loop(0, CHUNK, one_token, (history, [jnp.float32(0)] * WIDTH))
        tiles.sync_warp()
        return list(map(lanes.exp, log_decay))

    def compare(self) -> tuple[Values, Values]:
        """Each token's key with the keys before it, and its query with those and its own."""
        left = self.record + tiles.down_first(self.lane)
        right = self.record + tiles.across_first(self.lane)
        overlaps = scores = tiles.zeros()
        for channel in range(0, 2 * DIM, 32):
            keys = tiles.load(right, LAST_KEYS + channel)
            overlaps = tiles.multiply(tiles.load(left, KEYS + channel), keys, overlaps)
            scores = tiles.multiply(tiles.load(left, QUERIES + channel), keys, scores)
        corner = (self.lane >> 2) - 2 * (self.lane & 3)
        ages = [corner + 8 * (i >> 1 & 1) - 8 * (i >> 2) - (i & 1) for i in range(8)]
        return overlaps, [jnp.where(age >= 0, score, 0.0) for age, score in zip(ages, scores, strict=True)]

    def solve(self, overlaps: Values, beta: Array) -> Values:
        """Column `lane % 16` of (1 + beta overlaps)^-1 beta. Only what lies below the diagonal is read."""
        matrix = self.record + SOLUTION  # It also covers the scores' place.
        for quarter in range(4):
            row = (self.lane >> 2) + 8 * (quarter & 1)
            factor = simt.shuffle(beta, row)
            place = matrix + 4 * (row * CHUNK + 2 * (self.lane & 3) + 8 * (quarter >> 1))
            simt.store_shared(place, *(value * factor for value in overlaps[2 * quarter : 2 * quarter + 2]))
        tiles.sync_warp()
        column: Values = []
        for i in range(CHUNK):
            value = jnp.where(self.lane & 15 == i, beta, 0.0)
            for j in range(0, i, 4):
                entries = simt.load_shared(matrix + 4 * (i * CHUNK + j), *[jnp.float32] * 4)
                value = reduce(lax.sub, map(lax.mul, entries, column[j : j + 4]), value)
            column.append(value)
        tiles.sync_warp()
        return column

    def run(self, history: list[list[Values]], target: Ref) -> None:
        own = self.lane & 15
        logit = self.x.beta[self.first + jnp.minimum(own, self.count - 1), self.head]
        decay = self.activate(history)
        overlaps, scores = self.compare()
        column = lanes.pack(self.solve(overlaps, jnp.where(own < self.count, lanes.sigmoid(logit), 0.0)))
        half = [jnp.where(self.lane < 16, low, high) for low, high in zip(column[:4], column[4:], strict=True)]
        simt.store_shared(self.record + SOLUTION + tiles.down_first(self.lane, 2 * CHUNK), *half)
        top_left, bottom_left, top_right, bottom_right = lanes.pack(scores)
        simt.store_shared(self.record + SCORES + 16 * self.lane, top_left, top_right, bottom_left, bottom_right)
        simt.store_shared(self.record + DECAY + 16 * self.lane, *decay)

        @pl.loop(0, CHUNK, unroll=2)
        def _(i: Array) -> None:  # To each key as it is at the chunk's end.
            place = self.record + i * ROW + LAST_KEYS + 2 * WIDTH * self.lane
            _store(place, _times(_load(place), decay))

        tiles.sync_warp()

        @pl.loop(0, RECORD // (16 * WARP), unroll=4)
        def _(i: Array) -> None:
            offset = 16 * (i * WARP + self.lane)
            simt.write(target, offset, simt.load_shared(self.record + offset, *[jnp.int32] * 4), True)


def make_records(x: Projections, weights: Weights, plan: Chunks, pool: Pool) -> Array:
    """[chunks, heads, RECORD bytes]"""
    heads = x.q.shape[1]
    chunks = len(plan.owners)

    def kda_records(
        x: Projections, weights: Weights, plan: Chunks, recent: Ref, first_row: Ref, records: Ref, scratch: Ref
    ) -> None:
        warp = simt.thread_id() >> 5
        lane = simt.thread_id() & 31
        item = lax.axis_index("block") * WARPS + warp
        chunk = lax.div(item, heads)
        head = lax.rem(item, heads)

        @pl.when(chunk < plan.first_chunks[plan.first_chunks.shape[0] - 1])
        def _() -> None:
            start = plan.starts[chunk]
            slot, first, request_start, _ = (field[plan.owners[chunk]] for field in plan.requests)
            row = first_row[...] + slot * heads + head
            record = simt.shared_address(scratch) + warp * RECORD
            own = _Warp(x, weights, head, lane, first + start - request_start, plan.ends[chunk] - start, record)
            own.start_copies()

            def earlier(part: int, position: Array) -> Values:
                ring = recent.shape[1]
                old = simt.read(recent.at[row, lax.rem(position + ring, ring)], 8 * lane, 2, plus=2 * DIM * part)
                new = simt.read(x[part].at[first + jnp.maximum(position - request_start, 0), head], 8 * lane, 2)
                words = (jnp.where(position >= request_start, *pair) for pair in zip(new, old, strict=True))
                return tiles.unpack([jnp.where(position >= 0, word, 0) for word in words])

            history = [[earlier(part, start + back) for back in range(1 - TAPS, 0)] for part in range(3)]
            own.run(history, records.at[chunk, head])

    return launch(
        kda_records,
        x,
        weights,
        plan,
        pool.arrays[2],
        pool.first_row,
        out_type=ShapeDtypeStruct((chunks, heads, RECORD // 4), jnp.int32),
        blocks=pl.cdiv(chunks * heads, WARPS),
        scratch_types=[plgpu.SMEM((WARPS * RECORD // 4,), jnp.int32)],
    )
