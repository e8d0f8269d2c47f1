"""Random weights that depend only on a seed and a name, so that adding a layer changes no other."""

import hashlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

HOST_VALUES = 2**20  # Up to here, NumPy is done before XLA has compiled.


def key(seed: int, name: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(f"{seed}/{name}".encode()).digest(), "<u4", count=2)


def normal(key: np.ndarray, spec: jax.ShapeDtypeStruct, mean: float, std: float, place: NamedSharding) -> jax.Array:
    """Nearly normal values. A large array is made on its devices, by one program for each shape."""
    arguments = key, np.float32(mean), np.float32(std), spec.shape, spec.dtype
    if spec.size <= HOST_VALUES:
        return jax.device_put(_values(np, *arguments), place)
    return on_device(*arguments, place)


def hash_table(key: np.ndarray, tokens: int, active: int, experts: int) -> np.ndarray:
    """Distinct experts for each token, dealt from shuffled decks so that all get about the same share."""
    hands = experts // active
    decks = np.random.default_rng(key).permuted(np.tile(np.arange(experts), (-(-tokens // hands), 1)), axis=1)
    return decks[:, : hands * active].reshape(-1, active)[:tokens].astype(np.int32)


@partial(jax.jit, static_argnames=("shape", "dtype", "place"))
def on_device(key: Any, mean: Any, std: Any, shape: tuple[int, ...], dtype: np.dtype, place: NamedSharding) -> Any:
    return jax.lax.with_sharding_constraint(_values(jnp, key, mean, std, shape, dtype), place)


def _values(xp: Any, key: Any, mean: Any, std: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    # Each value is a hash of its coordinates: one fused pass, where `jax.random` would hold all the bits first.
    bits = key[:1]
    for axis, size in enumerate(shape):
        bits = (bits ^ key[1:]) + xp.arange(size, dtype=np.uint32).reshape(-1, *[1] * (len(shape) - axis - 1))
        for multiplier in 0x85EBCA6B, 0xC2B2AE35:
            bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
        bits ^= bits >> 16
    total: Any = sum((bits >> shift) & 0xFF for shift in (0, 8, 16, 24))  # Uniform bytes: mean 510, deviation 147.8.
    return ((total.astype(np.float32) - 510) * (std / np.float32(147.8)) + mean).astype(dtype)
