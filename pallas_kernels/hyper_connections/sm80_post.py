"""`hc_post`, and in the same pass over the streams the matmul that gives the next sublayer's logits.

A block has some channels of every stream, and keeps their weights in registers while it walks over tiles of tokens.
Its threads mix a tile, which then passes through shared memory to warps that each multiply a share of the channels.
Each float32 weight is two bfloat16 terms, the upper and lower halves of a tensor-core tile, which hold 17 of its bits.
A block adds up its warps' sums, and the next launches add up the blocks'.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import dispatch
from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.hyper_connections import sm80_mix
from pallas_kernels.hyper_connections.reference import Residual
from pallas_kernels.hyper_connections.sm80_mix import LOGITS, STREAMS, SUMS, Words
from pallas_kernels.routing.sums import ExpertSum

WIDTH = 8  # Channels of a thread.
TILE = 8  # Tokens, and also logits, in a tensor-core product.
STEP = 4 * WIDTH  # Inputs of two such products.


class Shape(NamedTuple):
    channels: int
    warps: int

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def tokens(self) -> int:
        return self.threads * WIDTH // self.channels

    @property
    def steps(self) -> int:
        """Of a warp."""
        return STREAMS * self.channels // STEP // self.warps

    @property
    def row_bytes(self) -> int:
        """Of a token in shared memory. Two neighbours are read at once, and lie in different banks."""
        return 2 * (STREAMS * self.channels + STEP)


def choose_shape(residual: Residual) -> Shape:
    """Narrow blocks start sooner, and wide ones leave fewer terms. Experts' rows leave no registers for more warps."""
    tokens, _, hidden = residual.before.shape
    narrow = Shape(128, 8)
    if pl.cdiv(tokens, narrow.tokens) * hidden // narrow.channels <= dispatch.multiprocessors():
        return narrow
    return Shape(256, 8 if isinstance(residual.result, ExpertSum) else 16)


def _terms(values: lanes.Values) -> list[Words]:
    """A thread's weights, as the first operands of two products."""
    high = lanes.pack(values)
    low = lanes.pack(list(map(lax.sub, values, lanes.unpack(high))))
    return [[high[i], low[i], high[i + 1], low[i + 1]] for i in (0, 2)]


def _mma(a: Words, b: Words, sums: Words) -> Words:
    text = mma.multiply(mma.names("$", 4), mma.names("$", 4, 4), mma.names("$", 2, 8), mma.names("$", 4, 10))
    return list(simt.ptx(text, *a, *b, *sums, out=(jnp.float32,) * 4))


def _squares(steps: list[Words], row: Array) -> Array:
    """The diagonal of the tokens' product with themselves, in the threads that hold it."""
    found = [jnp.float32(0)] * 4
    for words in steps:
        for low, high in words[:2], words[2:]:
            found = _mma([low, low, high, high], [low, high], found)
    return jnp.where(row & 1 == 1, found[1], found[0])


def _project(weights: list[list[list[Words]]], tile: Array, sums: Array, shape: Shape) -> None:
    """From the streams at the shared address `tile`, to each warp's [tokens, SUMS] at `sums`."""
    # Read in each turn, or addresses would be kept across turns, in registers that 16 warps cannot spare.
    (thread,) = simt.ptx("mov.u32 $0, %tid.x;", out=(jnp.int32,))
    warp = thread >> 5
    row = (thread >> 2) & 7  # The token that it reads, and the logit that it sums, within a product.
    quarter = thread & 3
    tile += row * shape.row_bytes + 2 * (warp * shape.steps * STEP + quarter * WIDTH)
    sums += 4 * warp * shape.tokens * SUMS
    of_logit = sums + 4 * (2 * quarter * SUMS + row)
    of_squares = sums + 4 * (row * SUMS + LOGITS)
    for token in range(0, shape.tokens, TILE):
        addresses = (tile + (token * shape.row_bytes + 2 * STEP * step) for step in range(shape.steps))
        steps = [list(simt.load_shared(address, *[jnp.int32] * 4)) for address in addresses]
        for logit, by_step in zip(range(0, LOGITS, TILE), weights, strict=True):
            found = [jnp.float32(0)] * 4
            for (left, right), words in zip(by_step, steps, strict=True):
                found = _mma(right, words[2:], _mma(left, words[:2], found))
            for i in range(2):
                simt.store_shared(of_logit + 4 * ((token + i) * SUMS + logit), found[i] + found[i + 2])
        simt.store_shared(of_squares + 4 * token * SUMS, _squares(steps, row), where=quarter == row >> 1)


def post_and_project(residual: Residual, weight: Weight) -> tuple[Array, Array]:
    """The streams, and their product with `weight` as terms of a sum: [terms, tokens, SUMS]."""
    tokens, _, hidden = residual.before.shape
    shape = choose_shape(residual)
    splits = hidden // shape.channels
    tiles = pl.cdiv(tokens, shape.tokens)
    walkers = max(1, min(tiles, dispatch.multiprocessors() // splits))
    tile_sums = shape.tokens * SUMS

    def hyper_connection_post(residual: Residual, weight: Ref, streams: Ref, sums: Ref, *scratch: Ref) -> None:
        tile, partial_sums = map(simt.shared_address, scratch)
        walker = lax.div(lax.axis_index("block"), splits)
        split = lax.rem(lax.axis_index("block"), splits)
        thread = simt.thread_id()
        row = (thread * WIDTH) >> (shape.channels.bit_length() - 1)
        channel = (thread * WIDTH) & (shape.channels - 1)
        first = split * shape.channels + channel

        def start_of(turn: Array | int) -> Array:
            return (turn * walkers + walker) * shape.tokens

        def token_of(turn: Array | int) -> Array:
            return jnp.minimum(start_of(turn) + row, tokens - 1)

        def read(turn: Array | int, places: Words) -> tuple[sm80_mix.Loaded, Words]:
            """With the places for the turn after."""
            loaded = sm80_mix.read(residual, token_of(turn), places, first, WIDTH)
            return loaded, sm80_mix.read_places(residual, token_of(turn + 1)) if tiles > walkers else []

        def read_weights(logit: int, step: int) -> lanes.Values:
            at = ((thread >> 5) * shape.steps + step) * STEP + (thread & 3) * WIDTH
            stream = (logit + ((thread >> 2) & 7)) * STREAMS + (at >> (shape.channels.bit_length() - 1))
            return lanes.load(weight, stream * hidden + split * shape.channels + (at & (shape.channels - 1)), WIDTH)

        earliest = read(0, sm80_mix.read_places(residual, token_of(0)))
        stored = [[read_weights(logit, step) for step in range(shape.steps)] for logit in range(0, LOGITS, TILE)]
        simt.issue_reads()
        weights = [list(map(_terms, by_step)) for by_step in stored]

        def work(turn: Array | int, given: Any) -> Any:
            loaded, places = given
            mixed = sm80_mix.mix(loaded)
            following = None
            if tiles > walkers:  # Any earlier, and the mix would wait for these reads too.
                following = read(turn + 1, places)
                simt.issue_reads()
            start = start_of(turn)
            for i, words in enumerate(mixed):
                simt.write(streams.at[token_of(turn), i], 2 * first, words, start + row < tokens)
                simt.store_shared(tile + row * shape.row_bytes + 2 * channel + 2 * i * shape.channels, *words)
            simt.sync_block()
            _project(weights, tile, partial_sums, shape)
            simt.sync_block()
            for done in range(0, tile_sums, shape.threads):
                mine = jnp.minimum(done + thread, tile_sums - 1)
                addresses = (partial_sums + 4 * mine + 4 * warp * tile_sums for warp in range(shape.warps))
                total = reduce(lax.add, (simt.load_shared(address, jnp.float32)[0] for address in addresses))
                wanted = done + thread < jnp.minimum(tokens - start, shape.tokens) * SUMS
                simt.write(sums.at[split], 4 * (start * SUMS + mine), [total], wanted)
            return following

        if tiles == walkers:
            work(0, earliest)
        else:
            lax.fori_loop(0, lax.div(tiles - walker + walkers - 1, walkers), work, earliest)

    return launch(
        hyper_connection_post,
        residual,
        weight,
        out_type=[
            ShapeDtypeStruct(residual.before.shape, residual.before.dtype),
            ShapeDtypeStruct((splits, tokens, SUMS), jnp.float32),
        ],
        blocks=walkers * splits,
        warpgroups=shape.threads // WARPGROUP,
        scratch_types=[
            plgpu.SMEM((shape.tokens * shape.row_bytes,), jnp.uint8),
            plgpu.SMEM((shape.warps * tile_sums,), jnp.float32),
        ],
    )
