"""V4's manifold-constrained hyper-connections: several residual streams, mixed around every sublayer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from dsa_jax.config import V4Config
from dsa_jax.layers.linear import Float32Linear
from dsa_jax.layers.norm import inverse_rms
from dsa_jax.layers.params import param
from pallas_kernels.dispatch import Backend
from pallas_kernels.sinkhorn import sinkhorn

type Streams = Float[Array, "tokens streams hidden"]


class StreamMixer(nnx.Module):
    """Predicts mixing logits from a token's streams, in float32. `sizes` splits them; each part has its own scale."""

    def __init__(self, config: V4Config, sizes: tuple[int, ...]) -> None:
        self.config, self.sizes = config, sizes
        self.mix = Float32Linear(config.streams * config.hidden_size, sum(sizes), jnp.float32)
        self.base = param((sum(sizes),), jnp.float32, std=0.5)
        self.scale = param((len(sizes),), jnp.float32, mean=0.5)

    def _logits(self, streams: Streams) -> list[Array]:
        flat = streams.reshape(len(streams), -1)
        parts = lax.split(self.mix(flat) * inverse_rms(flat, self.config.eps), self.sizes, axis=1)
        bases = lax.split(self.base[...], self.sizes)
        return [part * scale + base for part, scale, base in zip(parts, self.scale[...], bases, strict=True)]

    def _collapse(self, streams: Streams, logits: Float[Array, "tokens streams"]) -> Float[Array, "tokens hidden"]:
        return ((jax.nn.sigmoid(logits) + self.config.hc_eps)[..., None] * streams).sum(1).astype(streams.dtype)


class HyperConnection(StreamMixer):
    def __init__(self, config: V4Config) -> None:
        super().__init__(config, (config.streams, config.streams, config.streams**2))

    def __call__(self, streams: Streams, sublayer: Callable[[Array], Array], backend: Backend) -> Streams:
        n, rounds, eps = self.config.streams, self.config.sinkhorn_rounds, self.config.hc_eps
        pre, post, carry = self._logits(streams)
        carry = sinkhorn(jax.nn.softmax(carry.reshape(-1, n, n)) + eps, rounds, eps, backend=backend)
        added = 2 * jax.nn.sigmoid(post)[..., None] * sublayer(self._collapse(streams, pre))[:, None]
        # Spelled as a sum, so that it is one fused pass and not a batch of tiny matrix products.
        mixed = sum((carry[:, i, :, None] * streams[:, i, None] for i in range(n)), added)
        return lax.optimization_barrier(mixed.astype(streams.dtype))  # Or XLA keeps the streams in float32.


class HyperHead(StreamMixer):
    def __init__(self, config: V4Config) -> None:
        super().__init__(config, (config.streams,))

    def __call__(self, streams: Streams) -> Float[Array, "tokens hidden"]:
        return self._collapse(streams, *self._logits(streams))
