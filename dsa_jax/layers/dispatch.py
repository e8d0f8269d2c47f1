"""Takes tokens to their experts, on whichever devices those are, and brings the results back."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax import collectives
from pallas_kernels.arrays import pad_to, round_up

type Run = Callable[[Array, Array, Array], Array]  # `Experts`, which has this device's.

LEAST_CAPACITY = 32  # Few rows spread unevenly, and cost less to send than a round does.


def capacity(rows: int, devices: int) -> int:
    """The rows that one device sends another in a round: twice an even share."""
    return min(rows, max(LEAST_CAPACITY, 2 * -(-rows // devices)))


def mix(
    run: Run,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens active"],
    weights: Float[Array, "tokens active"],
    experts: int,
) -> Float[Array, "tokens hidden"]:
    """The weighted sum of each token's experts, once added up over a rank's devices.

    Padding chooses `experts`, and its result is undefined.
    """
    x, chosen, weights = (collectives.gather(array, "pooled_tokens") for array in (x, chosen, weights))
    tokens, senders = len(x), collectives.parts("sent_tokens")
    if senders > 1:
        whole = round_up(tokens, senders)
        start = collectives.index("sent_tokens") * (whole // senders)
        x, chosen, weights = (
            lax.dynamic_slice_in_dim(pad_to(array, whole, fill=fill), start, whole // senders)
            for array, fill in ((x, 0), (chosen, experts), (weights, 0))
        )
    out = (_in_rounds if collectives.parts("experts") > 1 else _here)(run, x, chosen, experts)
    mixed = (out * weights[..., None]).sum(1)
    if senders > 1:
        mixed = lax.dynamic_update_slice_in_dim(jnp.zeros_like(mixed, shape=(whole, x.shape[1])), mixed, start, 0)
    return collectives.scatter_total(mixed[:tokens], "pooled_tokens")


def _here(run: Run, x: Array, chosen: Int[Array, "tokens active"], experts: int) -> Float[Array, "tokens active _"]:
    order = jnp.argsort(chosen.ravel())  # Padding sorts after the last expert, so it reads no weights.
    out = run(x, order // chosen.shape[1], jnp.bincount(chosen.ravel(), length=experts))
    return out[_inverse(order).reshape(chosen.shape)]


def _in_rounds(run: Run, x: Array, chosen: Array, experts: int) -> Float[Array, "tokens active hidden"]:
    """Each device has a queue of rows for every other, and a round serves the next `room` of each queue."""
    devices, exchange = collectives.parts("experts"), partial(collectives.exchange, axis="experts")
    held, room = experts // devices, capacity(chosen.size, devices)
    owners = chosen.ravel() // held
    order, counts = jnp.argsort(owners), jnp.bincount(owners, length=devices)
    starts = jnp.cumsum(counts) - counts
    turns = _inverse(order) - starts.at[owners].get(mode="clip")

    def one_round(number: Array | int, out: Array) -> Array:
        served = number * room + jnp.arange(room)
        rows = order.at[(starts[:, None] + served).ravel()].get(mode="clip")
        ids = jnp.where((served < counts[:, None]).ravel(), chosen.ravel()[rows] % held, held)
        results = exchange(_here(run, exchange(x[rows // chosen.shape[1]]), exchange(ids)[:, None], held)[:, 0])
        mine = results.at[owners * room + turns % room].get(mode="clip")
        return jnp.where((turns // room == number)[:, None], mine, out)

    out = jnp.zeros((chosen.size, x.shape[1]), x.dtype)
    if room == chosen.size:
        out = one_round(0, out)
    else:
        out = lax.fori_loop(0, collectives.largest(-(-counts.max() // room), "experts"), one_round, out)
    return out.reshape(*chosen.shape, -1)


def _inverse(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
