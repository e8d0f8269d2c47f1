"""Grouped-query attention, through an op that has one key-value head.

A cached row holds the values of all KV heads and then their keys, once each. A query is as wide as a row, with zeros
outside its own head's key, and keeps only its own head's values of the result.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.model import Config
from dsa_jax.distributed import collectives
from dsa_jax.kv_cache.specs import Cache, Paged
from dsa_jax.layers.indexer import TokenIndexer
from dsa_jax.layers.linear import Input, Linear
from dsa_jax.layers.params import Precision
from dsa_jax.layers.rope import rotation_at_tokens
from pallas_kernels.rows import Rows


class GroupedQueryAttention(nnx.Module):
    def __init__(self, config: Config, kv_heads: int, head_dim: int, layer: int, precision: Precision) -> None:
        hidden = config.hidden_size
        dtype = precision.dtype
        self.rope = config.rope
        self.head_dim = head_dim
        self.group_size = config.heads // kv_heads
        self.q_proj = Linear(hidden, config.heads * head_dim, dtype, ["heads"])
        # Every device of a DP rank holds the whole cache, so these two are not sharded.
        self.k_proj = Linear(hidden, kv_heads * head_dim, dtype)
        self.v_proj = Linear(hidden, kv_heads * head_dim, dtype)
        self.o_proj = Linear(config.heads * head_dim, hidden, dtype, [None, "heads"])
        row = precision.kv_format(2 * kv_heads * head_dim, rope_dim=0, block=head_dim)
        self.kv = Cache(f"layers.{layer}.attention.kv", Paged(1, row))
        self.sparse = config.indexer is not None
        if config.indexer and not config.shared_indexers[layer]:
            self.indexer = TokenIndexer(f"layers.{layer}.attention.indexer", config.indexer, hidden, hidden, precision)

    @jax.named_scope("attention")
    def __call__(self, x: Input, state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        tokens = len(state.tokens)
        by_head = tokens, -1, self.head_dim
        x.feed(self.q_proj, self.k_proj, self.v_proj)
        rope = rotation_at_tokens(state, self.rope)
        q = rope(self.q_proj(x).reshape(by_head))
        k = rope(self.k_proj(x).reshape(by_head))
        v = self.v_proj(x).reshape(by_head)
        state.store(self.kv, Rows(jnp.concatenate([v, k], axis=1).reshape(tokens, -1), state.backend))
        if indexer := getattr(self, "indexer", None):
            state.selection = indexer(x.feed(indexer.q, *indexer.readers), x, state)

        heads = q.shape[1]  # This device's.
        kv_heads = k.shape[1]
        kv_head = (collectives.index("heads") * heads + jnp.arange(heads)) // self.group_size
        is_own_key = kv_heads + kv_head[:, None] == jnp.arange(2 * kv_heads)
        wide_q = jnp.where(is_own_key[..., None], q[:, :, None], 0)
        mixed = state.attend(
            Rows(wide_q.reshape(tokens, heads, -1), state.backend),
            entries=self.kv,
            selection=state.selection if self.sparse else None,
            scale=self.head_dim**-0.5,
            value_dim=kv_heads * self.head_dim,
        )
        values = mixed.array().reshape(tokens, heads, kv_heads, self.head_dim)[:, jnp.arange(heads), kv_head]
        return self.o_proj(Input(Rows(values.reshape(tokens, -1), state.backend)))
