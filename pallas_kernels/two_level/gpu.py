"""A two-level selection on a GPU: which kernel scores which tokens, and the choice of blocks."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.arrays import round_up
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import quantise
from pallas_kernels.indexer.gather import Gathered, plan_gather
from pallas_kernels.indexer.gpu import DIM
from pallas_kernels.indexer.selection import SCORE_BYTES
from pallas_kernels.indexer.widths import map_tiles_by_width
from pallas_kernels.scaled_rows import Fp4Keys
from pallas_kernels.topk import top_k
from pallas_kernels.topk.sm80 import FAN, MAX_K, top_k_and_maxima
from pallas_kernels.two_level import sm80_expand, sm80_scores
from pallas_kernels.two_level.query import Blocks, Candidates, Query
from pallas_kernels.two_level.sm80_order import MOST_BLOCKS, list_blocks

type Logits = Callable[..., Array]  # The GPU's kernel for FP8 keys.

STEP = 256  # Columns. No kernel reads or writes more at once.
LEAST_TOKENS = 16  # Of one request in a step, from which it pays to expand its keys.

_token_scores = jax.jit(sm80_scores.scores, static_argnames="width")


def unsupported_reason(query: Query, _: Backend) -> str | None:
    heads = query.q.shape[1]
    if query.format != Fp4Keys(DIM) or query.q.dtype != jnp.bfloat16:
        return f"keys of {query.format} and queries in {query.q.dtype} are not FP4 keys of {DIM} and bfloat16"
    if heads not in (8, 16, 24, 32):
        return f"{heads} heads are not a multiple of 8, up to 32"
    if query.pages.size not in (64, 128, 256):
        return f"pages of {query.pages.size} rows are not of 64, 128 or 256"
    if query.blocks and query.blocks.size not in (8, 16, 32):
        return f"blocks of {query.blocks.size} entries are not of 8, 16 or 32"
    if query.blocks and query.finds_blocks:
        size, kept = query.blocks
        if not 2 <= kept <= MAX_K or query.k > MAX_K:
            return f"k={query.k} is over {MAX_K}, or {kept} kept blocks are not from 2 to {MAX_K}"
        if query.width > size * MOST_BLOCKS:
            return f"a request can have more than {MOST_BLOCKS} blocks"
    return None


def select(logits: Logits, query: Query, backend: Backend) -> tuple[Array, Candidates | None]:
    expanded = _expand_for_chunks(query)

    def choose(width: int, tile: tuple) -> tuple[Array, Candidates | None]:
        some = query.of_tokens(tile)
        scores = _scores(logits, some, expanded, width)
        if not (some.blocks and some.finds_blocks):
            return top_k(scores, some.column_counts(), some.k, backend=backend), None
        columns, maxima = top_k_and_maxima(scores, some.lengths, some.k)
        return columns, _best_blocks(maxima, some.block_counts(), some.blocks, width, backend)

    widest = round_up(query.width, STEP)
    columns, found = map_tiles_by_width(choose, query.per_token(), query.column_counts(), widest, SCORE_BYTES // 4)
    return query.entries(columns), query.candidates if found is None else found


def _best_blocks(maxima: Array, counts: Array, blocks: Blocks, width: int, backend: Backend) -> Candidates:
    """The newest is always kept, so only the others compete."""
    if blocks.size > FAN:
        maxima = maxima.reshape(len(maxima), -1, blocks.size // FAN).max(2)
    older = top_k(maxima, counts - 1, blocks.kept - 1, backend=backend)
    return list_blocks(older, counts, width // blocks.size)


def _expand_for_chunks(query: Query) -> Gathered | None:
    pages = query.pages
    if pages.decode or query.candidates is not None or len(query.q) < LEAST_TOKENS:
        return None
    tokens_of = (pages.requests == jnp.arange(len(pages.table))[:, None]) & (query.lengths > 0)
    in_chunk = tokens_of.sum(1)[pages.requests] >= LEAST_TOKENS
    plan = plan_gather(pages, jnp.where(in_chunk, query.lengths, 0), "contiguous")
    return sm80_expand.expand(query.keys, plan, pages.size, STEP)


def _scores(logits: Logits, query: Query, expanded: Gathered | None, width: int) -> Array:
    counts = query.column_counts()
    if expanded is None:
        return _token_scores(query, counts, width)
    served = expanded.starts[query.pages.requests] >= 0
    q, q_scales = quantise(query.q)  # Exact, as it is for the keys.
    weights = query.weights * q_scales
    lengths = jnp.where(served, counts, 0)
    size = query.pages.size
    in_order = replace(query.pages, table=expanded.starts[:, None] // size + jnp.arange(width // size))
    chunks = logits(q, expanded.keys, expanded.scales, weights, lengths, in_order)
    return _token_scores(query, counts - lengths, width, chunks)
