"""Reads the residual streams between layers for a drafter, and leaves the loops over layers as they are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend, LayerLoop
from dsa_jax.layers.stack import Layers
from pallas_kernels.hyper_connections import Streams

type Taps = dict[int, Float[Array, "tokens hidden"]]  # By the number of layers that ran before each.


class HasStreams(Protocol):
    def streams(self) -> Streams: ...


def run_tapped[X: HasStreams](
    layers: Layers,
    x: X,
    state: AttentionBackend,
    depths: Sequence[int],
    loops: Sequence[LayerLoop] | None = None,
) -> tuple[X, Taps]:
    """What `layers(x, state)` gives, and the mean of the streams after each of `depths` layers.

    With `loops` it runs only those, and returns the taps that they pass.
    """
    taps: Taps = {}

    def layer_at(loop: LayerLoop, first: int, repeat: Array | int) -> Callable:
        def tapped(carry: tuple[X, Taps], state: AttentionBackend) -> tuple[X, Taps]:
            x, carried = carry
            x = layers.layer_at(loop, first, repeat)(x, state)
            carried = dict(carried)
            for depth in carried:
                if depth - 1 in loop.numbers(first):
                    is_now = first + repeat * loop.period == depth - 1
                    carried[depth] = _replace_if(is_now, carried[depth], _mean(x.streams()))
            return x, carried

        return tapped

    for loop in layers.loops if loops is None else loops:
        end = loop.first + loop.period * loop.repeats
        if loop.first in depths and loop.first not in taps:
            taps[loop.first] = _mean(x.streams())
        carried = {depth: jnp.zeros_like(x.streams()[:, 0]) for depth in depths if loop.first < depth < end}
        x, carried = state.run_layers(loop, partial(layer_at, loop), (x, carried))
        taps |= carried
        if end in depths:
            taps[end] = _mean(x.streams())
    return x, taps


@jax.named_scope("tap")
def _mean(streams: Streams) -> Float[Array, "tokens hidden"]:
    """Of slices, since XLA joins no reduction with the scatter that takes it."""
    first, *others = jnp.unstack(streams.astype(jnp.float32), axis=1)
    return (sum(others, first) / streams.shape[1]).astype(streams.dtype)


@jax.named_scope("tap")
def _replace_if(wanted: Array | bool, old: Array, new: Array) -> Array:
    """A scatter computes no row that it drops, so other repeats move no bytes. A `cond` would wait for the host."""
    rows = jnp.arange(len(old)) + jnp.where(wanted, 0, len(old))
    return old.at[rows].set(new, mode="drop", indices_are_sorted=True, unique_indices=True)
