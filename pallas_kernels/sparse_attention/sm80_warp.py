"""What a warp does with 16 heads and a tile of 32 rows. Lane l has heads `l // 4` and 8 on: its upper and its lower.

A tile's rows are lines of 128 bytes, whose 16-byte chunks are XORed by row. A warp has a part of each line.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.lanes import Values

HEADS = 16
ROWS = 32
SCORES = HEADS * ROWS // lanes.WARP  # In each lane.
SCORES_BYTES = 4 * HEADS * ROWS
# A head's peak may trail its largest score by this many powers of two, so that its sums are seldom rescaled.
SLACK = 6.0


class Softmax(NamedTuple):
    """For the upper and the lower head, in base 2. A head's total is spread over its four lanes."""

    peaks: Values
    totals: Values


def _is_lower(index: int) -> int:
    """Of a lane's scores or sums."""
    return index >> 1 & 1


class Strip(NamedTuple):
    """A warp's part of a tile."""

    address: Array  # This lane's, in the warp's first chunk.
    row_bytes: int
    width: int  # The bytes of each line.

    def chunks(self, step: int) -> list[Array]:
        """This lane's addresses in the first line, `step` bytes apart."""
        return [self.address ^ byte for byte in range(0, self.width, step)]

    def locate(self, chunks: mma.Names, index: int, row: int = 0) -> tuple[str, int]:
        """Of the warp's `index`th step along a row: the operand that holds one of `chunks`, and an offset."""
        line, chunk = divmod(index, len(chunks))
        return chunks[chunk], row * self.row_bytes + 128 * line


def load_queries(queries: Strip) -> tuple[Array, ...]:
    count = queries.row_bytes // 128 * queries.width // 8
    addresses = queries.chunks(32)
    chunks = mma.names("$", len(addresses), count)
    text = "".join(mma.load_matrices(mma.names("$", 4, i), *queries.locate(chunks, i // 4)) for i in range(0, count, 4))
    return simt.ptx(text, *addresses, out=(jnp.int32,) * count)


def score(queries: Sequence[Array], keys: Strip) -> Values:
    """Over the warp's channels."""
    addresses = keys.chunks(32)
    chunks = mma.names("$", len(addresses), SCORES + len(queries))
    b = mma.names("b", 4)
    text = ".reg .b32 b<4>; "
    for word in range(0, len(queries), 4):
        a = mma.names("$", 4, SCORES + word)
        for row in range(0, ROWS, 16):
            text += mma.load_matrices(b, *keys.locate(chunks, word // 4, row))
            for half in range(2):
                sums = mma.names("$", 4, row // 2 + 4 * half)
                text += mma.multiply(sums, a, b[2 * half : 2 * half + 2], start=None if word else ())
    return list(simt.ptx(text, *queries, *addresses, out=(jnp.float32,) * SCORES))


def add_across_warps(scores: Values, mine: Array, others: Sequence[Array], barrier: Array) -> Values:
    """Through shared memory, where each lane has an address."""
    ours = mma.names("$", SCORES)
    given = mma.names("$", SCORES, SCORES)
    name, target, *sources = mma.names("$", 2 + len(others), 2 * SCORES)
    text = ".reg .f32 x<4>; "
    for i in range(0, SCORES, 4):
        text += f"st.shared.v4.b32 [{target}+{128 * i}], {mma.vector(given[i : i + 4])}; "
    text += f"bar.sync {name}, {lanes.WARP * (1 + len(others))}; "
    for source in sources:
        for i in range(0, SCORES, 4):
            text += f"ld.shared.v4.b32 {{x0, x1, x2, x3}}, [{source}+{128 * i}]; "
            text += "".join(f"add.f32 {ours[i + j]}, {given[i + j]}, x{j}; " for j in range(4))
        given = ours
    return list(simt.ptx(text, *scores, barrier, mine, *others, out=(jnp.float32,) * SCORES))


def scale_and_mask(scores: Values, scale: float, rows: Array) -> Values:
    """`rows` is the address of the number of this lane's first row, which is negative for padding."""
    factor, address = mma.names("$", 2, 2 * SCORES)
    text = ".reg .b32 row<2>; .reg .pred real; "
    for first in range(0, SCORES, 4):
        text += f"ld.shared.v2.b32 {{row0, row1}}, [{address}+{8 * first}]; "
        for i in range(first, first + 4):
            text += f"setp.ge.s32 real, row{i % 2}, 0; mul.f32 ${i}, ${SCORES + i}, {factor}; "
            text += f"selp.f32 ${i}, ${i}, 0fFF800000, real; "
    return list(simt.ptx(text, *scores, scale, rows, out=(jnp.float32,) * SCORES))


def _exp2_below(values: Values, peak: Array) -> Values:
    n = len(values)
    text = "".join(f"sub.f32 ${i}, ${n + i}, ${2 * n}; ex2.approx.ftz.f32 ${i}, ${i}; " for i in range(n))
    return list(simt.ptx(text, *values, peak, out=(jnp.float32,) * n, pure=True))


def weigh(scores: Values, before: Softmax) -> tuple[list[Array], Values, Softmax]:
    """The rows' weights in bfloat16 pairs, and what each head's earlier sums are to be multiplied by."""
    weights = list(scores)
    decays = []
    after = Softmax([], [])
    for head, (old_peak, total) in enumerate(zip(*before, strict=True)):
        places = [i for i in range(SCORES) if _is_lower(i) == head]
        mine = [scores[i] for i in places]
        largest = lanes.across(lax.max, reduce(lax.max, mine), 4)
        peak = jnp.where(largest > old_peak + SLACK, largest, old_peak)
        decay, *found = _exp2_below([old_peak, *mine], peak)
        for i, weight in zip(places, found, strict=True):
            weights[i] = weight
        decays.append(decay)
        after.peaks.append(peak)
        after.totals.append(total * decay + reduce(lax.add, found))
    return lanes.pack(weights), decays, after


def mix(sums: Values, decays: Values, weights: Sequence[Array], values: Strip) -> Values:
    """`sums * decays + weights @ values`."""
    n = len(sums)
    upper, lower, *a = mma.names("$", 2 + len(weights), 2 * n)
    addresses = values.chunks(32)
    chunks = mma.names("$", len(addresses), 2 * n + 2 + len(weights))
    b = mma.names("b", 4)
    text = ".reg .b32 b<4>; .reg .pred same; " + "".join(f"mov.b32 ${i}, ${n + i}; " for i in range(n))
    text += f"setp.eq.f32 same, {upper}, 1.0; setp.eq.and.f32 same, {lower}, 1.0, same; "
    text += "vote.sync.all.pred same, same, -1; @same bra.uni scaled; "
    text += "".join(f"mul.f32 ${i}, ${i}, {lower if _is_lower(i) else upper}; " for i in range(n))
    text += "scaled: "
    for row in range(0, ROWS, 16):
        for first in range(0, n, 8):
            text += mma.load_matrices(b, *values.locate(chunks, first // 8, row), transpose=True)
            for half in range(2):
                ours = mma.names("$", 4, first + 4 * half)
                text += mma.multiply(ours, a[row // 4 : row // 4 + 4], b[2 * half : 2 * half + 2])
    return list(simt.ptx(text, *sums, *decays, *weights, *addresses, out=(jnp.float32,) * n))


def store_output(sums: Values, factors: Values, out: Strip) -> None:
    """As bfloat16, to shared memory."""
    addresses = out.chunks(16)
    chunks = mma.names("$", len(addresses), 2 + len(sums))
    text = ".reg .f32 x<2>; .reg .b32 pair; "
    for i in range(0, len(sums), 2):
        lower = _is_lower(i)
        text += "".join(f"mul.f32 x{j}, ${2 + i + j}, ${lower}; " for j in range(2))
        address, offset = out.locate(chunks, i // 4, 8 * lower)
        text += f"cvt.rn.bf16x2.f32 pair, x1, x0; st.shared.b32 [{address}+{offset}], pair; "
    simt.ptx(text, *factors, *sums, *addresses)
