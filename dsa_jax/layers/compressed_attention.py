"""V4's attention: a sliding window, plus selected C4 entries or all C128 entries, under one softmax with a sink."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.model import V4Config
from dsa_jax.kv_cache.specs import Cache, Paged, SlidingWindow
from dsa_jax.layers.compressor import Compressor
from dsa_jax.layers.indexer import C4Indexer
from dsa_jax.layers.linear import GroupedLinear, Input, Linear
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision, param
from dsa_jax.layers.rope import rotation_at_tokens
from pallas_kernels.formats import Format
from pallas_kernels.rows import Norm, Rows


class WindowAttention(nnx.Module):
    """The projections and the window, which V4 and V4.1 share."""

    norms_query_heads: ClassVar[bool]

    def __init__(self, config: V4Config, layer: int, precision: Precision, rows: Format) -> None:
        dtype = precision.dtype
        hidden = config.hidden_size
        dim = config.head_dim
        output_rank = config.output_groups * config.output_rank
        self.config = config
        self.ratio = config.ratios[layer]
        self.rope = config.compress_rope if self.ratio else config.rope
        self.q_a_proj = Linear(hidden, config.q_rank, dtype)
        self.q_norm = RmsNorm(config.q_rank, config.eps)
        self.q_b_proj = Linear(config.q_rank, config.heads * dim, dtype, ["heads"])
        self.kv = Linear(hidden, dim, dtype)
        self.kv_norm = RmsNorm(dim, config.eps)
        self.sink = param((config.heads,), jnp.float32, ["heads"], std=1.0)
        self.o_a_proj = GroupedLinear(config.heads * dim // config.output_groups, output_rank, dtype, ["heads"])
        self.o_b_proj = Linear(output_rank, hidden, dtype, [None, "heads"])
        self.window = Cache(f"layers.{layer}.attention.window", SlidingWindow(config.window, rows))

    def window_rows(self, x: Input, state: AttentionBackend) -> Rows:
        return Rows(self.kv(x), state.backend).then(self.kv_norm.step, rotation_at_tokens(state, self.rope))

    def _q_latent(self, x: Input, state: AttentionBackend) -> Input:
        """Makes the products of every matrix that reads `x`, so that they share a launch.

        The result's two readers do not share one, so the indexer can go on while `q_b_proj` runs.
        """
        parts = [getattr(self, name) for name in ("compressor", "indexer") if hasattr(self, name)]
        x.feed(self.q_a_proj, self.kv, *(reader for part in parts for reader in part.readers))
        return Input(Rows(self.q_a_proj(x), state.backend).then(self.q_norm.step))

    def _attend(
        self, x: Input, q_latent: Input, state: AttentionBackend, entries: Cache[Paged] | None, selection: Array | None
    ) -> Float[Array, "tokens hidden"]:
        dim = self.config.head_dim
        backend = state.backend
        tokens = len(state.tokens)
        q = Rows(self.q_b_proj(q_latent).reshape(tokens, -1, dim), backend)
        if self.norms_query_heads:
            q = q.then(Norm(None, self.config.eps))
        mixed = state.attend(
            q.then(rotation_at_tokens(state, self.rope)),
            window=(self.window, self.window_rows(x, state)),
            entries=entries,
            selection=selection,
            sink=self.sink.get_value(),
            scale=dim**-0.5,
            value_dim=dim,
            # Values are the rotated keys, so undoing the query's rotation leaves only relative positions.
            out_rope=rotation_at_tokens(state, self.rope, inverse=True),
        )
        values = Input(Rows(mixed.array().reshape(tokens, -1), backend))
        return self.o_b_proj(self.o_a_proj.feeding(self.o_b_proj, values))


class CompressedAttention(WindowAttention):
    norms_query_heads = True

    def __init__(self, config: V4Config, layer: int, precision: Precision) -> None:
        name = f"layers.{layer}.attention"
        rope = config.compress_rope if config.ratios[layer] else config.rope
        rows = precision.kv_format(config.head_dim, rope.dim, block=64)
        super().__init__(config, layer, precision, rows)
        if self.ratio:
            self.compressor = Compressor(f"{name}.compressor", config, Paged(self.ratio, rows), precision)
        if self.ratio == 4 and not config.shared_indexers[layer]:
            self.indexer = C4Indexer(f"{name}.indexer", config, precision)

    @jax.named_scope("attention")
    def __call__(self, x: Input, state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        q_latent = self._q_latent(x, state)
        if not self.ratio:
            return self._attend(x, q_latent, state, None, None)
        self.compressor(x, state)
        if indexer := getattr(self, "indexer", None):
            state.selection = indexer(x, q_latent, state)
        return self._attend(x, q_latent, state, self.compressor.entries, state.selection if self.ratio == 4 else None)
