"""The paged back end with a user's selector in place of the indexer's top-k.

A selector may choose any number of entries, so those layers attend under a mask, in XLA, a tile of tokens at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from dsa_jax.attention import pools
from dsa_jax.attention.backend import Layer, LayerLoop
from dsa_jax.attention.paged import PagedAttention
from dsa_jax.attention.selectors import Candidates, Mask, Selector, as_mask
from dsa_jax.distributed import collectives
from dsa_jax.kv_cache.specs import PAGE_SIZE, Cache, Paged, SlidingWindow
from pallas_kernels.common.arrays import contract, pad_to
from pallas_kernels.common.stacks import read
from pallas_kernels.formats import IndexKeys, Stored, as_values, take
from pallas_kernels.rows import Rotate, Rows
from pallas_kernels.scaled_rows import Fp4Keys
from pallas_kernels.sparse_attention.source import Source, sink_logits
from pallas_kernels.two_level import Blocks
from pallas_kernels.two_level.reference import in_blocks

TILE_SCORES = 2**26  # Over all heads.
TILE_TOKENS = 64
LEAST_REACH = 16  # Pages. A step looks no further than `REACH_STEP` times its longest request, or than these.
REACH_STEP = 8

type Bits = UInt8[Array, "tokens entries/8"]  # A packed mask.


@dataclass(eq=False)
class _Indexed:
    """What travels from an indexer to the layers that attend by its selection."""

    keys: Cache[Paged]
    queries: Float[Array, "tokens heads dim"]
    weights: Float[Array, "tokens heads"]
    k: int
    limit: tuple[Array, Blocks] | None = None  # The only blocks that a two-level indexer scores.
    chosen: Bits | None = None  # By the first of those layers.


class _Tile(NamedTuple):
    """Consecutive tokens of one request."""

    request: Int[Array, ""]
    tokens: Int[Array, " n"]  # Places in the batch. Padding has the place after the last.
    positions: Int[Array, " n"]  # -1 pads.
    pages: int  # As many of the request's as are read.

    def of(self, per_token: Array) -> Array:
        return per_token.at[self.tokens].get(mode="fill", fill_value=0)

    def visible(self, ratio: int) -> Mask:
        return jnp.arange(self.pages * PAGE_SIZE // ratio) < (self.positions[:, None] + 1) // ratio


class SelectorAttention(PagedAttention):
    """Its `selections` are packed masks."""

    def __init__(self, selector: Selector, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.selector = selector
        self._previous: _Indexed | None = None

    def run_layers[X](self, loop: LayerLoop, layer_at: Callable[[int, Array | int], Layer], x: X) -> X:
        """Unrolled, so that a selector is given its layer as an int."""
        for repeat in range(loop.repeats):
            self._repeat = jnp.int32(repeat) if loop.repeats > 1 else None
            for number in loop.body:
                self.layer = loop.numbers(number)[repeat]
                x = layer_at(number, repeat)(x, self)
        self._repeat = None
        return x

    def select(self, cache: Cache[Paged], q: Rows, weights: Float[Array, "tokens heads"], k: int) -> Any:
        return _Indexed(cache, _index_vectors(q.encode(cache.kind.format)), weights, k)

    def select_two_level(
        self, cache: Cache[Paged], q: Rows, weights: Array, k: int, blocks: Blocks | None, candidates: Array | None
    ) -> tuple[Any, Array | None]:
        layout = cache.kind.format
        queries = layout.rounded(q.array()) if isinstance(layout, Fp4Keys) else q.array()
        indexed = _Indexed(cache, queries.astype(jnp.float32), weights, k)
        if blocks and candidates is not None:
            indexed.limit = candidates, blocks
        elif blocks:
            _, candidates = super().select_two_level(cache, q, weights, k, blocks, None)
        return indexed, candidates

    def attend(
        self,
        q: Rows,
        *,
        scale: float,
        value_dim: int,
        entries: Cache[Paged] | None = None,
        selection: Any = None,
        window: tuple[Cache[SlidingWindow], Rows] | None = None,
        sink: Any = None,
        out_rope: Rotate | None = None,
    ) -> Rows:
        if selection is None or entries is None:
            return super().attend(
                q, scale=scale, value_dim=value_dim, entries=entries, window=window, sink=sink, out_rope=out_rope
            )
        mixed = self._attend_selected(q.array(), scale, value_dim, entries, selection, window, sink)
        return Rows(mixed, self.backend).then(out_rope)

    def _attend_selected(
        self, q: Array, scale: float, value_dim: int, entries: Cache[Paged], selection: Any, window: Any, sink: Any
    ) -> Array:
        recent = self._window_source(*window) if window else None
        softmax = partial(_softmax, sinks=sink_logits(sink, q.shape[1]), scale=scale, value_dim=value_dim)
        one_tile = partial(self._attend_tile, q, entries, selection, recent, softmax)

        pages = self.batch.page_table.shape[1]
        empty = (
            jnp.zeros((*q.shape[:2], value_dim), q.dtype),
            jnp.zeros((len(q), pages * selection.keys.kind.block_rows // 8), jnp.uint8),
        )
        reaches = [pages]
        while reaches[0] >= LEAST_REACH * REACH_STEP:
            reaches.insert(0, -(-reaches[0] // REACH_STEP))
        scores_each = max(q.shape[1], selection.weights.shape[1]) * entries.kind.block_rows
        branches = [partial(self._over_tiles, one_tile, reach, scores_each * reach) for reach in reaches]
        too_short = jnp.array(reaches[:-1], int) * PAGE_SIZE < self.batch.lengths.max()
        mixed, selection.chosen = lax.switch(too_short.sum(), branches, empty)
        self.selections[self.layer] = selection.chosen
        self._previous = selection
        return mixed

    def _over_tiles(self, one_tile: Callable[[_Tile], tuple], pages: int, scores_each: int, results: tuple) -> tuple:
        batch = self.batch
        most = batch.width if batch.decode else min(TILE_TOKENS, len(self.tokens))
        size = min(most, max(1, TILE_SCORES // scores_each))
        counts = batch.lengths - batch.starts
        tiles = -(-counts // size)

        def body(number: Array, results: tuple) -> tuple:
            request = (tiles.cumsum() <= number).sum()
            within = (number - (tiles.cumsum() - tiles)[request]) * size + jnp.arange(size)
            first = (counts.cumsum() - counts)[request]
            tokens = jnp.where(within < counts[request], first + within, len(self.tokens))
            positions = batch.positions.at[tokens].get(mode="fill", fill_value=-1)
            parts = one_tile(_Tile(request, tokens, positions, pages))
            return tuple(
                whole.at[tokens].set(pad_to(part, whole.shape[1], 1), mode="drop")
                for whole, part in zip(results, parts, strict=True)
            )

        return lax.fori_loop(0, tiles.sum(), body, results)

    def _attend_tile(
        self, q: Array, entries: Cache[Paged], indexed: _Indexed, recent: Source | None, softmax: Callable, tile: _Tile
    ) -> tuple[Array, Bits]:
        pool = entries.kind.pool
        rows = self._read(entries, tile, entries.kind.format.decode)
        window = None
        if recent is not None:
            assert recent.indices is not None
            own = replace(recent, indices=tile.of(read(recent.indices)), lengths=tile.of(recent.lengths))
            window = own.read(jnp.arange(own.slots))

        def over(mask: Mask) -> tuple[Array, Array]:
            if pool > 1:
                mask = pools.token_mask(mask, tile.positions, pool, len(rows))
            return softmax(tile.of(q), rows, mask, window)

        def dense_attention() -> Array:
            own_heads = pools.by_pool(over(visible)[1], pool)
            return collectives.all_reduce(own_heads, "heads") / collectives.parts("heads")

        visible = tile.visible(indexed.keys.kind.ratio)
        selected = _unpacked(indexed, tile)
        if selected is None:
            selected = as_mask(self.selector(self._candidates(indexed, tile, visible, dense_attention)), visible)
        return over(selected)[0], jnp.packbits(selected, axis=1)

    def _candidates(self, indexed: _Indexed, tile: _Tile, visible: Mask, attention: Callable[[], Array]) -> Candidates:
        layout = indexed.keys.kind.format
        decode = _index_vectors if isinstance(layout, IndexKeys) else layout.decode
        keys = self._read(indexed.keys, tile, decode).astype(jnp.float32)
        queries = tile.of(indexed.queries)
        weights = tile.of(indexed.weights)
        scores = (jax.nn.relu(contract("thd,ed->the", queries, keys)) * weights[..., None]).sum(1)
        if indexed.limit:
            candidates, blocks = indexed.limit
            scores = jnp.where(in_blocks(tile.of(candidates), len(keys), blocks), scores, -jnp.inf)
        previous = self._previous
        comparable = previous is not None and previous.keys.kind.ratio == indexed.keys.kind.ratio
        return Candidates(
            layer=self.layer,
            k=indexed.k,
            scores=jnp.where(visible, scores, -jnp.inf),
            visible=visible,
            previous=_unpacked(previous, tile) if previous and comparable else None,
            attention=attention,
            positions=jnp.maximum(tile.positions, 0),
            queries=queries,
            weights=weights,
            keys=keys,
        )

    def _read(self, cache: Cache[Paged], tile: _Tile, decode: Callable[[Stored], Array]) -> Array:
        """The request's entries. Those that no token of the tile sees may hold anything, so they become zeros."""
        size = cache.kind.block_rows
        pages = self._query_pages(cache).table[tile.request, : tile.pages]
        rows = decode(take(self.caches[cache], (pages[:, None] * size + jnp.arange(size)).ravel()))
        return jnp.where(tile.visible(cache.kind.ratio).any(0)[:, None], rows, 0)


def _index_vectors(encoded: Stored) -> Array:
    """Unlike `decode`, it leaves them rotated, as the indexer multiplies them."""
    codes, scales = encoded
    return as_values(codes).astype(jnp.float32) * scales[..., None]


def _unpacked(indexed: _Indexed, tile: _Tile) -> Mask | None:
    if indexed.chosen is None:
        return None
    entries = tile.pages * indexed.keys.kind.block_rows
    return jnp.unpackbits(tile.of(indexed.chosen)[:, : entries // 8], axis=1).astype(bool)


def _softmax(
    q: Array, rows: Array, mask: Mask, window: tuple[Array, Array] | None, sinks: Array, scale: float, value_dim: int
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "tokens rows"]]:
    """The output, and the probabilities of `rows` as the mean over heads. `window` has each token's own rows."""
    scores = [jnp.where(mask[:, None], contract("thd,ed->the", q, rows.astype(q.dtype)) * scale, -jnp.inf)]
    if window is not None:
        recent, real = window[0].astype(q.dtype), window[1]
        scores.append(jnp.where(real[:, None], contract("thd,ted->the", q, recent) * scale, -jnp.inf))
    # Kept finite, the sink also gives a token that reads nothing a zero output.
    scores.append(jnp.broadcast_to(jnp.maximum(sinks, -1e30)[:, None], (*q.shape[:2], 1)))
    probabilities = jax.nn.softmax(jnp.concatenate(scores, axis=2))
    of_rows, of_recent = jnp.split(probabilities[..., :-1], [len(rows)], axis=2)
    mixed = contract("the,ed->thd", of_rows.astype(q.dtype), rows[:, :value_dim].astype(q.dtype))
    if window is not None:
        mixed += contract("the,ted->thd", of_recent.astype(q.dtype), recent[..., :value_dim])
    return mixed.astype(q.dtype), of_rows.mean(1)
