"""The definition of hyper-connections, which is also their XLA path."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.common.stacks import StackSlice, read
from pallas_kernels.matmul.product import unrounded_product
from pallas_kernels.routing.sums import ExpertSum, added_up
from pallas_kernels.rows.reference import inverse_rms

type Streams = Float[Array, "tokens streams hidden"]
type Result = Float[Array, "tokens hidden"] | ExpertSum


class Residual(NamedTuple):
    """The streams after a sublayer, not yet added up. The next sublayer does that as it reads them."""

    before: Streams
    result: Result
    post: Float[Array, "tokens streams"]  # How much of the sublayer's result each stream gets.
    carry: Float[Array, "tokens streams streams"]  # How much of each stream goes to each: doubly stochastic.

    @staticmethod
    def of(streams: Streams) -> "Residual":
        tokens, n, _ = streams.shape
        unchanged = jnp.broadcast_to(jnp.eye(n, dtype=jnp.float32), (tokens, n, n))
        return Residual(streams, jnp.zeros_like(streams[:, 0]), jnp.zeros((tokens, n), jnp.float32), unchanged)

    @jax.named_scope("hc_post")
    def streams(self) -> Streams:
        added = self.post[..., None] * added_up(self.result)[:, None]
        # Spelled as a sum, so that it is one fused pass and not a batch of tiny matrix products.
        carried = (self.carry[:, i, :, None] * self.before[:, i, None] for i in range(self.before.shape[1]))
        return sum(carried, added).astype(self.before.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixer:
    """Predicts logits from a token's streams, in float32. Each part of them has its own scale."""

    weight: Float[Array, "logits streams*hidden"] | StackSlice
    base: Float[Array, " logits"] | StackSlice
    scales: Float[Array, " parts"] | StackSlice
    norm_eps: float = field(metadata={"static": True})
    eps: float = field(metadata={"static": True})

    def logits(self, streams: Streams, sizes: tuple[int, ...]) -> list[Array]:
        flat = streams.reshape(len(streams), -1)
        parts = lax.split(unrounded_product(flat, self.weight) * inverse_rms(flat, self.norm_eps), sizes, axis=1)
        bases = lax.split(read(self.base), sizes)
        return [part * scale + base for part, scale, base in zip(parts, read(self.scales), bases, strict=True)]

    def collapse(self, streams: Streams, logits: Float[Array, "tokens streams"]) -> Float[Array, "tokens hidden"]:
        return weighted_sum(streams, jax.nn.sigmoid(logits) + self.eps)


def weighted_sum(streams: Streams, gates: Float[Array, "tokens streams"]) -> Float[Array, "tokens hidden"]:
    return (gates[..., None] * streams).sum(1).astype(streams.dtype)


def sinkhorn(matrices: Float[Array, "tokens n n"], rounds: int, eps: float) -> Float[Array, "tokens n n"]:
    """Divide columns by their sums plus `eps`; then, in each further round, rows and columns again."""

    def normalise(matrices: Array, axis: int) -> Array:
        return matrices / (matrices.sum(axis, keepdims=True) + eps)

    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, 2), 1), normalise(matrices, 1))


def hc_pre(streams: Streams, mixer: Mixer, rounds: int, gates: Array | None) -> tuple[Array, Array, Array, Array]:
    n = streams.shape[1]
    pre, post, carry = mixer.logits(streams, (n, n, n * n))
    carry = sinkhorn(jax.nn.softmax(carry.reshape(-1, n, n)) + mixer.eps, rounds, mixer.eps)
    own = jax.nn.sigmoid(pre) + mixer.eps
    return weighted_sum(streams, own if gates is None else gates), 2 * jax.nn.sigmoid(post), carry, own
