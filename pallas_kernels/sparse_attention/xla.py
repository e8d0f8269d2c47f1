"""Sparse attention in tiles of tokens and blocks of rows, with an online softmax that stops at the longest list."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.common.arrays import contract, map_tiles, pad_to, scan_tiles
from pallas_kernels.common.stacks import Weight, read
from pallas_kernels.sparse_attention.source import Source, sink_logits

BLOCK = 512
TILE_VALUES = 2**26


def _tile_tokens(q: Array) -> int:
    return max(TILE_VALUES // (BLOCK * sum(q.shape[1:])), 1)


@partial(jax.jit, static_argnames=("scale", "value_dim"))
def attend(q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int) -> Array:
    return attend_with_lse(q, sources, sink, scale, value_dim)[0]


@partial(jax.jit, static_argnames=("scale", "value_dim"))
def attend_with_lse(
    q: Float[Array, "tokens heads dim"],
    sources: Sequence[Source],
    sink: Weight | None,
    scale: float,
    value_dim: int,
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "tokens heads"]]:
    logits = jnp.maximum(sink_logits(sink, q.shape[1]), -1e30)

    def tile(per_token: tuple[Array, list]) -> tuple[Array, Array]:
        q, fields = per_token

        def add_block(source: Source, block: int, i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            out, peak, total = carry
            rows, real = source.read(i * block + jnp.arange(block))
            scores = jnp.where(real[:, None], contract("thd,tkd->thk", q, rows) * scale, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(2, keepdims=True))
            decay = jnp.exp(peak - new_peak)
            probs = jnp.exp(scores - new_peak)
            mixed = contract("thk,tkd->thd", probs.astype(q.dtype), rows[..., :value_dim])
            return out * decay + mixed, new_peak, total * decay + probs.sum(2, keepdims=True)

        # The sink is a first key, with no value.
        peak = jnp.broadcast_to(logits[:, None], (*q.shape[:2], 1))
        carry = jnp.zeros((*q.shape[:2], value_dim), jnp.float32), peak, jnp.ones_like(peak)
        for source, (indices, lengths, requests) in zip(sources, fields, strict=True):
            pages = source.pages and replace(source.pages, requests=requests)
            block = min(BLOCK, source.slots)
            add = partial(add_block, replace(source, indices=indices, lengths=lengths, pages=pages), block)
            carry = lax.fori_loop(0, -(-jnp.minimum(lengths.max(), source.slots) // block), add, carry)
        out, peak, total = carry
        return (out / total).astype(q.dtype), (peak + jnp.log(total))[..., 0]

    fields = [(read(source.indices), source.lengths, source.pages and source.pages.requests) for source in sources]
    return map_tiles(tile, (q, fields), _tile_tokens(q))


@partial(jax.jit, static_argnames="scale")
def backward(
    q: Float[Array, "tokens heads dim"],
    source: Source,
    lse: Float[Array, "tokens heads"],
    d_out: Float[Array, "tokens heads value_dim"],
    delta: Float[Array, "tokens heads"],
    scale: float,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "rows dim"]]:
    """Each block's probabilities are made again from `lse`."""
    block = min(BLOCK, source.slots)
    value_dim = d_out.shape[2]

    def tile(d_kv: Array, per_token: tuple[Array, ...], is_new: Array) -> tuple[Array, Array]:
        q, lse, d_out, delta, indices, lengths = per_token
        mine = replace(source, indices=indices, lengths=lengths)

        def add_block(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            d_kv, d_q = sums
            slots = i * block + jnp.arange(block)
            rows, real = mine.read(slots)
            probs = jnp.where(real[:, None], jnp.exp(contract("thd,tkd->thk", q, rows) * scale - lse[..., None]), 0)
            d_probs = contract("thd,tkd->thk", d_out, rows[..., :value_dim])
            d_scores = (probs * (d_probs - delta[..., None]) * scale).astype(q.dtype)
            as_values = contract("thk,thd->tkd", probs.astype(q.dtype), d_out)
            d_rows = contract("thk,thd->tkd", d_scores, q) + pad_to(as_values, q.shape[2], axis=2)
            targets = jnp.where(real & is_new[:, None], indices.at[:, slots].get(mode="clip"), len(d_kv))
            return d_kv.at[targets].add(d_rows, mode="drop"), d_q + contract("thk,tkd->thd", d_scores, rows)

        blocks = -(-jnp.minimum(lengths.max(), source.slots) // block)
        d_kv, d_q = lax.fori_loop(0, blocks, add_block, (d_kv, jnp.zeros(q.shape, jnp.float32)))
        return d_kv, d_q.astype(q.dtype)

    per_token = q, lse, d_out, delta, source.indices, source.lengths
    d_kv, d_q = scan_tiles(tile, jnp.zeros(source.rows.shape, jnp.float32), per_token, _tile_tokens(q))
    return d_q, d_kv
