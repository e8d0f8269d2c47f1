"""Scores of FP4 keys for tokens that share none: in decode, and within each token's own candidate blocks.

Keys go from global memory to the tensor cores through registers. They are the rows of `mma.sync`, and heads are its
columns. The order of channels within a product is free, so each of four lanes takes the 32 under one scale.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import fp4, lanes, mma, simt
from pallas_kernels.common.instructions import mul_bf16x2
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.indexer.sm80_sums import dots_text, fold_text, sum_over_heads
from pallas_kernels.two_level.query import Query

RUN = 8  # Columns that are neighbouring rows of the pool.
WARP_STEP = 8 * RUN
STEP = 4 * WARP_STEP
BLOCKS_EACH = 12  # For a multiprocessor, which holds three at once.
LEAST_SPLITS = 8  # Beside a chunk, the few tokens that come here must still fill the GPU.
HEADROOM = 32  # Keys are multiplied as 2^-32 of their values, so that a scale times 2^126 does not overflow.


def _tile_text(head_tiles: int) -> str:
    """Two outputs; two keys' four words, their two scales, then each head tile's 16 query words and two weights."""
    text = ".reg .b32 a<4>, b<4>; "
    for word in range(4):
        for key, name in enumerate("ab"):
            pairs = [f"{name}{i}" for i in range(4)]
            text += fp4.widened(f"${2 + 4 * key + word}", pairs)
            text += "".join(mul_bf16x2(x, x, f"${10 + key}") for x in pairs)
        for i in 0, 2:
            queries = [mma.names("$", 2, 12 + 18 * tile + 4 * word + i) for tile in range(head_tiles)]
            text += dots_text(
                [f"a{i}", f"b{i}", f"a{i + 1}", f"b{i + 1}"], queries, jnp.bfloat16, is_first=word == i == 0
            )
    return text + fold_text([f"${28 + 18 * tile + i}" for tile in range(head_tiles) for i in (0, 1)])


def scores(query: Query, counts: Array, width: int, beside: Array | None = None) -> Array:
    """Of each token's first `counts[t]` columns. They are written into `beside`, if it is given."""
    tokens, heads, _ = query.q.shape
    wanted = max(pl.cdiv(BLOCKS_EACH * multiprocessors(), tokens), 1 if beside is None else LEAST_SPLITS)
    splits = min(wanted, width // STEP)

    def two_level_scores(query: Query, counts: Ref, out: Ref) -> None:
        token = lax.div(lax.axis_index("block"), splits)
        count = counts[token]
        thread = simt.thread_id()
        lane = thread & 31
        key = lane >> 2
        quarter = lane & 3
        start = lax.rem(lax.axis_index("block"), splits) * STEP + (thread >> 5) * WARP_STEP
        values: Ref = query.keys[0]
        scales: Ref = query.keys[1]
        pages = query.pages

        def find_runs(first: Array) -> Array:
            """Lane i gets the first row of run i. Runs past the end repeat the last."""
            entry = jnp.minimum(first + RUN * (lane & 7), (count - 1) & -RUN)
            if query.blocks and query.candidates is not None:
                size = query.blocks.size
                entry = query.candidates[token, lax.div(entry, size)] * size + lax.rem(entry, size)
            page = pages.table[pages.requests[token], lax.div(entry, pages.size)]
            return page * pages.size + lax.rem(entry, pages.size)

        @pl.when(start < count)
        def _() -> None:
            q: Ref = query.q
            weights: Ref = query.weights
            heads_share: list[Array] = []
            for head in range(0, heads, 8):
                heads_share += simt.read(q.at[token, head + key], 64 * quarter, 16)
                heads_share += [x * 2.0**HEADROOM for x in lanes.load(weights.at[token], head + 2 * quarter, 2)]

            def step(i: Array, runs: Array) -> Array:
                first = start + i * splits * STEP
                rows = [simt.shuffle(runs, run) + key for run in range(8)]
                words = [simt.read(values.at[row], 16 * quarter, 4) for row in rows]
                exponents = [simt.read(scales.at[pl.ds(row, 1)], 0, 1)[0] for row in rows]
                later = find_runs(first + splits * STEP)
                factors = [((word >> 8 * quarter & 255) + 126 - HEADROOM) * 0x00800080 for word in exponents]
                text = _tile_text(heads // 8)
                sums = [
                    simt.ptx(text, *words[r], *words[r + 1], *factors[r : r + 2], *heads_share, out=(jnp.float32,) * 2)
                    for r in range(0, 8, 2)
                ]
                totals = sum_over_heads(sums, lane)
                target = out.at[token, pl.ds(first + 2 * RUN * quarter + key, 1)]
                for run, total in enumerate(totals):
                    simt.store_global(target, total, offset=RUN * run)
                return later

            lax.fori_loop(0, lax.div(count - start + splits * STEP - 1, splits * STEP), step, find_runs(start))

    if beside is not None:
        return launch(two_level_scores, query, counts, out_type=[], blocks=tokens * splits, in_place=[beside])[0]
    out_type = jax.ShapeDtypeStruct((tokens, width), jnp.float32)
    return launch(two_level_scores, query, counts, out_type=out_type, blocks=tokens * splits)
