"""`hc_post`, and in the same pass over the streams the matmul that gives the next sublayer's logits.

A warp has 32 channels of every stream, and keeps their weights in registers while it walks over tiles of tokens.
Each float32 weight is two bfloat16 terms, the upper and lower halves of a tensor-core tile, which hold 17 of its bits.
A block adds up its warps' sums, and the next launches add up the blocks'.
"""

from functools import reduce
from typing import Any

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
from pallas_kernels.hyper_connections.reference import Residual

STREAMS = 4
LOGITS = 24
SUMS = LOGITS + 1  # Of a token. The last is that of its squares.
WIDTH = 8  # Channels of a thread.
TILE = 8  # Tokens, and also logits, in a tensor-core product.
WARPS = 8
CHANNELS = WARPS * WARP // TILE * WIDTH  # Of a block.

type Words = list[Array]


def _terms(weight: Ref, first: Array) -> list[Words]:
    """A thread's weights, as the first operands of two products."""
    values = lanes.load(weight, first, WIDTH)
    high = lanes.pack(values)
    low = lanes.pack(list(map(lax.sub, values, lanes.unpack(high))))
    return [[high[i], low[i], high[i + 1], low[i + 1]] for i in (0, 2)]


def _mma(a: Words, b: Words, sums: Words) -> Words:
    text = mma.multiply(mma.names("$", 4), mma.names("$", 4, 4), mma.names("$", 2, 8), mma.names("$", 4, 10))
    return list(simt.ptx(text, *a, *b, *sums, out=(jnp.float32,) * 4))


def _read(residual: Residual, token: Array, first: Array) -> tuple[list[Words], Words]:
    """A thread's channels of the result and of each stream, and their shares."""
    rows = [residual.result.at[token], *(residual.before.at[token, i] for i in range(STREAMS))]
    shares = lanes.load(residual.post.at[token], 0, STREAMS) + lanes.load(residual.carry.at[token], 0, STREAMS**2)
    return [simt.read(row, 2 * first, WIDTH // 2, once=True) for row in rows], shares


def _mixed(rows: list[Words], shares: Words) -> list[Words]:
    channels = list(zip(*map(lanes.unpack, rows), strict=True))
    return [
        lanes.pack([reduce(lax.add, map(lax.mul, shares[i::STREAMS], same)) for same in channels])
        for i in range(STREAMS)
    ]


def _squares(mixed: list[Words], row: Array) -> Array:
    """The diagonal of the tokens' product with themselves, in the threads that hold it."""
    found = [jnp.float32(0)] * 4
    for words in mixed:
        for low, high in words[:2], words[2:]:
            found = _mma([low, low, high, high], [low, high], found)
    return jnp.where(row & 1 == 1, found[1], found[0])


def post_and_project(residual: Residual, weight: Weight) -> tuple[Array, Array]:
    """The streams, and their product with `weight` as terms of a sum: [terms, tokens, SUMS]."""
    tokens, _, hidden = residual.before.shape
    splits = hidden // CHANNELS
    tiles = pl.cdiv(tokens, TILE)
    walkers = max(1, min(tiles, dispatch.multiprocessors() // splits))

    def hyper_connection_post(residual: Residual, weight: Ref, streams: Ref, sums: Ref, scratch: Ref) -> None:
        walker = lax.div(lax.axis_index("block"), splits)
        split = lax.rem(lax.axis_index("block"), splits)
        thread = simt.thread_id()
        warp = thread >> 5
        row = (thread >> 2) & 7  # The token that it mixes, and the logit that it sums, within a tile.
        quarter = thread & 3
        first = split * CHANNELS + (warp * 4 + quarter) * WIDTH

        def read(turn: Array | int) -> Any:
            return _read(residual, jnp.minimum((turn * walkers + walker) * TILE + row, tokens - 1), first)

        earliest = read(0)
        weights = [
            [_terms(weight, ((logit + row) * STREAMS + i) * hidden + first) for i in range(STREAMS)]
            for logit in range(0, LOGITS, TILE)
        ]

        def work(turn: Array | int, given: Any) -> Any:
            start = (turn * walkers + walker) * TILE
            following = read(turn + 1) if tiles > walkers else None  # In flight while this tile is worked on.
            token = jnp.minimum(start + row, tokens - 1)
            mixed = _mixed(*given)
            for i, words in enumerate(mixed):
                simt.write(streams.at[token, i], 2 * first, words, start + row < tokens)

            # Two buffers in turn, so that one barrier a tile is enough.
            shared = simt.shared_address(scratch) + 4 * (turn & 1) * WARPS * TILE * SUMS
            for logit, by_stream in zip(range(0, LOGITS, TILE), weights, strict=True):
                found = [jnp.float32(0)] * 4
                for (left, right), words in zip(by_stream, mixed, strict=True):
                    found = _mma(right, words[2:], _mma(left, words[:2], found))
                for i in range(2):
                    place = (warp * TILE + 2 * quarter + i) * SUMS + logit + row
                    simt.store_shared(shared + 4 * place, found[i] + found[i + 2])
            squares = _squares(mixed, row)
            simt.store_shared(shared + 4 * ((warp * TILE + row) * SUMS + LOGITS), squares, where=quarter == row >> 1)
            simt.sync_block()
            mine = jnp.minimum(thread, TILE * SUMS - 1)
            parts = [simt.load_shared(shared + 4 * (i * TILE * SUMS + mine), jnp.float32)[0] for i in range(WARPS)]
            wanted = thread < jnp.minimum(tokens - start, TILE) * SUMS
            simt.write(sums.at[split], 4 * (start * SUMS + mine), [reduce(lax.add, parts)], wanted)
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
        warpgroups=WARPS * WARP // WARPGROUP,
        scratch_types=[plgpu.SMEM((2 * WARPS * TILE * SUMS,), jnp.float32)],
    )
