"""Rotary position embedding, with YaRN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.config import RopeConfig


def frequencies(rope: RopeConfig) -> np.ndarray:
    pair = np.arange(rope.dim // 2)
    plain = rope.theta ** (-2 * pair / rope.dim)
    if (yarn := rope.yarn) is None:
        return plain.astype(np.float32)

    def pair_that_turns(turns: float) -> float:
        return rope.dim / 2 * math.log(yarn.original_length / (2 * math.pi * turns), rope.theta)

    # Pairs that turn often within the original length are kept, slow ones are stretched, and a ramp joins them.
    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), rope.dim - 1)
    stretched = np.clip((pair - low) / (high - low or 1e-3), 0, 1)
    return (plain * (1 - stretched + stretched / yarn.factor)).astype(np.float32)


def rotate(
    x: Float[Array, "tokens ... dim"], positions: Int[Array, " tokens"], rope: RopeConfig, *, first: bool = False
) -> Float[Array, "tokens ... dim"]:
    """Rotate the last `rope.dim` channels, or the first. A negative position undoes a rotation."""
    angles = positions.astype(jnp.float32).reshape(-1, *[1] * (x.ndim - 1)) * frequencies(rope)
    cos, sin = jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain
    start = 0 if first else x.shape[-1] - rope.dim
    part = x[..., start : start + rope.dim]
    axis, pairs = (-1, (-1, 2)) if rope.interleaved else (-2, (2, -1))
    a, b = jnp.unstack(part.reshape(*x.shape[:-1], *pairs), axis=axis)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis).reshape(part.shape)
    # In place, since most channels stay. Without the barrier, XLA overwrites a channel before its partner has read it.
    return lax.dynamic_update_slice_in_dim(x, lax.optimization_barrier(turned.astype(x.dtype)), start, -1)
