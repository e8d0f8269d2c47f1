"""The back end over paged caches and sliding windows, for one step of one DP rank."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.attention import pools, recurrent
from dsa_jax.attention.backend import AttentionBackend, Groups, Layer, LayerLoop
from dsa_jax.attention.batch import Batch
from dsa_jax.attention.caches import Caches
from dsa_jax.attention.snapshots import ChunkSnapshots
from dsa_jax.kv_cache.specs import Cache, Paged, Recurrent, SlidingWindow
from pallas_kernels import kda
from pallas_kernels.common.paging import Pages
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import IndexKeys, Plain, Stored
from pallas_kernels.indexer import select
from pallas_kernels.indexer.gather import LEAST_TOKENS, IndexerPath, plan_gather
from pallas_kernels.routing.sums import in_form_of
from pallas_kernels.rows import Rotate, Rows, ring
from pallas_kernels.scaled_rows import Fp4Keys, unwrapped
from pallas_kernels.sparse_attention import Source, attend_rows
from pallas_kernels.sparse_attention.unpacking import UNPACK, Unpacking
from pallas_kernels.two_level import Blocks, select_two_level


class PagedAttention(AttentionBackend):
    """Reads `caches` and replaces their arrays as layers write.

    Rows are planned once a step, as if for a pool's first layer. Each layer adds its own offset.
    """

    defers_sums = True

    def __init__(
        self,
        batch: Batch,
        caches: Caches,
        backend: Backend = "auto",
        indexer_path: IndexerPath = "auto",
        snapshots: ChunkSnapshots | None = None,
    ) -> None:
        super().__init__(batch.tokens, jnp.maximum(batch.positions, 0), batch.positions >= 0, backend)
        self.batch = batch
        self.queries = batch  # The tokens that this device selects and attends for.
        self.caches = caches
        self.indexer_path = indexer_path
        self.snapshots = snapshots
        self.selections: dict[int, Array] = {}  # What each layer that attends by top-k has read.
        self._repeat: Array | None = None  # Inside a loop, the running layer's place in its pools.

    def run_layers[X](self, loop: LayerLoop, layer_at: Callable[[int, Array | int], Layer], x: X) -> X:
        if loop.repeats == 1:
            return super().run_layers(loop, layer_at, x)
        updated = [self.caches] + ([self.snapshots.caches] if self.snapshots else [])
        if not loop.selection_width:
            self.selection = None
        elif self.selection is None:
            self.selection = jnp.zeros((len(self.tokens), loop.selection_width), jnp.int32)

        def pack(x: X) -> tuple:
            selection = self.selection if loop.selection_width else None
            return x, selection, [dict(caches.arrays) for caches in updated]

        def unpack(carry: tuple) -> X:
            x, self.selection, arrays = carry
            for caches, own in zip(updated, arrays, strict=True):
                caches.arrays = dict(own)
            return x

        records = self.selections, self.routed_experts

        def body(carry: tuple, _: None) -> tuple[tuple, list[dict[int, Array]]]:
            self._repeat, packed = carry
            x = entered = unpack(packed)
            for self.layer in loop.body:
                x = layer_at(self.layer, self._repeat)(x, self)
            made = [{number: record.pop(number) for number in loop.body if number in record} for record in records]
            return (self._repeat + 1, pack(in_form_of(entered, x))), made

        # The count is fixed, so the host queues every repeat without waiting for any.
        (_, packed), stacked = lax.scan(body, (jnp.int32(0), pack(x)), length=loop.repeats)
        self._repeat = None
        for record, made in zip(records, stacked, strict=True):
            for number, rows in made.items():
                record.update(zip(loop.numbers(number), jnp.unstack(rows), strict=True))
        return unpack(packed)

    def store(self, cache: Cache[Paged], rows: Rows, groups: Groups | None = None) -> None:
        kind = cache.kind

        def plan() -> Array:
            row = self._pages(kind, self.batch).rows(self.positions[:, None] // kind.ratio)[:, 0]
            row = jnp.where(self.real, row, 0)
            return row if groups is None else jnp.where(groups.last_token >= 0, row[groups.last_token], 0)

        write = self._write_rows(cache, self.per_step(("store", kind.ratio), plan))
        self.caches[cache] = rows.put(kind.format, self.caches[cache], write)

    def keep(self, cache: Cache[SlidingWindow], rows: Rows) -> None:
        self._slide(cache, rows, self._window_plan(cache)[1])

    def recur(self, cache: Cache[Recurrent], x: kda.Projections, weights: kda.Weights) -> Array:
        plan = self.per_step("recurrence", lambda: recurrent.plan(self.batch, self.snapshots))
        layer = 0 if self._repeat is None else self._repeat
        return recurrent.run(x, weights, plan, cache, layer, self.caches, self.snapshots, self.backend)

    def group(self, cache: Cache[SlidingWindow], rows: Rows, ratio: int) -> Groups:
        kind = cache.kind
        tokens, positions = self.per_step(("group ends", ratio), lambda: self._group_ends(ratio))
        _, recent = self._window_plan(cache)
        indices = self.per_step(("groups", ratio, kind.lookback, kind.block_rows), lambda: recent[tokens])
        (source,), places = self._slide(cache, rows, indices)
        return Groups(source, places, tokens, positions)

    def select(
        self, cache: Cache[Paged], q: Rows, weights: Float[Array, "tokens heads"], k: int
    ) -> Int[Array, "tokens k"]:
        kind = cache.kind
        assert isinstance(kind.format, IndexKeys)
        codes, weights = q.index_queries(kind.format, weights)
        keys, key_scales = self.caches[cache]
        lengths = self._visible(kind)
        plan = self.per_step(
            ("gather", kind.ratio), lambda: plan_gather(self._pages(kind, self.queries), lengths, self.indexer_path)
        )
        if plan is not None:
            plan = replace(plan, pages=self._layer_pages(plan.pages))
        pages = self._query_pages(cache)
        return select(codes, keys, key_scales, weights, lengths, k, pages=pages, plan=plan, backend=self.backend)

    def select_two_level(
        self, cache: Cache[Paged], q: Rows, weights: Array, k: int, blocks: Blocks | None, candidates: Array | None
    ) -> tuple[Array, Array | None]:
        layout = cache.kind.format
        keys = unwrapped(layout)
        return select_two_level(
            keys.rounded(q.array()) if isinstance(keys, Fp4Keys) else q.array(),
            self.caches[cache],
            layout,
            weights,
            self._visible(cache.kind),
            k,
            pages=replace(self._query_pages(cache), decode=self.batch.decode),
            blocks=blocks,
            candidates=candidates,
            backend=self.backend,
        )

    def attend(
        self,
        q: Rows,
        *,
        scale: float,
        value_dim: int,
        entries: Cache[Paged] | None = None,
        selection: Int[Array, "tokens k"] | None = None,
        window: tuple[Cache[SlidingWindow], Rows] | None = None,
        sink: Any = None,
        out_rope: Rotate | None = None,
    ) -> Rows:
        sources = []
        if window is not None:
            sources.append(self._window_source(*window))
        if selection is not None:
            self.selections[self.layer] = selection
            selection = self._own(selection)
        if entries is not None:
            sources += self._unpacked(entries, self._paged_source(entries, selection))
        return self._attend(q, sources, out_rope, sink, scale=scale, value_dim=value_dim)

    def _paged_source(self, cache: Cache[Paged], selection: Array | None) -> Source:
        kind = cache.kind
        (rows,) = self.caches[cache]
        lengths = self._visible(kind)
        if selection is not None and kind.pool > 1:
            selection, lengths = pools.token_numbers(selection, self.queries.positions, kind.pool)
        return Source(rows, kind.format, selection, lengths, self._query_pages(cache))

    def _unpack(self, kind: Paged | SlidingWindow) -> Callable[..., Array] | None:
        """The kernel that widens quantised rows ahead of attention, if that may pay."""
        if self.batch.decode or len(self.queries.tokens) < LEAST_TOKENS:
            return None
        return UNPACK.kernel(kind.format, backend=self.backend)

    def _unpacked(self, cache: Cache[Paged], source: Source) -> list[Source]:
        kind = cache.kind
        if not (unpack := self._unpack(kind)):
            return [source]
        plan = self.per_step(
            ("unpacking", kind.ratio), lambda: Unpacking.of(self._pages(kind, self.queries), self._visible(kind))
        )
        if plan is None:
            return [source]
        pages = self._layer_pages(plan.pages) if cache.layers > 1 else plan.pages
        return plan.split(source, unpack(source.rows, kind.format, kind.block_rows, pages, plan.used))

    def _attend(self, q: Rows, sources: list[Source], out_rope: Rotate | None, sink: Any, **options: Any) -> Rows:
        return attend_rows(q, sources, out_rope=out_rope, sink=sink, backend=self.backend, **options)

    def _own(self, per_token: Array) -> Array:
        """The rows that belong to `queries`."""
        return per_token

    def _pages(self, kind: Paged, batch: Batch) -> Pages:
        one_token_each = batch.decode and batch.width == 1  # A token and its drafts share their keys, as a chunk does.
        return Pages(batch.page_table, batch.requests, kind.block_rows, one_token_each)

    def _query_pages(self, cache: Cache[Paged]) -> Pages:
        pages = self._pages(cache.kind, self.queries)
        if cache.layers == 1:  # In a loop, that is the pool of a layer before it, which every repeat reads.
            return pages
        return replace(pages, table=self._layer_pages(pages.table))

    def _layer_pages(self, pages: Array) -> Array:
        return pages if self._repeat is None else pages + self._repeat * self.caches.pages

    def _write_rows(self, cache: Cache, rows: Array) -> Array | StackSlice:
        """Padding goes on writing to row 0, which kernels skip."""
        return self._layer_rows(cache, rows, first=1)

    def _layer_rows(self, cache: Cache, planned: Array, first: int = 0) -> Array | StackSlice:
        """The running layer's rows, from those `planned` for the step. Numbers under `first` are padding."""
        if self._repeat is None:
            return planned
        stride = self.caches.layer_rows(cache)

        def in_layer(layer: Array) -> Array:
            return jnp.where(planned < first, planned, planned + layer * stride)

        if not self.batch.decode:
            return in_layer(self._repeat)
        # Made for all layers at once, or each repeat would begin with a launch for each plan.
        key = "every layer's", id(planned), stride, cache.layers  # `planned` is kept too, so its id is not reused.
        _, stack = self.per_step(key, lambda: (planned, jax.vmap(in_layer)(jnp.arange(cache.layers))))
        return StackSlice(stack, self._repeat)

    def _visible(self, kind: Paged) -> Int[Array, " tokens"]:
        return self.per_step(("visible", kind.ratio), lambda: (self.queries.positions + 1) // kind.ratio)

    def _group_ends(self, ratio: int) -> tuple[Array, Array]:
        """The tokens that complete a group, padded with -1, and their positions."""
        batch = self.batch
        count = len(self.tokens)
        ends = self.real & (self.positions % ratio == ratio - 1)
        if ratio == 1 or (batch.decode and batch.width == 1):
            return jnp.where(ends, jnp.arange(count), -1), self.positions
        requests = len(batch.slots)
        most = requests * -(-batch.width // ratio) if batch.decode else count // ratio + requests
        (tokens,) = jnp.nonzero(ends, size=min(count, most), fill_value=-1)
        return tokens, self.positions[tokens]

    def _window_source(self, cache: Cache[SlidingWindow], rows: Rows) -> Source:
        kind = cache.kind
        _, recent = self._window_plan(cache)

        def plan() -> tuple[Array, Array]:
            return self._own(recent), jnp.where(self.queries.positions >= 0, kind.lookback, 0)

        planned, lengths = self.per_step(("window source", kind.lookback, kind.block_rows), plan)
        (source,), indices = self._slide(cache, rows, planned)
        if not (unpack := self._unpack(kind)):
            return Source(source, kind.format, indices, lengths)
        used = self.per_step(("joined rows", kind.block_rows), lambda: self._slide_plan(cache).joined_rows())
        wide = unpack(source, kind.format, 1, used, np.array([len(used)], np.int32))
        return Source(wide, Plain(kind.format.dim, wide.dtype), indices, lengths)

    def _slide(self, cache: Cache[SlidingWindow], rows: Rows, indices: Array) -> tuple[Stored, Array | StackSlice]:
        """Keeps `rows`. Returns an array to read from, and where the planned `indices` are in it."""
        layout = cache.kind.format
        if self.batch.decode:
            write = self._write_rows(cache, self._window_plan(cache)[0])
            self.caches[cache] = rows.put(layout, self.caches[cache], write)
            return self.caches[cache], self._layer_rows(cache, indices)

        layer = 0 if self._repeat is None else self._repeat
        joined, self.caches[cache] = ring.slide(rows, layout, self.caches[cache], layer, self._slide_plan(cache))
        if self.snapshots and cache.kind.in_snapshots:
            self.snapshots.take(cache, layer, self.batch, joined)
        return joined, indices

    def _slide_plan(self, cache: Cache[SlidingWindow]) -> ring.Slide:
        size = cache.kind.block_rows

        def plan() -> ring.Slide:
            used = jnp.isin(jnp.arange(self.caches.slots), self.batch.slots)
            return ring.Slide.of(self._window_plan(cache)[0], jnp.repeat(used, size))

        return self.per_step(("slide", size), plan)

    def _window_plan(self, cache: Cache[SlidingWindow]) -> tuple[Int[Array, " tokens"], Int[Array, "tokens n"]]:
        """Where each token's row goes, and where its last `lookback` rows are; -1 pads."""
        batch = self.batch
        lookback = cache.kind.lookback
        size = cache.kind.block_rows

        def plan() -> tuple[Array, Array]:
            base = batch.slots[batch.requests] * size
            kept = self.real & (batch.positions >= batch.lengths[batch.requests] - size)
            write = jnp.where(kept, base + self.positions % size, 0)

            back = jnp.arange(1 - lookback, 1)
            wanted = batch.positions[:, None] + back
            read = base[:, None] + wanted % size
            if not batch.decode:
                in_chunk = self.caches.layer_rows(cache) + jnp.arange(len(base))[:, None] + back
                read = jnp.where(wanted >= batch.starts[batch.requests][:, None], in_chunk, read)
            return write, jnp.where(wanted >= 0, read, -1)

        return self.per_step(("window", lookback, size), plan)
