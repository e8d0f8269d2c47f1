"""A matmul for the logits, then one block for each token does the rest, Sinkhorn's rounds included.

Lane l of every warp holds logit l: four to collapse the streams, four for the result, and sixteen to carry them on.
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
from pallas_kernels.hyper_connections.reference import Mixer
from pallas_kernels.matmul import sm80_project
from pallas_kernels.matmul.product import Product, unrounded_product
from pallas_kernels.rows import Norm

STREAMS = 4
LOGITS = 24
WIDTH = 8  # Channels of a thread.
SPLIT = 1024  # Inputs of a block of the matmul, which has too few outputs to fill the GPU otherwise.
MANY_TOKENS = 128  # Below this, XLA does better by fusing `hc_post` with what comes before it.
FEW_TOKENS = 512  # Up to here that matmul is ours, in one launch where XLA takes four.


def unsupported_reason(streams: Array) -> str | None:
    _, n, hidden = streams.shape
    if (n, streams.dtype) != (STREAMS, jnp.bfloat16) or hidden % (WIDTH * WARPGROUP) or hidden > 8192:
        return f"{n} streams of {hidden} {streams.dtype} are not 4, of a multiple of 1024 up to 8192, in bfloat16"
    return None


def hc_post_is_faster(streams: Array) -> bool:
    return len(streams) >= MANY_TOKENS


def _sinkhorn(logit: Array, rounds: int, eps: float) -> Array:
    def normalise(x: Array, stride: int, eps: float) -> Array:
        return x * lanes.reciprocal(lanes.across(lax.add, x, STREAMS, stride) + eps)

    x = normalise(lanes.exp(logit - lanes.across(lax.max, logit, STREAMS)), 1, 0.0) + eps
    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, 1, eps), STREAMS, eps), normalise(x, 4, eps))


@partial(jax.jit, static_argnames=("rounds", "ue8m0"))
def hc_pre(
    streams: Array, mixer: Mixer, rounds: int, norm: Norm, ue8m0: bool | None, gates: Array | None
) -> tuple[Array, QuantisedActivations | None, Array, Array, Array | None]:
    tokens, _, hidden = streams.shape
    flat = streams.reshape(tokens, -1)
    if tokens <= FEW_TOKENS:
        (sums,) = sm80_project.project([Product(flat, mixer.weight, jnp.float32)], splits=flat.shape[1] // SPLIT)
    else:
        sums = unrounded_product(flat, mixer.weight)[None]

    def hyper_connection(flat: Ref, sums: Ref, mixer: Ref, norm: Norm, gates: Ref, *refs: Ref) -> None:
        x, post, carry, *rest = refs
        token = lax.axis_index("block")
        thread = simt.thread_id()
        block = Lanes(hidden // WIDTH, thread, rest[-1])
        lane = thread & (WARP - 1)
        first = thread * WIDTH
        each = [lanes.load(flat.at[token], first + i * hidden, WIDTH) for i in range(STREAMS)]
        gains = lanes.load(norm.weight, first, WIDTH)
        mine = jnp.minimum(lane, LOGITS - 1)
        logit = reduce(lax.add, (sums[i, token, mine] for i in range(sums.shape[0])))
        scale = mixer.scales[jnp.minimum(mine >> 2, 2)]
        base = mixer.base[mine]
        logit = logit * block.inverse_rms(sum(each, []), mixer.norm_eps) * scale + base

        gate = lanes.sigmoid(logit)
        if gates is None:
            shares = [simt.shuffle(gate, i) + mixer.eps for i in range(STREAMS)]
        else:
            shares = lanes.load(gates.at[token], 0, STREAMS)
            lanes.store(rest[-2].at[token], lane & 3, [gate + mixer.eps], thread < STREAMS)
        values = lanes.to_bfloat16([reduce(lax.add, map(lax.mul, shares, same)) for same in zip(*each, strict=True)])
        factor = block.inverse_rms(values, norm.eps)
        values = lanes.to_bfloat16([value * factor * gain for value, gain in zip(values, gains, strict=True)])
        lanes.store(x.at[token], first, values, True)
        if ue8m0 is not None:
            lanes.store_rounded(rest[:2], token, first, values, ue8m0, True)

        @pl.when(thread < WARP)
        def _() -> None:
            lanes.store(post.at[token], lane & 3, [2 * gate], lane >> 2 == 1)
            mixing = _sinkhorn(simt.shuffle(logit, 2 * STREAMS + (lane & 15)), rounds, mixer.eps)
            lanes.store(carry.at[token], lane, [mixing], lane < 16)

    shapes = [((tokens, hidden), streams.dtype), ((tokens, 4), jnp.float32), ((tokens, 4, 4), jnp.float32)]
    shapes += [((tokens, hidden), FP8), ((hidden // BLOCK, tokens), jnp.float32)] * (ue8m0 is not None)
    shapes += [((tokens, 4), jnp.float32)] * (gates is not None)
    x, post, carry, *rounded = launch(
        hyper_connection,
        flat,
        sums,
        mixer,
        norm,
        gates,
        out_type=[ShapeDtypeStruct(*shape) for shape in shapes],
        blocks=tokens,
        warpgroups=hidden // WIDTH // WARPGROUP,
        scratch_types=[lanes.scratch()],
    )
    own = None if gates is None else rounded.pop()
    return x, QuantisedActivations(*rounded) if rounded else None, post, carry, own


@jax.jit
def hc_post(streams: Array, result: Array, post: Array, carry: Array) -> Array:
    tokens, _, hidden = streams.shape
    parts = hidden // (WIDTH * WARPGROUP)

    def hyper_connection_mix(streams: Ref, result: Ref, post: Ref, carry: Ref, out: Ref) -> None:
        token = lax.div(lax.axis_index("block"), parts)
        part = lax.rem(lax.axis_index("block"), parts)
        first = (part * WARPGROUP + simt.thread_id()) * WIDTH
        each = [lanes.load(result.at[token], first, WIDTH)]
        each += [lanes.load(streams.at[token], first + i * hidden, WIDTH) for i in range(STREAMS)]
        shares = lanes.load(post.at[token], 0, STREAMS) + lanes.load(carry.at[token], 0, STREAMS**2)
        for i in range(STREAMS):
            mixed = [reduce(lax.add, map(lax.mul, shares[i::STREAMS], same)) for same in zip(*each, strict=True)]
            lanes.store(out.at[token], first + i * hidden, mixed, True)

    out_type = ShapeDtypeStruct(streams.shape, streams.dtype)
    return launch(hyper_connection_mix, streams, result, post, carry, out_type=out_type, blocks=tokens * parts)
