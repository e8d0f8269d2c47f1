"""V4's hyper-connections: from the residual streams to a sublayer's input, and back from its result."""

from typing import NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import QuantisedActivations
from pallas_kernels.hyper_connections import reference, sm80
from pallas_kernels.hyper_connections.reference import Mixer, Streams
from pallas_kernels.rows import Norm

__all__ = ["Mixer", "Streams", "hc_pre", "hc_post"]

HC_PRE = FusedOp("hyper_connections", Implementation("sm80", sm80.hc_pre, sm80.unsupported_reason))
HC_POST = FusedOp(
    "hyper_connections", Implementation("sm80", sm80.hc_post, sm80.unsupported_reason, when=sm80.hc_post_is_faster)
)


class Entry(NamedTuple):
    x: Float[Array, "tokens hidden"]
    rounded: QuantisedActivations | None  # `x`, where the kernel could round it on the way.
    post: Float[Array, "tokens streams"]  # How much of the sublayer's result each stream gets.
    carry: Float[Array, "tokens streams streams"]  # How much of each stream goes to each: doubly stochastic.
    gates: Float[Array, "tokens streams"] | None = None  # Where others were used, the shares that it worked out.


def hc_pre(
    streams: Streams,
    mixer: Mixer,
    rounds: int,
    norm: Norm,
    ue8m0: bool | None,
    *,
    gates: Array | None = None,
    backend: Backend = "auto",
) -> Entry:
    """`ue8m0` says how `x` will be rounded, if it will be. With `gates`, those are the streams' shares in `x`."""
    if kernel := HC_PRE.kernel(streams, backend=backend):
        return Entry(*kernel(streams, mixer, rounds, norm, ue8m0, gates))
    x, post, carry, own = reference.hc_pre(streams, mixer, rounds, gates)
    return Entry(norm(x), None, post, carry, None if gates is None else own)


def hc_post(
    streams: Streams, result: Float[Array, "tokens hidden"], entry: Entry, *, backend: Backend = "auto"
) -> Streams:
    """The streams after a sublayer that gave `result`."""
    run = HC_POST.kernel(streams, backend=backend) or reference.hc_post
    return run(streams, result, entry.post, entry.carry)
