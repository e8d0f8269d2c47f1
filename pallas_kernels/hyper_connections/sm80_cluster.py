"""From a residual to the next sublayer's input in one launch, for a few tokens on a GPU that has clusters.

A cluster mixes one token's streams and makes four of its logits, so each multiprocessor reads few weights.
The first four are the gates, and their cluster goes on to the collapse and the norm.
"""

from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import dispatch
from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import BLOCK, FP8
from pallas_kernels.hyper_connections import sm80_mix
from pallas_kernels.hyper_connections.reference import Mixer, Residual
from pallas_kernels.hyper_connections.sm80_mix import LOGITS, STREAMS, SUMS, weighted
from pallas_kernels.rows import Norm

MOST_TOKENS = 8  # Each one reads all the weights.
WIDTH = 4  # Channels of a thread.
LARGEST_CLUSTER = 8
PARTS = LOGITS // STREAMS


def takes(tokens: int) -> bool:
    return tokens <= MOST_TOKENS and dispatch.gpu().largest_cluster >= LARGEST_CLUSTER


@dataclass(frozen=True)
class _Exchange:
    """One sum over a cluster. Each warp sends its own to every block, where a barrier counts the bytes that arrive."""

    address: Array  # Of the barrier. Each value's terms follow.
    values: int
    blocks: int
    warps: int  # Of the cluster.

    @staticmethod
    def scratch(values: int, warps: int) -> Ref:
        return plgpu.SMEM((2 + values * warps,), jnp.float32)

    def total(self, values: Values, member: Array) -> Values:
        lane = member & (WARP - 1)
        places = [8 + 4 * i * self.warps for i in range(self.values)]
        text = ".reg .b32 barrier, at; .reg .pred over; "
        text += "mapa.shared::cluster.u32 barrier, $address, $block; add.s32 at, barrier, $offset; @!$sends bra SENT; "
        for i, place in enumerate(places):
            text += "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 "
            text += f"[at+{place}], $values{i}, [barrier]; "
        text += "SENT: bar.warp.sync -1; "
        text += "WAIT: mbarrier.try_wait.parity.shared::cta.b64 over, [$address], 0; @!over bra WAIT;"
        simt.named_ptx(
            text,
            address=self.address,
            block=jnp.minimum(lane, self.blocks - 1),
            sends=lane < self.blocks,
            offset=4 * (member >> 5),
            values=[lanes.across(lax.add, value, WARP) for value in values],
        )

        def term(place: int, warp: Array) -> Array:
            (found,) = simt.load_shared(self.address + 4 * jnp.minimum(warp, self.warps - 1) + place, jnp.float32)
            return jnp.where(warp < self.warps, found, 0.0)

        terms = [[term(place, lane + i) for i in range(0, self.warps, WARP)] for place in places]
        return [lanes.across(lax.add, reduce(lax.add, same), WARP) for same in terms]


def _prepare(*exchanges: _Exchange) -> None:
    text = "@!$0 bra MEET; "
    for i, exchange in enumerate(exchanges, 1):
        text += f"mbarrier.init.shared::cta.b64 [${i}], 1; "
        text += f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [${i}], {4 * exchange.values * exchange.warps}; "
    text += "fence.mbarrier_init.release.cluster; MEET: barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
    simt.ptx(text, simt.thread_id() == 0, *(exchange.address for exchange in exchanges))


def _dot(a: Values, b: Values) -> Array:
    return weighted(a, [[x] for x in b])[0]


def enter(residual: Residual, mixer: Mixer, norm: Norm, ue8m0: bool | None, gates: Array | None) -> list[Array]:
    """The streams, their logits' sums as [1, tokens, SUMS], the sublayer's input, and any rounded form of it."""
    tokens, _, hidden = residual.before.shape
    warpgroups = pl.cdiv(hidden, WIDTH * WARPGROUP * LARGEST_CLUSTER)
    blocks = hidden // (WIDTH * WARPGROUP * warpgroups)
    warps = hidden // (WIDTH * WARP)

    def hyper_connection_cluster(residual: Residual, mixer: Ref, norm: Norm, gates: Ref, *refs: Ref) -> None:
        streams, sums, x, *rounded, for_logits, for_norm = refs
        part = lax.div(lax.axis_index("block"), tokens)
        token = lax.rem(lax.axis_index("block"), tokens)
        member = lax.axis_index("member") * warpgroups * WARPGROUP + simt.thread_id()
        first = member * WIDTH
        loaded = sm80_mix.read(residual, token, sm80_mix.read_places(residual, token), first, WIDTH)
        given = None if gates is None else lanes.load(gates, STREAMS * token, STREAMS)
        at = 4 * (part * STREAMS * STREAMS * hidden + first)
        stored = [simt.read(mixer.weight, at, WIDTH, plus=4 * i * hidden, once=True) for i in range(STREAMS**2)]
        weights = [lanes.as_float(word) for words in stored for word in words]
        gains = lanes.load(norm.weight, first, WIDTH)
        (scale,) = lanes.load(mixer.scales, 0, 1)
        bases = lanes.load(mixer.base, 0, STREAMS)

        logits_exchange = _Exchange(simt.shared_address(for_logits), STREAMS + 1, blocks, warps)
        norm_exchange = _Exchange(simt.shared_address(for_norm), 1, blocks, warps)
        _prepare(logits_exchange, norm_exchange)
        simt.issue_reads()

        mixed = sm80_mix.mix(loaded)
        for i, words in enumerate(mixed):
            simt.write(streams.at[token, i], 2 * first, words, part == 1)
        each = list(map(lanes.unpack, mixed))
        flat = [value for stream in each for value in stream]
        products = weighted(flat, [weights[i :: len(flat)] for i in range(len(flat))])
        *logits, squares = logits_exchange.total([*products, _dot(flat, flat)], member)
        simt.write(sums, 4 * (token * SUMS + part * STREAMS), logits, member == 0, most=1)
        simt.write(sums, 4 * (token * SUMS + LOGITS), [squares], (member == 0) & (part == 1))

        @pl.when(part == 0)
        def _() -> None:
            factor = lax.rsqrt(squares * (1 / (STREAMS * hidden)) + mixer.norm_eps) * scale
            own = [lanes.sigmoid(logit * factor + base) + mixer.eps for logit, base in zip(logits, bases, strict=True)]
            values = lanes.to_bfloat16(weighted(given or own, each))
            (total,) = norm_exchange.total([_dot(values, values)], member)
            factor = lax.rsqrt(total * (1 / hidden) + norm.eps)
            values = lanes.to_bfloat16([value * factor * gain for value, gain in zip(values, gains, strict=True)])
            lanes.store(x.at[token], first, values, True)
            if ue8m0 is not None:
                lanes.store_rounded(rounded, token, first, values, ue8m0, True)

    dtype = residual.before.dtype
    shapes: list[tuple] = [(residual.before.shape, dtype), ((1, tokens, SUMS), jnp.float32), ((tokens, hidden), dtype)]
    shapes += [((tokens, hidden), FP8), ((hidden // BLOCK, tokens), jnp.float32)] * (ue8m0 is not None)
    return launch(
        hyper_connection_cluster,
        residual,
        mixer,
        norm,
        gates,
        out_type=[ShapeDtypeStruct(*shape) for shape in shapes],
        blocks=PARTS * tokens,
        warpgroups=warpgroups,
        cluster=blocks,
        scratch_types=[_Exchange.scratch(STREAMS + 1, warps), _Exchange.scratch(1, warps)],
    )
