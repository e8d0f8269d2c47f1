"""Cases for the indexer, top-k and sparse attention."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels import indexer
from pallas_kernels.checks.case import Case, in_stacks, normal, sample, tolerance_for, wrong_share
from pallas_kernels.common.paging import Pages
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import FP8, Format, IndexKeys, as_values
from pallas_kernels.indexer.gather import IndexerPath, plan_gather
from pallas_kernels.rows import Norm, Rotate, Rows, ring
from pallas_kernels.sparse_attention import Source, attend
from pallas_kernels.sparse_attention.unpacking import UNPACK
from pallas_kernels.topk import top_k

NEAR_TIES = 1e-2  # The share of a selection that rounding in its scores may change.


class Queries(NamedTuple):
    """The last chunk of one request's context, or in decode the last token of each request."""

    tokens: int
    context: int
    decode: bool
    uneven: bool = False  # Then requests differ in length, and the last token is padding.

    def lengths(self, ratio: int) -> np.ndarray:
        """How many entries each token sees, with one for every `ratio` tokens."""
        if not self.decode:
            seen = self.context - np.arange(self.tokens)[::-1]
        elif self.uneven:
            seen = self.context // np.arange(1, self.tokens + 1) - 1
        else:
            seen = np.full(self.tokens, self.context)
        if self.uneven:
            seen[-1] = 0
        return (seen // ratio).astype(np.int32)

    def pages(self, ratio: int, size: int) -> Pages:
        """A pool's pages of `size` rows, shuffled among the requests."""
        requests = self.tokens if self.decode else 1
        each = -(-self.context // (ratio * size))
        table = np.random.default_rng(0).permutation(requests * each).reshape(requests, each)
        owners = np.arange(self.tokens) % requests
        return Pages(_integers(table), _integers(owners), size, self.decode)


class Entries(NamedTuple):
    """A paged cache, with a row for every `ratio` tokens."""

    format: Format
    ratio: int
    page_rows: int


def _integers(values: Any) -> Array:
    return jax.device_put(np.asarray(values, np.int32))


def reference_logits(tokens: np.ndarray, entries: int, *args: Any) -> Array:
    """For some tokens of a `selection_case`, from its arguments."""
    q, keys, scales, weights, _, pages, _ = args
    rows = replace(pages, requests=pages.requests[tokens]).rows(jnp.arange(entries)[None])
    return indexer.reference.index_logits(as_values(q[tokens]), as_values(keys[rows]), scales[rows], weights[tokens])


def selection_case(
    queries: Queries, cache: Entries, heads: int, k: int, path: IndexerPath = "auto", table_width: int = 0
) -> Case:
    """The page table is padded to `table_width`, as the engine's is to its longest context."""
    layout = cache.format
    assert isinstance(layout, IndexKeys)
    rng = np.random.default_rng(0)
    lengths = queries.lengths(cache.ratio)
    pages = queries.pages(cache.ratio, cache.page_rows)
    entries = pages.capacity
    rows = pages.table.size * pages.size
    if table_width:
        pages = replace(pages, table=jnp.pad(pages.table, ((0, 0), (0, table_width - pages.table.shape[1]))))
    dtype = FP8 if layout.fp8 else jnp.float32
    q = normal(0, (queries.tokens, heads, layout.dim), dtype).view(layout.parts[0].dtype)
    keys = normal(1, (rows, layout.dim), dtype).view(layout.parts[0].dtype)
    scales = rng.uniform(0.5, 1.5, rows).astype(np.float32)
    weights = rng.normal(size=(queries.tokens, heads)).astype(np.float32)
    # The plan is built once a step for all layers, so it is not part of the call. The gather is.
    plan = jax.jit(plan_gather, static_argnums=2)(pages, lengths, path)
    checked = sample(queries.tokens)

    def function(*args: Any, backend: Backend) -> Array:
        q, keys, scales, weights, lengths, pages, plan = args
        return indexer.select(q, keys, scales, weights, lengths, k, pages=pages, plan=plan, backend=backend)

    def reference(*args: Any) -> Array:
        return top_k(reference_logits(checked, entries, *args), lengths[checked], k, backend="reference")

    args = jax.device_put((q, keys, scales, weights, lengths, pages, plan))
    moved = q.nbytes + rows * layout.row_bytes + 4 * queries.tokens * k
    flops = 2 * lengths.sum(dtype=np.float64) * heads * layout.dim
    return Case(function, args, NEAR_TIES, wrong_share, reference, checked, moved, fp8_flops=flops)


def top_k_case(queries: Queries, ratio: int, k: int, scores: Array | None = None) -> Case:
    """With no `scores`, they are random."""
    lengths = queries.lengths(ratio)
    if scores is None:
        scores = normal(0, (queries.tokens, queries.context // ratio), jnp.float32)
    checked = sample(queries.tokens)

    def reference(scores: Array, lengths: Array) -> Array:
        return top_k(scores[checked], lengths[checked], k, backend="reference")

    moved = 4 * (lengths.sum(dtype=np.float64) + queries.tokens * k)
    return Case(partial(top_k, k=k), (scores, _integers(lengths)), 0, wrong_share, reference, checked, moved)


def paged_source(queries: Queries, cache: Entries, k: int | None) -> Source:
    """Each token reads `k` entries at random, or with no `k` all that it sees."""
    pages = queries.pages(cache.ratio, cache.page_rows)
    rows = _stored(0, pages.table.size * pages.size, cache.format)
    lengths = queries.lengths(cache.ratio)
    if k is None:
        return Source(rows, cache.format, None, _integers(lengths), pages)
    indices = np.random.default_rng(0).integers(0, pages.capacity, (queries.tokens, k), np.int32)
    return Source(rows, cache.format, _integers(indices), _integers(np.minimum(lengths, k)), pages)


def window_source(queries: Queries, layout: Format, window: int) -> Source:
    """Each token reads the `window` rows up to its own. For the first, some of them are padding."""
    indices = np.arange(queries.tokens)[:, None] + np.arange(window) - 2
    lengths = np.where(queries.lengths(1) > 0, window, 0)
    rows = _stored(3, queries.tokens + window, layout)
    return Source(rows, layout, _integers(np.maximum(indices, -1)), _integers(lengths))


def _stored(seed: int, count: int, layout: Format) -> Array:
    (rows,) = jax.jit(layout.encode)(normal(seed, (count, layout.dim), jnp.bfloat16))
    return rows


def _of_tokens(source: Source, tokens: np.ndarray) -> Source:
    pages = source.pages and replace(source.pages, requests=source.pages.requests[tokens])
    indices = None if source.indices is None else source.indices[tokens]
    return replace(source, indices=indices, lengths=source.lengths[tokens], pages=pages)


def attention_case(
    sources: list[Source], heads: int, value_dim: int, dtype: DTypeLike, *, has_sink: bool, stacked: bool = False
) -> Case:
    tokens = len(sources[0].lengths)
    dim = sources[0].format.dim
    q = normal(1, (tokens, heads, dim), dtype)
    sink = normal(2, (heads,), jnp.float32) if has_sink else None
    checked = sample(tokens)

    def function(q: Array, sources: list[Source], sink: Any, *, backend: Backend) -> Array:
        return attend(q, sources, scale=dim**-0.5, value_dim=value_dim, sink=sink, backend=backend)

    def reference(q: Array, sources: list[Source], sink: Any) -> Array:
        theirs = [_of_tokens(source, checked) for source in sources]
        return function(q[checked].astype(jnp.float32), theirs, sink, backend="reference")

    moved = q.dtype.itemsize * tokens * heads * (dim + value_dim)
    for source in sources:
        moved += min(len(source.rows), tokens * source.slots) * source.format.row_bytes
        moved += 0 if source.indices is None else source.indices.nbytes
    flops = 2.0 * tokens * heads * sum(source.slots for source in sources) * (dim + value_dim)
    args = q, sources, in_stacks(sink) if stacked else sink
    return Case(
        function, args, tolerance_for(dtype), reference=reference, sample=checked, bytes=moved, bf16_flops=flops
    )


def rotated_attention_case(sources: list[Source], heads: int, dtype: DTypeLike, *, normed: bool) -> Case:
    """As V4's layers attend: RoPE on the queries, after any norm, and its inverse on the result."""
    dim = sources[0].format.dim
    plain = attention_case(sources, heads, dim, dtype, has_sink=True, stacked=True)
    angles = np.random.default_rng(0).uniform(0, 7, (len(sources[0].lengths), min(32, dim // 4))).astype(np.float32)
    checked = sample(len(angles))

    def function(q: Array, sources: list[Source], sink: Any, cos: Array, sin: Array, *, backend: Backend) -> Array:
        rope, inverse = (Rotate(cos, sign * sin, interleaved=True, first=False) for sign in (1, -1))
        rows = Rows(q, backend).then(Norm(None, 1e-6) if normed else None, rope)
        return attend(rows, sources, scale=dim**-0.5, value_dim=dim, sink=sink, out_rope=inverse, backend=backend)

    def reference(q: Array, sources: list[Source], sink: Any, cos: Array, sin: Array) -> Array:
        theirs = [_of_tokens(source, checked) for source in sources]
        return function(q[checked].astype(jnp.float32), theirs, sink, cos[checked], sin[checked], backend="reference")

    q, *others = plain.args
    args = q * 3 if normed else q, *others, *jax.device_put((np.cos(angles), np.sin(angles)))
    return replace(plain, function=function, args=args, reference=reference)


def unpack_case(cache: Entries) -> Case:
    """Three of eight pages. The list also has a gap, and goes on past its used part."""
    layout, _, size = cache
    listed = np.array([5, -1, 0, 3, 6])
    defined = np.flatnonzero(np.repeat(listed[:4] >= 0, size))

    def function(pool: Array, pages: Array, used: Array, *, backend: Backend) -> Array:
        if unpack := UNPACK.kernel(layout, backend=backend):
            return unpack(pool, layout, size, pages, used)[defined]
        return layout.decode((pool[(pages[:, None] * size + jnp.arange(size)).ravel()[defined]],))

    args = _stored(0, 8 * size, layout), _integers(listed), _integers([4])
    return Case(function, args, tolerance=0, bytes=len(defined) * (layout.row_bytes + 2 * layout.dim))


def slide_case(tokens: int, layout: Format, dtype: DTypeLike, block: int = 8) -> Case:
    """In the second of two layers, one ring takes the chunk's last rows, one a single row, and two are unused."""
    write = np.zeros(tokens, np.int32)
    kept = min(block, tokens - 1)
    write[-kept:] = 3 * block + (np.arange(kept) + 3) % block
    write[0] = block + 2
    used = np.repeat([False, True, False, True], block)

    def function(x: Array, pool: Array, write: Array, layer: Array, *, backend: Backend) -> list[Array]:
        (joined,), (pool,) = ring.slide(
            Rows(x, backend), layout, (pool,), layer, ring.Slide.of(write, jnp.asarray(used))
        )
        parts = joined[np.flatnonzero(used)], joined[len(used) :], pool[1:]
        return [layout.decode((part,)) for part in parts]

    args = normal(0, (tokens, layout.dim), dtype), _stored(1, 2 * len(used), layout), _integers(write), _integers(1)
    return Case(function, args, tolerance_for(dtype), bytes=args[0].nbytes + tokens * layout.row_bytes)
