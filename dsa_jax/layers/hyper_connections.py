"""V4's manifold-constrained hyper-connections: several residual streams, mixed around every sublayer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.layers.linear import Float32Linear, Input
from dsa_jax.layers.matrix import Matrix
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import param
from pallas_kernels.dispatch import Backend
from pallas_kernels.hyper_connections import Entry, Mixer, Residual, Result, Streams, hc_pre
from pallas_kernels.hyper_connections.reference import weighted_sum
from pallas_kernels.rows import Rows


class StreamConfig(Protocol):
    @property
    def streams(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def eps(self) -> float: ...
    @property
    def hc_eps(self) -> float: ...
    @property
    def sinkhorn_rounds(self) -> int: ...


class StreamMixer(nnx.Module):
    def __init__(self, config: StreamConfig, logits: int, parts: int) -> None:
        self.config = config
        self.mix = Float32Linear(config.streams * config.hidden_size, logits, jnp.float32)
        self.base = param((logits,), jnp.float32, std=0.5)
        self.scale = param((parts,), jnp.float32, mean=0.5)

    def _mixer(self) -> Mixer:
        weight = self.mix.expanded(jnp.float32) if self.mix.quantised else self.mix.weight.get_value()
        return Mixer(weight, self.base.get_value(), self.scale.get_value(), self.config.eps, self.config.hc_eps)


class AroundSublayer(StreamMixer):
    def __init__(self, config: StreamConfig) -> None:
        super().__init__(config, config.streams * (2 + config.streams), 3)

    def _enter(
        self, residual: Residual, gates: Array | None, norm: RmsNorm, reader: Matrix, backend: Backend
    ) -> tuple[Input, Entry]:
        """The sublayer's input comes quantised for `reader`, one of its matrices, where that is free."""
        ue8m0 = reader.method.ue8m0 if reader.method else None
        rounds = self.config.sinkhorn_rounds
        with jax.named_scope("hc_pre"):
            entry = hc_pre(residual, self._mixer(), rounds, norm.step, ue8m0, gates=gates, backend=backend)
        x = Input(Rows(entry.x, backend))
        if entry.rounded and ue8m0 is not None:
            x.quantised[ue8m0] = entry.rounded
        return x, entry


class HyperConnection(AroundSublayer):
    def __call__(
        self, residual: Residual, norm: RmsNorm, sublayer: Callable[[Input], Result], reader: Matrix, backend: Backend
    ) -> Residual:
        x, entry = self._enter(residual, None, norm, reader, backend)
        return entry.after(sublayer(x))


class GatedStreams(NamedTuple):
    """V4.1's residual streams, with their shares in the next sublayer's input."""

    residual: Residual
    gates: Float[Array, "tokens streams"]

    @staticmethod
    def of(embedded: Float[Array, "tokens hidden"], count: int) -> "GatedStreams":
        first_only = jnp.zeros((len(embedded), count), jnp.float32).at[:, 0].set(1)
        return GatedStreams(Residual.of(jnp.repeat(embedded[:, None], count, axis=1)), first_only)

    def streams(self) -> Streams:
        return self.residual.streams()

    def collapsed(self) -> Float[Array, "tokens hidden"]:
        return weighted_sum(self.streams(), self.gates)


class LateHyperConnection(AroundSublayer):
    """V4.1's. The gates that it works out collapse the streams for the sublayer after its own."""

    def __call__(
        self, gated: GatedStreams, norm: RmsNorm, sublayer: Callable[[Input], Result], reader: Matrix, backend: Backend
    ) -> GatedStreams:
        x, entry = self._enter(*gated, norm, reader, backend)
        return GatedStreams(entry.after(sublayer(x)), entry.gates)


class HyperHead(StreamMixer):
    def __init__(self, config: StreamConfig) -> None:
        super().__init__(config, config.streams, 1)

    def __call__(self, streams: Streams) -> Float[Array, "tokens hidden"]:
        mixer = self._mixer()
        return mixer.collapse(streams, *mixer.logits(streams, (self.config.streams,)))
