"""A few tokens for each request, on a GPU. A block keeps one head's state in registers, a value channel a thread.

It reads the state once and writes it once, in place, however many tokens it runs.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Stored
from pallas_kernels.kda.inputs import NORM_EPS, Projections, Weights
from pallas_kernels.kda.plan import Steps
from pallas_kernels.kda.pool import Pool

DIM = 128
TAPS = 4
# What a token shares, in bytes: four vectors, each warp's sums of squares, and beta.
Q, K, V, DECAY, Q_SQUARES = (4 * DIM * i for i in range(5))
K_SQUARES = Q_SQUARES + 16
BETA = K_SQUARES + 16
SHARED = BETA + 16


def unsupported_reason(x: Projections, weights: Weights, *_: object) -> str | None:
    if x.q.dtype != jnp.bfloat16:
        return f"the projections are {x.q.dtype}, not bfloat16"
    if (x.q.shape[2], weights.taps) != (DIM, TAPS):
        return f"heads of {x.q.shape[2]} with {weights.taps} taps are not of {DIM} with {TAPS}"
    return None


def _load_column(state: Ref, channel: Array, where: Array) -> Values:
    text = simt.address(DIM)
    for i in range(DIM):
        text += f"mov.b32 ${i}, 0; @${DIM + 2} ld.global.L1::no_allocate.f32 ${i}, [at+{4 * DIM * i}]; "
    return list(simt.ptx(text, state, 4 * channel, where, out=(jnp.float32,) * DIM))


def _store_column(state: Ref, channel: Array, column: Values) -> None:
    stores = "".join(f"st.global.f32 [at+{4 * DIM * i}], ${2 + i}; " for i in range(DIM))
    simt.ptx(simt.address(0) + stores, state, 4 * channel, *column)


def _sweep(column: Values, shared: Array, first: int, second: int, update: str, factor: Array | float = 0.0) -> tuple:
    """Updates each value with the vector at `first`, and sums its products with that at `second`."""
    address = f"${2 * DIM + 1}"
    # Were the loads not volatile, the compiler would keep the keys from one sweep for the next, and spill.
    text = ".reg .f32 a<4>, b<4>, s<4>; " + "".join(f"mov.b32 s{j}, 0; " for j in range(4))
    for i in range(0, DIM, 4):
        for name, vector in ("a", first), ("b", second):
            text += f"ld.volatile.shared.v4.f32 {{{name}0, {name}1, {name}2, {name}3}}, [{address}+{vector + 4 * i}]; "
        for j in range(4):
            new = f"${i + j}"
            text += update.format(new=new, old=f"${DIM + 1 + i + j}", a=f"a{j}", factor=f"${2 * DIM + 2}")
            text += f"fma.rn.f32 s{j}, {new}, b{j}, s{j}; "
    text += f"add.f32 s0, s0, s1; add.f32 s2, s2, s3; add.f32 ${DIM}, s0, s2;"
    *column, total = simt.ptx(text, *column, shared, jnp.float32(factor), out=(jnp.float32,) * (DIM + 1))
    return column, total


def _store_bfloat16(ref: Ref, channel: Array, value: Array, where: Array) -> None:
    text = simt.address(0) + ".reg .b16 half; cvt.rn.bf16.f32 half, $3; @$2 st.global.b16 [at], half;"
    simt.ptx(text, ref, 2 * channel, where, value)


def _inverse_length(address: Array) -> Array:
    return lax.rsqrt(reduce(lax.add, simt.load_shared(address, *[jnp.float32] * 4)) + NORM_EPS)


@jax.jit
def step(x: Projections, weights: Weights, plan: Steps, pool: Pool) -> tuple[Array, Stored]:
    heads = x.q.shape[1]
    ring = pool.arrays[2].shape[1]

    def kda_step(x: Projections, weights: Any, plan: Steps, first_row: Ref, *refs: Ref) -> None:
        states, counts, recent, betas, out, scratch = refs
        request = lax.div(lax.axis_index("block"), heads)
        head = lax.rem(lax.axis_index("block"), heads)
        channel = simt.thread_id()
        slot, first, start, end = (field[request] for field in plan.requests)
        row = first_row[...] + slot * heads + head
        held = jnp.where(start > 0, counts[row], 0)
        commit = plan.commits[request]
        begin = jnp.clip(held, start - plan.most_replayed, start)

        def shared_by(position: Array) -> Array:
            return simt.shared_address(scratch) + (position - begin) * SHARED

        def token_at(position: Array) -> Array:
            return first + jnp.maximum(position - start, 0)

        def read(part: int, position: Array) -> Array:
            old = recent[row, lax.rem(position + ring, ring), part * DIM + channel]
            new = x[part][token_at(position), head, channel]
            return jnp.where(position >= 0, jnp.where(position >= start, new, old).astype(jnp.float32), 0.0)

        def activate(position: Array) -> None:
            is_new = position >= start
            place = lax.rem(position, ring)
            windows = [[read(part, position - back) for back in reversed(range(TAPS))] for part in range(3)]
            raw_decay = read(3, position)
            raw_beta = jnp.where(is_new, x.beta[token_at(position), head], betas[row, place])
            signals = []
            for window, kernel in zip(windows, weights.convolutions, strict=True):
                taps = lanes.load(kernel, (head * DIM + channel) * TAPS, TAPS)
                mixed = reduce(lax.add, map(lax.mul, window, taps))
                signals.append(mixed * lanes.sigmoid(mixed))
            q, k, v = signals
            logit = lanes.exp(weights.log_rate[head]) * (raw_decay + weights.decay_bias[head * DIM + channel])
            decay = jnp.where(position < held, 1.0, lanes.exp(weights.lower_bound * lanes.sigmoid(logit)))
            beta = jnp.where(position < held, 0.0, lanes.sigmoid(raw_beta))

            shared = shared_by(position)
            for vector, value in (Q, q), (K, k), (V, v), (DECAY, decay):
                simt.store_shared(shared + vector + 4 * channel, value)
            for sums, value in (Q_SQUARES, q), (K_SQUARES, k):
                total = lanes.across(lax.add, value * value, WARP)
                simt.store_shared(shared + sums + 4 * (channel >> 5), total, where=channel & 31 == 0)
            simt.store_shared(shared + BETA, beta, where=channel == 0)
            for part, value in enumerate([*(window[-1] for window in windows), raw_decay]):
                _store_bfloat16(recent.at[row, place], part * DIM + channel, value, is_new)
            simt.write(betas.at[row], 4 * place, [raw_beta], is_new & (channel == 0))

        def advance(position: Array, column: Values) -> Values:
            shared = shared_by(position)
            column, recalled = _sweep(column, shared, DECAY, K, "mul.f32 {new}, {old}, {a}; ")
            (v,) = simt.load_shared(shared + V + 4 * channel, jnp.float32)
            (beta,) = simt.load_shared(shared + BETA, jnp.float32)
            k_scale = _inverse_length(shared + K_SQUARES)
            change = beta * (v - recalled * k_scale) * k_scale
            column, result = _sweep(column, shared, K, Q, "fma.rn.f32 {new}, {a}, {factor}, {old}; ", change)
            result *= _inverse_length(shared + Q_SQUARES) * DIM**-0.5
            _store_bfloat16(out.at[token_at(position), head], channel, result, position >= start)
            pl.when((position + 1 == commit) & (commit > held))(lambda: _store_column(states.at[row], channel, column))
            return column

        @pl.when((slot != 0) & (begin < end))
        def _() -> None:
            for line in range(0, DIM * DIM * 4, 128 * DIM):
                simt.prefetch(states.at[row], line + 128 * channel, start > 0)
            pl.loop(begin, end)(activate)
            column = _load_column(states.at[row], channel, held > 0)
            simt.sync_block()
            lax.fori_loop(begin, end, advance, column)
            simt.write(counts.at[pl.ds(row, 1)], 0, [jnp.maximum(commit, held)], channel == 0)

    *updated, out = launch(
        kda_step,
        x,
        weights,
        plan,
        pool.first_row,
        in_place=pool.arrays,
        out_type=[ShapeDtypeStruct(x.q.shape, x.q.dtype)],
        blocks=len(plan.commits) * heads,
        scratch_types=[plgpu.SMEM(((plan.most_replayed + plan.width) * SHARED // 4,), jnp.float32)],
    )
    return out, tuple(updated)
