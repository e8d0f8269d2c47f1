"""Scores of FP4 keys for tokens that share none: in decode, and within each token's own candidate blocks.

Keys go from global memory to the tensor cores through registers. They are the rows of `mma.sync`, and heads are its
columns. The order of channels within a product is free, so each of four lanes takes the 32 under one scale.
"""

from collections.abc import Callable
from functools import partial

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
BLOCKS_EACH = 4  # For a multiprocessor, which holds two at once.
LEAST_SPLITS = 8  # Beside a chunk, the few tokens that come here must still fill the GPU.
LEAST_GROUPS = 64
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


def _each_token(counts: Ref, group: Array, groups: int, start: Array, score: Callable[[Array], None]) -> None:
    """Those of `group`, `group + groups` and so on that have more than `start` columns. A lane looks at each."""
    tokens = counts.shape[0]
    if groups == tokens:
        return pl.when(start < counts[group])(lambda: score(group))
    token = group + (simt.thread_id() & 31) * groups
    has_work = (token < tokens) & (start < counts[jnp.minimum(token, tokens - 1)])
    (waiting,) = simt.ptx("vote.sync.ballot.b32 $0, $1, -1;", has_work, out=(jnp.int32,))

    def score_one(waiting: Array) -> Array:
        (lane,) = simt.ptx("bfind.u32 $0, $1;", waiting, out=(jnp.int32,), pure=True)
        score(group + lane * groups)
        return waiting ^ (1 << lane)

    lax.while_loop(lambda waiting: waiting != 0, score_one, waiting)


def _score_token(query: Query, counts: Ref, out: Ref, start: Array, stride: int, token: Array) -> None:
    """A warp's columns: `WARP_STEP` of them from `start`, and again every `stride`."""
    count = counts[token]
    lane = simt.thread_id() & 31
    key = lane >> 2
    quarter = lane & 3
    q: Ref = query.q
    weights: Ref = query.weights
    values: Ref = query.keys[0]
    scales: Ref = query.keys[1]
    pages = query.pages
    request = pages.requests[token]
    heads = q.shape[1]

    def find_runs(first: Array) -> Array:
        """Lane i gets the first row of run i. Runs past the end repeat the last."""
        entry = jnp.minimum(first + RUN * (lane & 7), (count - 1) & -RUN)
        if query.blocks and query.candidates is not None:
            size = query.blocks.size
            entry = query.candidates[token, lax.div(entry, size)] * size + lax.rem(entry, size)
        return pages.table[request, lax.div(entry, pages.size)] * pages.size + lax.rem(entry, pages.size)

    def load(runs: Array, run: int) -> list[Array]:
        """Four words of this lane's key, and its scales."""
        row = simt.shuffle(runs, run) + key
        return simt.read(values.at[row], 16 * quarter, 4) + simt.read(scales.at[pl.ds(row, 1)], 0, 1)

    first_runs = find_runs(start)
    next_runs = find_runs(start + stride)
    heads_share: list[Array] = []
    for head in range(0, heads, 8):
        heads_share += simt.read(q.at[token, head + key], 64 * quarter, 16)
        heads_share += [x * 2.0**HEADROOM for x in lanes.load(weights.at[token], head + 2 * quarter, 2)]
    multiply = partial(simt.ptx, _tile_text(heads // 8), out=(jnp.float32,) * 2)

    def step(i: Array, carry: tuple[list, Array]) -> tuple[list, Array]:
        loaded, runs = carry
        first = start + i * stride
        later_runs = find_runs(first + 2 * stride)
        sums = []
        reloaded: list[list[Array]] = []
        for run in range(0, 8, 2):
            tile = loaded[run : run + 2]
            factors = [((words[4] >> 8 * quarter & 255) + 126 - HEADROOM) * 0x00800080 for words in tile]
            sums.append(multiply(*tile[0][:4], *tile[1][:4], *factors, *heads_share))
            reloaded += load(runs, run), load(runs, run + 1)  # For the next step, into the registers just freed.
        target = out.at[token, pl.ds(first + 2 * RUN * quarter + key, 1)]
        for run, total in enumerate(sum_over_heads(sums, lane)):
            simt.store_global(target, total, offset=RUN * run)
        return reloaded, later_runs

    loaded = [load(first_runs, run) for run in range(8)]
    lax.fori_loop(0, lax.div(count - start + stride - 1, stride), step, (loaded, next_runs))


def scores(query: Query, counts: Array, width: int, beside: Array | None = None) -> Array:
    """Of each token's first `counts[t]` columns. They are written into `beside`, if it is given."""
    tokens = len(query.q)
    # Beside a chunk most tokens have no columns, and would not be worth a block each.
    groups = tokens if beside is None else min(tokens, max(pl.cdiv(tokens, 32), LEAST_GROUPS))
    wanted = max(BLOCKS_EACH * multiprocessors() // groups, 1 if beside is None else LEAST_SPLITS)
    splits = min(wanted, width // STEP)

    def two_level_scores(query: Query, counts: Ref, out: Ref) -> None:
        block = lax.axis_index("block")
        start = lax.rem(block, splits) * STEP + (simt.thread_id() >> 5) * WARP_STEP
        score = partial(_score_token, query, counts, out, start, splits * STEP)
        _each_token(counts, lax.div(block, splits), groups, start, score)

    if beside is not None:
        return launch(two_level_scores, query, counts, out_type=[], blocks=groups * splits, in_place=[beside])[0]
    out_type = jax.ShapeDtypeStruct((tokens, width), jnp.float32)
    return launch(two_level_scores, query, counts, out_type=out_type, blocks=groups * splits)
