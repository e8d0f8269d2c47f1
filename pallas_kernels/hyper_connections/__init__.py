"""V4's hyper-connections: from the residual streams to a sublayer's input, and back from its result."""

from typing import NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Rounded
from pallas_kernels.fusion import fuses
from pallas_kernels.hyper_connections import gpu, reference
from pallas_kernels.hyper_connections.reference import Mixer, Streams
from pallas_kernels.rows import Norm

__all__ = ["Mixer", "Streams", "enter", "leave"]


class Entry(NamedTuple):
    x: Float[Array, "tokens hidden"]
    rounded: Rounded | None  # `x`, where the kernel could round it on the way.
    post: Float[Array, "tokens streams"]  # How much of the sublayer's result each stream gets.
    carry: Float[Array, "tokens streams streams"]  # How much of each stream goes to each: doubly stochastic.


def enter(
    streams: Streams, mixer: Mixer, rounds: int, norm: Norm, power_of_two: bool | None, *, backend: Backend = "auto"
) -> Entry:
    """`power_of_two` says how `x` will be rounded, if it will be."""
    if fuses("hyper_connections", backend, gpu.obstacle(streams)):
        return Entry(*gpu.enter(streams, mixer, rounds, norm, power_of_two))
    x, post, carry = reference.enter(streams, mixer, rounds)
    return Entry(norm(x), None, post, carry)


def leave(
    streams: Streams, result: Float[Array, "tokens hidden"], entry: Entry, *, backend: Backend = "auto"
) -> Streams:
    """The streams after a sublayer that gave `result`."""
    fused = len(streams) >= gpu.MANY_TOKENS and fuses("hyper_connections", backend, gpu.obstacle(streams))
    return (gpu if fused else reference).leave(streams, result, entry.post, entry.carry)
