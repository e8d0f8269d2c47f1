"""V4's hyper-connections: from one sublayer's result, through the residual streams, to the next one's input."""

from typing import NamedTuple

from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import QuantisedActivations
from pallas_kernels.hyper_connections import reference, sm80
from pallas_kernels.hyper_connections.reference import Mixer, Residual, Result, Streams
from pallas_kernels.rows import Norm

__all__ = ["Mixer", "Residual", "Result", "Streams", "hc_pre"]

HC_PRE = FusedOp("hyper_connections", Implementation("sm80", sm80.hc_pre, sm80.unsupported_reason))


class Entry(NamedTuple):
    streams: Streams
    x: Float[Array, "tokens hidden"]
    rounded: QuantisedActivations | None  # `x`, where the kernel could round it on the way.
    post: Float[Array, "tokens streams"]
    carry: Float[Array, "tokens streams streams"]
    gates: Float[Array, "tokens streams"]  # The streams' shares in `x`, unless others were given.

    def after(self, result: Result) -> Residual:
        return Residual(self.streams, result, self.post, self.carry)


def hc_pre(
    residual: Residual,
    mixer: Mixer,
    rounds: int,
    norm: Norm,
    ue8m0: bool | None,
    *,
    gates: Array | None = None,
    backend: Backend = "auto",
) -> Entry:
    """`ue8m0` says how `x` will be rounded, if it will be. With `gates`, those are the streams' shares in `x`."""
    if kernel := HC_PRE.kernel(residual.before, backend=backend):
        return Entry(*kernel(residual, mixer, rounds, norm, ue8m0, gates))
    streams = lax.optimization_barrier(residual.streams())  # Or XLA keeps the streams in float32.
    x, post, carry, own = reference.hc_pre(streams, mixer, rounds, gates)
    return Entry(streams, norm(x), None, post, carry, own)
