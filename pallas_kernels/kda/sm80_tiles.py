"""Tiles of 16 x 16 that a warp holds, and the record of a chunk that the two prefill kernels share.

A tile is eight floats or four words of bfloat16 pairs. Lane l has columns `2 * (l % 4)` and the next of row `l // 4`:
in the top left quarter, the bottom left, the top right and the bottom right.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import simt
from pallas_kernels.common.lanes import Values, as_float
from pallas_kernels.kda.inputs import CHUNK
from pallas_kernels.kda.sm80_step import DIM

type Words = Sequence[Array]

# A record, in bytes. Each token has a row of four vectors in bfloat16, padded so that rows begin in different banks.
QUERIES, KEYS, VALUES, LAST_KEYS = (2 * DIM * i for i in range(4))
ROW = 8 * DIM + 16
SOLUTION = CHUNK * ROW  # The transpose of the matrix that turns a chunk's errors into its updates.
SCORES = SOLUTION + 2 * CHUNK * CHUNK  # Each lane's four words, as `multiply` takes its right side.
DECAY = SCORES + 2 * CHUNK * CHUNK  # Over the whole chunk, in float32.
RECORD = 9 * 16 * simt.WARPGROUP  # What a warpgroup copies in nine turns.


def zeros() -> Values:
    return [jnp.float32(0)] * 8


def down_first(lane: Array, row_bytes: int = ROW) -> Array:
    """An offset for `load`, with which the quarters come in a tile's order."""
    return (lane & 15) * row_bytes + (lane >> 4) * 16


def across_first(lane: Array) -> Array:
    """The same, with the top right quarter second."""
    return ((lane & 7) + (lane >> 4) * 8) * ROW + (lane & 8) * 2


def load(address: Array, plus: int, transpose: bool = False) -> Words:
    """`transpose` turns each quarter."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transpose}.shared.b16 {simt.registers(0, 4)}, [$4+{plus}];"
    return simt.ptx(text, address, out=(jnp.int32,) * 4)


def transposed(word: Array) -> Array:
    """Of one quarter."""
    return simt.ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", word, out=(jnp.int32,))[0]


def multiply(left: Words, right: Words, total: Values) -> Values:
    """`total + left @ right.T`, where `right` has its top right quarter second."""
    text = ""
    for half in range(2):
        operands = simt.registers(4 * half, 4), simt.registers(8, 4), simt.registers(12 + 2 * half, 2)
        text += "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        text += f"{', '.join(operands)}, {simt.registers(16 + 4 * half, 4)}; "
    return list(simt.ptx(text, *left, *right, *total, out=(jnp.float32,) * 8))


def unpack(words: Words) -> Values:
    return [as_float(bits) for word in words for bits in (word << 16, word & -(2**16))]


def sync_warp() -> None:
    simt.ptx("bar.warp.sync -1;")
