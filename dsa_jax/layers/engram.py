"""Engram: rows of a large hash table, chosen by a token's last few ids, are gated into the residual streams.

The device hashes, from ids that it keeps like any window. So the host need not know a token, or which drafts were
accepted, before it launches the step that reads them.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from checkpoints_convert.tensors import Tensor
from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.engram import EngramConfig
from dsa_jax.config.model import Config
from dsa_jax.kv_cache.specs import Cache, SlidingWindow
from dsa_jax.layers.linear import Input, Linear
from dsa_jax.layers.params import param
from pallas_kernels.common.stacks import read
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import FP8, Plain, from_e8m0
from pallas_kernels.host_rows import HostTable, read_rows
from pallas_kernels.hyper_connections import Streams
from pallas_kernels.rows import Rows
from pallas_kernels.rows.reference import inverse_rms

SCALE_BLOCK = 32  # Channels of a quantised row under one scale.
RANDOM_PIECE_ROWS = 2**20  # A random table repeats one piece, so that it needs little memory.
LEAST_DOT = 1e-6


class Derived(nnx.Variable):
    """An array that is no tensor of the checkpoint. The loader works it out."""


class Source:
    """What the loader finds in a checkpoint before it compiles, and maps afterwards."""

    tensors: list[Tensor]
    token_keys: np.ndarray


class HostRows(nnx.Module):
    def __init__(self, table: HostTable) -> None:
        self.table = table
        self.addresses = Derived(jax.ShapeDtypeStruct((table.piece_count, 2), jnp.uint32), axes=())

    def __call__(self, rows: Int[Array, "..."], backend: Backend) -> Array:
        return read_rows(self.table, self.addresses.get_value(), rows, backend=backend)


class HostEmbedding(nnx.Module):
    """Rows of floats, or of E4M3 values with E8M0 scales."""

    def __init__(self, values: HostTable, scales: HostTable | None = None) -> None:
        self.values = HostRows(values)
        self.scales = nnx.data(HostRows(scales) if scales else None)

    @staticmethod
    def random(config: EngramConfig, dtype: DTypeLike) -> "HostEmbedding":
        """An abstract one, for weights that no checkpoint describes."""

        def table(width: int, dtype: DTypeLike) -> HostTable:
            return HostTable(config.rows, width, np.dtype(dtype), min(config.rows, RANDOM_PIECE_ROWS))

        scales = table(-(-config.head_dim // SCALE_BLOCK), np.uint8) if dtype == FP8 else None
        return HostEmbedding(table(config.head_dim, dtype), scales)

    @property
    def parts(self) -> list[HostRows]:
        return [self.values, self.scales] if self.scales else [self.values]

    def __call__(self, rows: Int[Array, "..."], backend: Backend) -> Float[Array, "... width"]:
        values = self.values(rows, backend).astype(jnp.float32)
        if self.scales is None:
            return values
        return values * jnp.repeat(from_e8m0(self.scales(rows, backend)), SCALE_BLOCK, -1)[..., : values.shape[-1]]


def table_rows(keys: Int[Array, "tokens longest"], config: EngramConfig) -> Int[Array, "tokens rows"]:
    """`keys` has each token's own first. The hash has 64 bits, and is worked a byte at a time in 32."""
    multipliers = np.array(config.multipliers, "<u8").view(np.uint8).reshape(-1, 8).astype(np.uint32)
    primes = np.array(config.primes, np.uint32)
    carry = jnp.zeros_like(keys, jnp.uint32)
    digits = []
    for place in range(8):
        carry += keys.astype(jnp.uint32) * multipliers[:, place]
        digits.append(_running_xor(carry & 255))
        carry >>= 8
    buckets = jnp.zeros((), jnp.uint32)
    for digit in reversed(digits):
        buckets = (buckets * 256 + digit[..., None]) % primes
    starts = np.cumsum(primes, dtype=np.int32) - primes.ravel().astype(np.int32)
    return buckets.reshape(len(keys), -1).astype(jnp.int32) + starts


def _running_xor(x: UInt32[Array, "tokens longest"]) -> UInt32[Array, "tokens longest-1"]:
    """Of the first two columns, the first three, and so on."""
    columns = jnp.unstack(x, axis=1)
    return jnp.stack([reduce(jnp.bitwise_xor, columns[:n]) for n in range(2, len(columns) + 1)], axis=1)


class Engram(nnx.Module):
    def __init__(self, config: EngramConfig, model: Config, dtype: DTypeLike) -> None:
        self.config = config
        self.eps = model.eps
        self.token_keys = Derived(jax.ShapeDtypeStruct((model.vocab_size,), jnp.int32), axes=())
        self.source = Source()
        self.embed = HostEmbedding.random(config, dtype)
        self.kv = Linear(config.rows_per_token * config.head_dim, (model.streams + 1) * model.hidden_size, dtype)
        self.q_gain = param((model.streams, model.hidden_size), jnp.float32, mean=1.0)
        self.k_gain = param((model.streams, model.hidden_size), jnp.float32, mean=1.0)
        ids = SlidingWindow(len(config.multipliers), Plain(1, np.dtype(np.int32)))
        self.recent_ids = Cache(f"layers.{config.layer}.engram.ids", ids)

    @jax.named_scope("engram")
    def __call__(self, streams: Streams, state: AttentionBackend) -> Streams:
        tokens, count, hidden = streams.shape
        embedded = self.embed(self._rows(state), state.backend).astype(streams.dtype)
        kv = self.kv(Input(Rows(embedded.reshape(tokens, -1), state.backend)))
        keys, value = jnp.split(kv.reshape(tokens, -1, hidden).astype(jnp.float32), [count], axis=1)
        x = streams.astype(jnp.float32)
        gains = read(self.q_gain.get_value()) * read(self.k_gain.get_value())
        dots = (x * gains * keys).sum(2, keepdims=True) * hidden**-0.5
        dots *= inverse_rms(x, self.eps) * inverse_rms(keys, self.eps)
        size = jnp.sqrt(jnp.maximum(jnp.abs(dots), LEAST_DOT))
        gates = jax.nn.sigmoid(jnp.where(dots < 0, -size, size))
        return jax.lax.optimization_barrier((x + gates * value).astype(streams.dtype))

    def _rows(self, state: AttentionBackend) -> Int[Array, "tokens rows"]:
        recent = state.group(self.recent_ids, Rows(state.tokens[:, None], "xla"), 1)
        places = read(recent.indices)[:, ::-1]
        ids = jnp.where(places < 0, self.config.pad_token_id, recent.rows[places, 0])
        return table_rows(self.token_keys.get_value().at[ids].get(mode="clip"), self.config)
