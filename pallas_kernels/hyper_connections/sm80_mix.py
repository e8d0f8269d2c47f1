"""`hc_post` for one thread's channels of one token. Reading is apart from mixing, so that loads can start early."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import Values
from pallas_kernels.common.simt import Ref
from pallas_kernels.hyper_connections.reference import Residual
from pallas_kernels.routing.sums import ExpertSum

STREAMS = 4
LOGITS = 24
SUMS = LOGITS + 1  # Of a token. The last is that of its squares.

type Words = list[Array]


class Loaded(NamedTuple):
    before: list[Words]
    result: Words  # Or the shared expert's part of it.
    experts: list[Words]
    weights: Values
    shares: Values  # `post`, and then `carry`.


def weighted(shares: Sequence[Array], rows: Sequence[Sequence[Array]], *, skip_zeros: bool = False) -> Values:
    """The sum of `rows`, each times its share. With `skip_zeros`, a row whose share is zero may hold anything."""
    n = len(rows[0])
    text = ".reg .pred used; " + "".join(f"mov.f32 ${i}, 0f00000000; " for i in range(n))
    for row in range(len(rows)):
        share = n + row
        first = n + len(rows) + n * row
        text += f"setp.neu.f32 used, ${share}, 0f00000000; " * skip_zeros
        text += "".join(f"{'@used ' * skip_zeros}fma.rn.f32 ${i}, ${share}, ${first + i}, ${i}; " for i in range(n))
    return list(simt.ptx(text, *shares, *(x for row in rows for x in row), out=(jnp.float32,) * n, pure=True))


def _by_choice(ref: Ref, token: Array) -> Words:
    active = ref.shape[1]
    width = math.gcd(active, 4)
    return [word for i in range(0, active, width) for word in simt.read(ref, 4 * active * token, width, plus=4 * i)]


def read_places(residual: Residual, token: Array) -> Words:
    """The rows of the token's experts, if the result is their sum."""
    result = residual.result
    if not isinstance(result, ExpertSum):
        return []
    active = result.weights.shape[1]
    return [token * active + i for i in range(active)] if result.places is None else _by_choice(result.places, token)


def read(residual: Residual, token: Array, places: Words, first: Array, width: int) -> Loaded:
    def channels(row: Ref) -> Words:
        return simt.read(row, 2 * first, width // 2, once=True)

    before = [channels(residual.before.at[token, i]) for i in range(STREAMS)]
    shares = lanes.load(residual.post, STREAMS * token, STREAMS)
    shares += lanes.load(residual.carry, STREAMS**2 * token, STREAMS**2)
    result: Ref = residual.result
    if not isinstance(residual.result, ExpertSum):
        return Loaded(before, channels(result.at[token]), [], [], shares)
    shared = channels(result.shared.at[token])
    weights = list(map(lanes.as_float, _by_choice(result.weights, token)))
    experts = [channels(result.rows.at[jnp.clip(place, 0, result.rows.shape[0] - 1)]) for place in places]
    return Loaded(before, shared, experts, weights, shares)


def mix(loaded: Loaded) -> list[Words]:
    """The new streams."""
    result = lanes.unpack(loaded.result)
    if loaded.experts:
        routed = weighted(loaded.weights, list(map(lanes.unpack, loaded.experts)), skip_zeros=True)
        result = lanes.to_bfloat16([a + b for a, b in zip(routed, result, strict=True)])
    rows = [result, *map(lanes.unpack, loaded.before)]
    return [lanes.pack(weighted(loaded.shares[i::STREAMS], rows)) for i in range(STREAMS)]
