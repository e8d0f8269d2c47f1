"""V4's compressor: pools each group of tokens into one cached entry, with a softmax gate for every channel."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.cache import Cache, Paged, Ring
from dsa_jax.config import V4Config
from dsa_jax.layers.linear import Float32Linear
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision, param
from dsa_jax.layers.rope import rotate
from dsa_jax.state import State
from pallas_kernels.formats import Plain


class Compressor(nnx.Module):
    def __init__(self, name: str, config: V4Config, entries: Paged, precision: Precision) -> None:
        ratio, dim = entries.ratio, entries.format.dim
        self.overlap = ratio == 4  # A C4 entry also pools the group before its own.
        spans = 2 if self.overlap else 1
        self.kv = Float32Linear(config.hidden_size, spans * dim, precision.dtype)
        self.gate = Float32Linear(config.hidden_size, spans * dim, precision.dtype)
        self.position_bias = param((ratio, spans * dim), jnp.float32, std=0.5)
        self.norm = RmsNorm(dim, config.eps)
        self.rope = config.compress_rope
        self.entries = Cache(f"{name}.entries", entries)
        rows = Plain(2 * spans * dim, jnp.dtype("float32"))
        self.pending = Cache(f"{name}.pending", Ring(spans * ratio, rows, spans_pages=self.overlap))

    def __call__(self, x: Float[Array, "tokens hidden"], state: State) -> None:
        """Store an entry for every group that this step completes."""
        ratio, dim = self.entries.kind.ratio, self.entries.kind.format.dim
        gate = self.gate(x) + self.position_bias[...][state.positions % ratio]
        groups = state.group(self.pending, jnp.concatenate([self.kv(x), gate], axis=-1), ratio)
        kv, gate = jnp.split(groups.rows, 2, axis=-1)
        position = groups.last_position + 1 - ratio
        if self.overlap:
            # A token's first `dim` channels feed the next entry, and the rest its own.
            earlier_gate = jnp.where(position[:, None, None] > 0, gate[:, :ratio, :dim], -jnp.inf)
            gate = jnp.concatenate([earlier_gate, gate[:, ratio:, dim:]], axis=1)
            kv = jnp.concatenate([kv[:, :ratio, :dim], kv[:, ratio:, dim:]], axis=1)
        pooled = (kv * jax.nn.softmax(gate, axis=1)).sum(1).astype(x.dtype)
        state.store(self.entries, rotate(self.norm(pooled), position, self.rope), groups.last_token)
