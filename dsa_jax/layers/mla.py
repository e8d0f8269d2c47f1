"""Multi-head latent attention with absorbed weights: V3.1 over all tokens, V3.2 and GLM-5 over a selection."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.model import MlaConfig
from dsa_jax.kv_cache.specs import Cache, Paged
from dsa_jax.layers.indexer import PooledIndexer, TokenIndexer
from dsa_jax.layers.linear import AbsorbedLinear, Input, Linear
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision
from dsa_jax.layers.rope import rotation_at_tokens
from pallas_kernels.common.arrays import contract
from pallas_kernels.rows import Rows


class Mla(nnx.Module):
    def __init__(self, config: MlaConfig, layer: int, precision: Precision) -> None:
        name = f"layers.{layer}.attention"
        dtype = precision.dtype
        hidden = config.hidden_size
        heads = config.heads
        q_rank = config.q_rank or hidden
        row = config.kv_rank + config.rope.dim
        self.config = config
        if config.q_rank:
            self.q_a_proj = Linear(hidden, q_rank, dtype)
            self.q_norm = RmsNorm(q_rank, config.eps)
        self.q_b_proj = Linear(q_rank, heads * (config.nope_dim + config.rope.dim), dtype, ["heads"])
        self.kv_a_proj = Linear(hidden, row, dtype)
        self.kv_norm = RmsNorm(config.kv_rank, config.eps)
        self.kv_b_proj = AbsorbedLinear(config.kv_rank, heads * (config.nope_dim + config.value_dim), dtype, ["heads"])
        self.out = Linear(heads * config.value_dim, hidden, dtype, [None, "heads"])
        rows = precision.kv_format(row, config.rope.dim, block=128)
        pool = config.index_ratio
        self.latents = Cache(f"{name}.latents", Paged(1, rows, pool))
        if config.indexer and not config.shared_indexers[layer]:
            sizes = f"{name}.indexer", config.indexer, hidden, q_rank, precision
            self.indexer = TokenIndexer(*sizes) if pool == 1 else PooledIndexer(*sizes, pool)

    @jax.named_scope("attention")
    def __call__(self, x: Input, state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        config = self.config
        backend = state.backend
        tokens = len(state.tokens)
        indexer = getattr(self, "indexer", None)
        readers = [self.kv_a_proj, self.q_a_proj if config.q_rank else self.q_b_proj]
        if indexer:
            readers += indexer.readers
        x.feed(*readers)

        def with_rope(plain: Array, rotary: Array) -> Array:
            if not config.rope.dim:
                return plain
            return jnp.concatenate([plain, rotation_at_tokens(state, config.rope)(rotary)], axis=-1)

        latent, k_rope = jnp.split(self.kv_a_proj(x), [config.kv_rank], axis=-1)
        state.store(self.latents, Rows(with_rope(self.kv_norm(latent), k_rope), backend))

        q_latent = Input(Rows(self.q_a_proj(x), backend).then(self.q_norm.step)) if config.q_rank else x
        if indexer:
            q_latent.feed(self.q_b_proj, indexer.q)
            state.selection = indexer(x, q_latent, state)
        q = self.q_b_proj(q_latent).reshape(tokens, -1, config.nope_dim + config.rope.dim)
        q_nope, q_rope = jnp.split(q, [config.nope_dim], axis=-1)
        # Keys and values are never expanded: their projections move onto the query and the output.
        by_head = self.kv_b_proj.expanded(x.dtype).reshape(q.shape[1], -1, config.kv_rank)
        k_up, v_up = jnp.split(by_head, [config.nope_dim], axis=1)
        q_absorbed = contract("thn,hnc->thc", q_nope, k_up, x.dtype)

        mixed = state.attend(
            Rows(with_rope(q_absorbed, q_rope), backend),
            entries=self.latents,
            selection=state.selection if config.indexer else None,
            scale=config.softmax_scale,
            value_dim=config.kv_rank,
        )
        values = contract("thc,hvc->thv", mixed.array(), v_up, x.dtype)
        return self.out(Input(Rows(values.reshape(tokens, -1), backend)))
