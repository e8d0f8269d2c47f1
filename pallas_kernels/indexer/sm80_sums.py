"""A warp's dot products of a tile of keys with tiles of 8 heads, and their weighted sum over the heads.

Lane `4 k + i` has keys `k` and `k + 8` of a tile, and heads `2 i` and `2 i + 1` of every 8.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common import mma, simt

TILE = 16  # Keys.


def dots_text(keys: mma.Names, queries: Sequence[mma.Names], dtype: DTypeLike, is_first: bool) -> str:
    """PTX for 32 bytes of channels. The first declares the sums."""
    text = f".reg .f32 d<{4 * len(queries)}>; " if is_first else ""
    for tile, heads in enumerate(queries):
        text += mma.multiply(mma.names("d", 4, 4 * tile), keys, heads, () if is_first else None, dtype)
    return text


def fold_text(weights: Sequence[str]) -> str:
    """PTX that sets the first two outputs to the sums over this lane's heads, one for each of its keys."""
    text = ".reg .f32 total<2>; mov.b32 total0, 0; mov.b32 total1, 0; "
    for i in range(2 * len(weights)):
        total = f"total{i // 2 % 2}"
        text += f"max.f32 d{i}, d{i}, 0f00000000; fma.rn.f32 {total}, d{i}, {weights[i // 4 * 2 + i % 2]}, {total}; "
    return text + "mov.b32 $0, total0; mov.b32 $1, total1;"


def sum_over_heads(sums: Sequence[Sequence[Array]], lane: Array) -> Sequence[Array]:
    """From the outputs of four tiles. Lane `4 k + i` gets the whole sums of tile `i`."""
    for bit in 1, 2:
        is_odd = lane & bit != 0
        sums = [
            [
                jnp.where(is_odd, second, first) + simt.shuffle(jnp.where(is_odd, first, second), bit, "bfly")
                for first, second in zip(*pair, strict=True)
            ]
            for pair in zip(sums[::2], sums[1::2], strict=True)
        ]
    return sums[0]
