"""The back end for one whole sequence, with no cache. It is products and masks, so it can be differentiated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from dsa_jax.attention import pools, selectors
from dsa_jax.attention.backend import AttentionBackend, Groups
from dsa_jax.attention.readings import NEVER, Index, Reading, Selected, tiled
from dsa_jax.attention.selectors import Candidates, Mask, Selector
from dsa_jax.kv_cache.specs import Cache, Paged, SlidingWindow
from pallas_kernels.common.arrays import contract, pad_to, round_up
from pallas_kernels.common.stacks import read
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Format, IndexKeys, Plain, hadamard, quantise
from pallas_kernels.rows import Rotate, Rows
from pallas_kernels.two_level import Blocks
from pallas_kernels.two_level.reference import best_blocks, in_blocks

MAX_PAIRS = 2**28  # Of a token and an entry. A layer holds a few arrays of that size.


@dataclass
class Selection:
    """Travels from an indexer to attention. The first layer that reads it applies the selector."""

    index: Any  # An `Index`.
    selected: Selected | None = None
    scores: Any = None


class CacheFreeAttention(AttentionBackend):
    """Tokens from `length` on are padding. They see no entry, so they add nothing to a `Reading`."""

    selection: Any

    def __init__(
        self,
        tokens: Int[Array, " tokens"],
        selector: Selector = selectors.indexer,
        k: ArrayLike | None = None,
        backend: Backend = "reference",
        length: ArrayLike | None = None,
    ) -> None:
        # Padding counts as real, since its experts' rows would otherwise be undefined, and spoil gradients.
        super().__init__(tokens, jnp.arange(len(tokens)), jnp.ones(len(tokens), bool), backend)
        self.selector = selector
        self.k = k
        self.length = len(tokens) if length is None else length
        self.readings: dict[int, Reading] = {}
        self.rows: dict[str, Array] = {}  # By cache.
        self.replayed: Selected | None = None  # For a single layer, what it reads. Then nothing is scored.

    def store(self, cache: Cache[Paged], rows: Rows, groups: Groups | None = None) -> None:
        self.rows[cache.name] = rounded(rows.array(), cache.kind.format)

    def group(self, cache: Cache[SlidingWindow], rows: Rows, ratio: int) -> Groups:
        whole = round_up(len(self.tokens), ratio)  # No token sees an unfinished group.
        last = jnp.arange(ratio - 1, whole, ratio)
        indices = jnp.maximum(last[:, None] + jnp.arange(1 - cache.kind.lookback, 1), -1)
        return Groups(pad_to(rows.array(), whole), indices, last, last)

    def select(self, cache: Cache[Paged], q: Rows, weights: Float[Array, "tokens heads"], k: int) -> Any:
        if self.k is None:
            self.k = k
        if self.replayed is not None:
            return Selection(None, self.replayed)
        return self._score(Index(rounded(q.array(), cache.kind.format), weights, self.rows[cache.name]), cache)

    def _score(self, index: Index, cache: Cache[Paged]) -> Selection:
        return Selection(index, scores=index.scores())

    def select_two_level(
        self, cache: Cache[Paged], q: Rows, weights: Array, k: int, blocks: Blocks | None, candidates: Array | None
    ) -> tuple[Any, Array | None]:
        selection = self.select(cache, q, weights, k)
        if blocks is None or selection.scores is None:
            return selection, None
        counts = self.counts(cache.kind.ratio)
        entries = selection.scores.shape[1]
        if candidates is None:
            seen = jnp.where(jnp.arange(entries) < counts[:, None], lax.stop_gradient(selection.scores), -jnp.inf)
            return selection, best_blocks(seen, counts, blocks)
        selection.scores = jnp.where(in_blocks(candidates, entries, blocks), selection.scores, -jnp.inf)
        return selection, candidates

    def counts(self, ratio: int) -> Int[Array, " tokens"]:
        """How many entries each token sees."""
        return jnp.where(self.positions < self.length, (self.positions + 1) // ratio, 0)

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
        if sink is not None:
            sink = read(sink)
        recent = None
        if window is not None:
            cache, new = window
            recent = rounded(new.array(), cache.kind.format), cache.kind.lookback
        mixed = self._mix(q.array(), recent, entries, selection, sink, scale, value_dim)
        return Rows(mixed, self.backend).then(out_rope)

    def _mix(
        self, q: Array, recent: Any, entries: Cache[Paged] | None, selection: Selection | None, *softmax: Any
    ) -> Array:
        """`recent` is the window's rows and its size, and `softmax` the sink, the scale and the values' width."""
        if entries is None:
            return _attend(q, recent, None, None, *softmax)[0]
        rows = self.rows[entries.name]
        pool = entries.kind.pool
        ratio = entries.kind.ratio * pool
        if len(self.tokens) * len(rows) > MAX_PAIRS:
            most = math.isqrt(MAX_PAIRS * entries.kind.ratio)
            raise ValueError(f"the prompt is too long for a pass with no cache; use at most {most} tokens")
        visible = jnp.arange(-(-len(rows) // pool)) < self.counts(ratio)[:, None]

        def over(mask: Mask) -> tuple[Array, Array]:
            if pool == 1:
                return _attend(q, recent, rows, mask, *softmax)
            mixed, attention = _attend(
                q, recent, rows, pools.token_mask(mask, self.positions, pool, len(rows)), *softmax
            )
            return mixed, jnp.where(mask, pools.by_pool(attention, pool), 0)

        def dense_attention() -> Array:
            return over(visible)[1]

        if selection is None:
            return over(visible)[0]
        if selection.selected is None:
            selection.selected = self._choose(selection, visible, dense_attention)
        mixed, attention = over(selection.selected)
        self.readings[self.layer] = Reading(
            selection.index, selection.selected, attention, selection.scores, visible, dense_attention
        )
        return mixed

    def _choose(self, selection: Selection, visible: Mask, dense_attention: Callable[[], Array]) -> Mask:
        assert self.k is not None
        previous = self.readings[max(self.readings)].selected if self.readings else None
        if previous is not None and previous.shape != visible.shape:  # Its entries were of another size.
            previous = None
        # A later token's score must not reach a selector, or it could move an earlier token's choice.
        scores = jnp.where(visible, selection.scores, -jnp.inf)
        candidates = Candidates(
            self.layer, self.k, scores, visible, previous, dense_attention, self.positions, *selection.index
        )
        return selectors.as_mask(self.selector(candidates), visible)


def _attend(
    q: Array,
    recent: tuple[Array, int] | None,
    rows: Array | None,
    mask: Mask | None,
    sink: Array | None,
    scale: float,
    value_dim: int,
) -> tuple[Array, Array]:
    """The output, and the last source's probabilities. Tokens go in blocks, whose window is two blocks of rows."""
    tokens, heads, _ = q.shape
    size = recent[1] if recent else 1
    sinks = jnp.full((heads, 1), NEVER) if sink is None else sink[:, None]

    def block(q: Array, start: Array, band: Array | None, mask: Array | None) -> tuple[Array, Array]:
        sources = [] if rows is None or mask is None else [(rows, mask)]
        if band is not None:
            place = jnp.arange(-size, size)
            age = jnp.arange(size)[:, None] - place
            sources.insert(0, (band, (age >= 0) & (age < size) & (start + place >= 0)))
        scores = [jnp.where(m[:, None], contract("thd,ed->the", q, keys) * scale, -jnp.inf) for keys, m in sources]
        tops = jnp.stack([s.max(2, keepdims=True) for s in scores])
        top = lax.stop_gradient(tops.max(0).clip(min=sinks))
        weights = [jnp.exp(s - top) for s in scores]
        total = sum((w.sum(2, keepdims=True) for w in weights), jnp.exp(sinks - top))
        parts = (
            contract("the,ed->thd", w.astype(q.dtype), keys[:, :value_dim])
            for w, (keys, _) in zip(weights, sources, strict=True)
        )
        return (sum(parts) / total).astype(q.dtype), (weights[-1] / total).mean(1)

    mixed, probabilities = tiled(
        block,
        size * heads * (2 * size + (0 if rows is None else len(rows))),
        _bands(q, size, 1),
        jnp.arange(0, tokens, size),
        _bands(recent[0], size, 2) if recent else None,
        None if mask is None else _bands(mask, size, 1),
    )
    return lax.collapse(mixed, 0, 2)[:tokens], lax.collapse(probabilities, 0, 2)[:tokens]


def _bands(rows: Array, size: int, spans: int) -> Array:
    """Blocks of `size` rows. With two spans, each follows a copy of the block before it."""
    blocks = pad_to(rows, round_up(len(rows), size)).reshape(-1, size, *rows.shape[1:])
    if spans == 1:
        return blocks
    return jnp.concatenate([jnp.concatenate([jnp.zeros_like(blocks[:1]), blocks[:-1]]), blocks], axis=1)


def rounded(x: Array, format: Format) -> Array:
    """`x` as the engine's cache would hold it. Gradients pass straight through the rounding."""
    if isinstance(format, Plain) or (isinstance(format, IndexKeys) and not format.fp8):
        return x
    # The barriers keep XLA on a GPU from cancelling the rounding against the widening.
    if isinstance(format, IndexKeys):
        exact = hadamard(x)
        values, scales = quantise(lax.stop_gradient(exact))
        rounded = lax.optimization_barrier(values).astype(jnp.float32) * scales[..., None]
    else:
        exact = x
        rounded = format.decode(lax.optimization_barrier(format.encode(lax.stop_gradient(x))))
    return (rounded + (exact - lax.stop_gradient(exact))).astype(x.dtype)
