"""Three launches: the new streams with their logits' sums, the sublayer's input, and the shares for the next time.

Sinkhorn's rounds are a long chain that only the next sublayer waits for, so they have the third launch to themselves.
For a few tokens, clusters make one launch of the first two.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP, Lanes
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import BLOCK, FP8, QuantisedActivations
from pallas_kernels.hyper_connections import sm80_cluster
from pallas_kernels.hyper_connections.reference import Mixer, Residual
from pallas_kernels.hyper_connections.sm80_mix import LOGITS, STREAMS, SUMS, weighted
from pallas_kernels.hyper_connections.sm80_post import WIDTH, post_and_project
from pallas_kernels.rows import Norm


def unsupported_reason(streams: Array) -> str | None:
    _, n, hidden = streams.shape
    if (n, streams.dtype) != (STREAMS, jnp.bfloat16) or hidden % (WIDTH * WARPGROUP) or hidden > 8192:
        return f"{n} streams of {hidden} {streams.dtype} are not 4, of a multiple of 1024 up to 8192, in bfloat16"
    return None


@partial(jax.jit, static_argnames=("rounds", "ue8m0"))
def hc_pre(
    residual: Residual, mixer: Mixer, rounds: int, norm: Norm, ue8m0: bool | None, gates: Array | None
) -> tuple[Array, Array, QuantisedActivations | None, Array, Array, Array]:
    if sm80_cluster.takes(len(residual.before)):
        streams, sums, x, *rounded = sm80_cluster.enter(residual, mixer, norm, ue8m0, gates)
    else:
        streams, sums = post_and_project(residual, mixer.weight)
        x, *rounded = _collapse(streams, (sums, mixer) if gates is None else gates, norm, ue8m0)
    post, carry, own = _shares(sums, mixer, rounds)
    return streams, x, QuantisedActivations(*rounded) if rounded else None, post, carry, own


def _logit(sums: Ref, mixer: Ref, token: Array, lane: Array, span: int) -> Array:
    """Lane l gets logit l % span, if that is under `span - 1`. Each `span` lanes add up some of the terms."""
    column = jnp.minimum(lane & (span - 1), LOGITS - 1)
    wanted = jnp.where(lane & (span - 1) == span - 1, LOGITS, column)
    groups = WARP // span
    first = (lax.div(lane, span) * sums.shape[1] + token) * SUMS + wanted
    terms = [lanes.load(sums, first + i * sums.shape[1] * SUMS, 1)[0] for i in range(0, sums.shape[0], groups)]
    scale = mixer.scales[jnp.minimum(column >> 2, 2)]
    base = mixer.base[column]
    total = lanes.across(lax.add, reduce(lax.add, terms), groups, span)
    mean_square = simt.shuffle(total, WARP - 1) * (1 / mixer.weight.shape[1])
    return total * lax.rsqrt(mean_square + mixer.norm_eps) * scale + base


def _collapse(streams: Array, gates: Array | tuple[Array, Mixer], norm: Norm, ue8m0: bool | None) -> list[Array]:
    """A block for each token. The gates are given, or else what they are made from."""
    tokens, _, hidden = streams.shape

    def hyper_connection(streams: Ref, gates: Ref, norm: Norm, x: Ref, *rest: Ref) -> None:
        *rounded, scratch = rest
        token = lax.axis_index("block")
        thread = simt.thread_id()
        first = thread * WIDTH
        each = [lanes.load(streams.at[token], first + i * hidden, WIDTH) for i in range(STREAMS)]
        gains = lanes.load(norm.weight, first, WIDTH)
        if isinstance(gates, tuple):
            sums, mixer = gates
            gate = lanes.sigmoid(_logit(sums, mixer, token, thread & (WARP - 1), 2 * STREAMS)) + mixer.eps
            shares = [simt.shuffle(gate, i) for i in range(STREAMS)]
        else:
            shares = lanes.load(gates.at[token], 0, STREAMS)
        values = lanes.to_bfloat16(weighted(shares, each))
        factor = Lanes(hidden // WIDTH, thread, scratch).inverse_rms(values, norm.eps)
        values = lanes.to_bfloat16([value * factor * gain for value, gain in zip(values, gains, strict=True)])
        lanes.store(x.at[token], first, values, True)
        if ue8m0 is not None:
            lanes.store_rounded(rounded, token, first, values, ue8m0, True)

    shapes: list[tuple] = [((tokens, hidden), streams.dtype)]
    shapes += [((tokens, hidden), FP8), ((hidden // BLOCK, tokens), jnp.float32)] * (ue8m0 is not None)
    return launch(
        hyper_connection,
        streams,
        gates,
        norm,
        out_type=[ShapeDtypeStruct(*shape) for shape in shapes],
        blocks=tokens,
        warpgroups=hidden // WIDTH // WARPGROUP,
        scratch_types=[lanes.scratch()],
    )


def _sinkhorn(logit: Array, rounds: int, eps: float) -> Array:
    def normalise(x: Array, stride: int, eps: float) -> Array:
        a, b, c = (simt.shuffle(x, i * stride, "bfly") for i in range(1, STREAMS))  # None waits for another.
        return x * lanes.reciprocal((x + eps + a) + (b + c))

    def one_round(_: Array, x: Array) -> Array:
        simt.ptx('.pragma "nounroll";')  # Instructions come cold from memory.
        return normalise(normalise(x, 1, eps), STREAMS, eps)

    x = normalise(lanes.exp(logit - lanes.across(lax.max, logit, STREAMS)), 1, 0.0) + eps
    return lax.fori_loop(1, rounds, one_round, normalise(x, STREAMS, eps))


def _shares(sums: Array, mixer: Mixer, rounds: int) -> list[Array]:
    """A warp for each token. Four lanes have the gates, four the result's shares, and sixteen those of the carry."""
    tokens = sums.shape[1]
    warps = WARPGROUP // WARP

    def hyper_connection_shares(sums: Ref, mixer: Ref, post: Ref, carry: Ref, gates: Ref) -> None:
        thread = simt.thread_id()
        lane = thread & (WARP - 1)
        token = jnp.minimum(lax.axis_index("block") * warps + (thread >> 5), tokens - 1)
        logit = _logit(sums, mixer, token, lane, WARP)
        gate = lanes.sigmoid(logit)
        lanes.store(gates.at[token], lane & 3, [gate + mixer.eps], lane >> 2 == 0)
        lanes.store(post.at[token], lane & 3, [2 * gate], lane >> 2 == 1)
        mixing = _sinkhorn(simt.shuffle(logit, 2 * STREAMS + (lane & 15)), rounds, mixer.eps)
        lanes.store(carry.at[token], lane, [mixing], lane < 16)

    shapes = (tokens, STREAMS), (tokens, STREAMS, STREAMS), (tokens, STREAMS)
    out_type = [ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return launch(hyper_connection_shares, sums, mixer, out_type=out_type, blocks=pl.cdiv(tokens, warps))
