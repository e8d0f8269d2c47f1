"""Scores and top-k in one pass over spans of columns, so that time and memory do not follow the page table's width."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.arrays import contract, map_tiles, round_up
from pallas_kernels.formats import take
from pallas_kernels.topk.xla import merge_blocks
from pallas_kernels.two_level.query import Candidates, Query, in_rising_order

TILE_VALUES = 2**26
LEAST_SPAN = 512


def _scores(query: Query, start: Array, span: int) -> Array:
    entries = query.entries(start + jnp.arange(span)[None])
    requests = query.pages.requests

    def score(requests: Array) -> Array:
        keys = query.format.decode(take(query.keys, replace(query.pages, requests=requests).rows(entries)))
        dots = contract("thd,sd->ths", query.q, keys[0]) if len(keys) == 1 else contract("thd,tsd->ths", query.q, keys)
        return (jax.nn.relu(dots) * query.weights[..., None]).sum(1)

    if query.candidates is not None or query.pages.decode:
        return score(requests)
    # Inside a prefill chunk the whole tile reads the same keys.
    one_request = ((requests == requests[0]) | (query.lengths == 0)).all()
    return lax.cond(one_request, lambda: score(requests[:1]), lambda: score(requests))


def _span(query: Query) -> int:
    """Columns that are scored at once. They hold enough entries or blocks for a whole result."""
    if query.blocks and query.finds_blocks:
        size, kept = query.blocks
        return round_up(min(max(LEAST_SPAN, size * kept), query.width), size)
    return min(max(LEAST_SPAN, 2 * query.k), query.width)


def _choose(query: Query) -> tuple[Array, Array | None]:
    """Each token's best columns and, if the query finds blocks, its best blocks."""
    span = _span(query)
    columns = merge_blocks(lambda start: _scores(query, start, span), span, query.column_counts(), query.k)
    if not (query.blocks and query.finds_blocks):
        return columns, None
    size, kept = query.blocks
    counts = query.block_counts()

    def maxima(first: Array) -> Array:
        best = _scores(query, first * size, span).reshape(len(counts), -1, size).max(2)
        return jnp.where(first + jnp.arange(span // size) == counts[:, None] - 1, jnp.inf, best)

    return columns, merge_blocks(maxima, span // size, counts, kept)


@jax.jit
def _select(query: Query) -> tuple[Array, Candidates | None]:
    most = TILE_VALUES // (_span(query) * sum(query.q.shape[1:]))
    columns, blocks = map_tiles(lambda tile: _choose(query.of_tokens(tile)), query.per_token(), most)
    return query.entries(columns), query.candidates if blocks is None else in_rising_order(blocks)


def select(query: Query, *_: object) -> tuple[Array, Candidates | None]:
    return _select(query)
