"""Kimi delta attention, from a layer's projections to its heads' outputs, with each request's state in a pool.

A state cannot be rewound. So it takes in no token that may yet be rejected: such a token waits in a ring of recent
inputs, and the next step replays it if it was kept.
"""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Stored
from pallas_kernels.kda import history, reference, sm80_chunks, sm80_step, xla
from pallas_kernels.kda.inputs import Projections, Weights
from pallas_kernels.kda.plan import Plan, Requests, plan_step
from pallas_kernels.kda.pool import HeadState, Pool
from pallas_kernels.kda.xla import whole_sequence

__all__ = ["HeadState", "Plan", "Pool", "Projections", "Requests", "Weights", "kda", "plan_step", "whole_sequence"]

STEP = Op(
    "kda_step",
    Implementation("sm80", sm80_step.step, sm80_step.unsupported_reason),
    Implementation("xla", xla.step),
    Implementation("reference", xla.step),  # It already takes one token at a time.
)
CHUNKS = Op(
    "kda_chunks",
    Implementation("sm80", sm80_chunks.run_chunks, sm80_step.unsupported_reason),
    Implementation("xla", xla.run_chunks),
    Implementation("reference", partial(xla.run_chunks, advance=reference.recur)),
)


def kda(
    x: Projections,
    weights: Weights,
    plan: Plan,
    pool: Pool,
    snapshots: Pool | None = None,
    *,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens heads dim"], Stored, Stored | None]:
    """The outputs, and the arrays of both pools. A token of no request gets anything."""
    out, arrays = STEP(x, weights, plan.steps, pool, backend=backend)
    if plan.chunks is None:
        return out, arrays, snapshots.arrays if snapshots else None
    pool = replace(pool, arrays=arrays)
    chunked, states, saved = CHUNKS(x, weights, plan.chunks, pool, snapshots, backend=backend)
    out = jnp.where(plan.chunks.covers[:, None, None], chunked, out)
    return out, *history.keep(x, plan.chunks, pool.with_states(states), snapshots and snapshots.with_states(saved))
