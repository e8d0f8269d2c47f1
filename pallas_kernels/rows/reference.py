"""What can be done to rows between matmuls. Calling one of these is its definition, and its XLA path."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.common.stacks import StackSlice, read
from pallas_kernels.formats import Format

MASKED = -1e30  # Finite, so that a group of padding pools to zero and not to NaN.


def _static(**options: Any) -> Any:
    return field(metadata={"static": True}, **options)


def inverse_rms(x: Float[Array, "... dim"], eps: float) -> Float[Array, "... 1"]:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + eps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SwiGlu:
    """With no `up`, it is the second half of `gate`."""

    gate: Float[Array, "tokens dim"]
    up: Float[Array, "tokens dim"] | None = None
    limit: float | None = _static(default=None)

    def __call__(self) -> Float[Array, "tokens dim"]:
        gate, up = jnp.split(self.gate, 2, axis=-1) if self.up is None else (self.gate, self.up)
        if self.limit is not None:
            gate = jnp.minimum(gate, self.limit)
            up = jnp.clip(up, -self.limit, self.limit)
        return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """The rows that `Pool` reads: values, then gates with the bias of the token's place in its group."""

    values: Float[Array, "tokens dim"]
    gates: Float[Array, "tokens dim"]
    biases: Float[Array, "ratio dim"] | StackSlice
    positions: Int[Array, " tokens"]

    def __call__(self) -> Float[Array, "tokens 2*dim"]:
        biases = read(self.biases)
        return jnp.concatenate([self.values, self.gates + biases[self.positions % len(biases)]], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pool:
    """Each group's values, weighted by a softmax of its gates for every channel. -1 pads `indices`.

    A row is `spans` vectors of values and then as many of gates. The i-th share of a group's rows give their i-th.
    """

    rows: Float[Array, "rows 2*spans*dim"]
    indices: Int[Array, "groups lookback"] | StackSlice
    spans: int = _static()
    dtype: DTypeLike = _static()

    def __call__(self) -> Float[Array, "groups dim"]:
        indices = read(self.indices)
        rows = self.rows[jnp.maximum(indices, 0)].reshape(*indices.shape, 2, self.spans, -1)
        rows = jnp.concatenate([share[..., i, :] for i, share in enumerate(jnp.split(rows, self.spans, 1))], axis=1)
        real = indices[..., None] >= 0
        weights = jax.nn.softmax(jnp.where(real, rows[:, :, 1], MASKED), axis=1)
        return (jnp.where(real, rows[:, :, 0], 0) * weights).sum(1).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Merge:
    """Attention over all rows, from attention over shares of them and the logarithms of their softmaxes' totals."""

    parts: Float[Array, "parts tokens heads dim"]
    log_totals: Float[Array, "parts tokens padded_heads"]

    def __call__(self) -> Float[Array, "tokens heads dim"]:
        shares = jax.nn.softmax(self.log_totals[..., : self.parts.shape[2], None], axis=0)
        return (self.parts * shares).sum(0).astype(self.parts.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """RMS normalisation, in float32 whatever the rows' type."""

    weight: Float[Array, " dim"] | StackSlice | None
    eps: float = _static()

    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        normal = x * inverse_rms(x, self.eps)
        return (normal if self.weight is None else normal * read(self.weight)).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotate:
    """Applies RoPE to the last channels, or to the first. A pair is two neighbours, or one from each half."""

    cos: Float[Array, "tokens pairs"]
    sin: Float[Array, "tokens pairs"]
    interleaved: bool = _static()
    first: bool = _static()

    def __call__(self, x: Float[Array, "tokens ... dim"]) -> Float[Array, "tokens ... dim"]:
        cos, sin = (part.reshape(len(x), *[1] * (x.ndim - 2), -1) for part in (self.cos, self.sin))
        dim = 2 * cos.shape[-1]
        start = 0 if self.first else x.shape[-1] - dim
        part = x[..., start : start + dim]
        axis, pairs = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        a, b = jnp.unstack(part.reshape(*x.shape[:-1], *pairs), axis=axis)
        rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis).reshape(part.shape).astype(x.dtype)
        # In place, since most channels stay. Without the barrier XLA overwrites a channel before its partner reads it.
        return lax.dynamic_update_slice_in_dim(x, lax.optimization_barrier(rotated), start, -1)


@dataclass(frozen=True)
class Rounding:
    """The rows end as `QuantisedActivations`."""

    ue8m0: bool


type Start = Array | SwiGlu | Gated | Pool | Merge
type Step = Norm | Rotate
type Target = Format | Rounding | None
