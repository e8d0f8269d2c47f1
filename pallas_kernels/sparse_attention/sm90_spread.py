"""Sparse attention on Hopper for a few tokens with rows of 512, where the time is all latency.

A cluster takes 16 heads of one token, and deals its rows out to its blocks in octets. Each of a block's eight warps has
64 channels, which go straight from global memory to its registers. The warps add up their scores in shared memory, and
all of them take the same softmax. At the end, each block merges a share of the cluster's results.

Lane l has row `l // 4` of an octet, heads `l // 4` and 8 more, and quarter `l % 4` of its warp's channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.lanes import WARP, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.dispatch import gpu
from pallas_kernels.rows import Rotate
from pallas_kernels.sparse_attention import sm90_widen
from pallas_kernels.sparse_attention.sm90 import LOG2_E
from pallas_kernels.sparse_attention.source import Source

type Words = list[Array]

DIM = 512
HEADS = 16
WARPS = 8
MOST_CLUSTERS = 4
MOST_STEPS = 4
MOST_OCTETS = 4  # Of one source, in a block's step.
FRAGMENT = 16 * WARP  # Bytes: four words from each lane.
PARTS = 2 * WARPS  # Of a block's result. Each is 8 heads of a warp's channels.
HALF_PART = FRAGMENT + 64  # The two lie in different banks, with the heads' totals between them.
PART_BYTES = HALF_PART + FRAGMENT


def is_faster(q: Array, sources: Sequence[Source]) -> bool:
    """Than the pipelined kernel and its merge. A request seldom fills much of a source that has no indices."""
    tokens, heads, _ = q.shape
    most = MOST_STEPS * MOST_OCTETS * 8 * gpu().largest_cluster
    is_short = all(source.slots <= (8 * most if source.indices is None else most) for source in sources)
    return is_short and tokens * pl.cdiv(heads, HEADS) <= MOST_CLUSTERS


def _octets(source: Source) -> int:
    """Of a block's step. A window of 128 rows has one for each of 16 blocks."""
    return min(max(pl.cdiv(source.slots, 128), 1), MOST_OCTETS)


class _Shared[T](NamedTuple):
    shares: T  # Of the scores, by octet and warp.
    scores: T
    squares: T  # Of the queries, by head and warp.
    inbox: T
    barrier: T  # The inbox's.


class _Softmax(NamedTuple):
    """For the lane's two heads, in base 2. A head's total is spread over its four lanes."""

    peaks: Values
    totals: Values
    sums: Values


def _load(ref: Ref, index: Array, where: Array) -> Array:
    text = simt.address(1) + "mov.b32 $0, -1; @$3 ld.global.nc.b32 $0, [at];"
    return simt.ptx(text, ref, 4 * index, where, out=(jnp.int32,))[0]


def _exp2(values: Values) -> Values:
    text = "".join(f"ex2.approx.ftz.f32 ${i}, ${len(values) + i}; " for i in range(len(values)))
    return list(simt.ptx(text, *values, out=(jnp.float32,) * len(values), pure=True))


def _rotate(values: Values, cos: Values, sin: Values) -> Values:
    pairs = zip(values[::2], values[1::2], cos, sin, strict=True)
    return [x for a, b, c, s in pairs for x in (a * c - b * s, b * c + a * s)]


def _transpose(words: Words) -> Words:
    """Each word is the lane's share of a matrix of 8 by 8."""
    text = "".join(f"movmatrix.sync.aligned.m8n8.trans.b16 $out{i}, $words{i}; " for i in range(len(words)))
    return list(simt.named_ptx(text, (jnp.int32,) * len(words), words=words))


@dataclass
class _Block:
    q: Ref  # [tokens, heads, DIM]
    sources: Sequence[Source]
    sink: Ref | None
    q_rope: Rotate | None
    out_rope: Rotate | None
    out: Ref
    smem: _Shared[Array]
    scale: float
    norm_eps: float | None
    members: int

    def __post_init__(self) -> None:
        self.thread = simt.thread_id()
        self.warp = self.thread >> 5
        self.lane = self.thread & (WARP - 1)
        self.sixteen = 4 * self.warp + (self.lane & 3)
        self.member = lax.axis_index("member")
        self.heads = self.q.shape[1]
        head_blocks = pl.cdiv(self.heads, HEADS)
        self.token = lax.div(lax.axis_index("block"), head_blocks)
        self.first_head = lax.rem(lax.axis_index("block"), head_blocks) * HEADS
        self.own_heads = [jnp.minimum(self.first_head + (self.lane >> 2) + more, self.heads - 1) for more in (0, 8)]
        self.shrunk = sm90_widen.is_shrunk(self.sources)
        self.unit = 1 / sm90_widen.SHRINK if self.shrunk else 1.0
        self.octets = [source for source in self.sources for _ in range(_octets(source))]
        self.lengths = [simt.read(source.lengths, 4 * self.token, 1)[0] for source in self.sources]
        self.requests = [x.pages and simt.read(x.pages.requests, 4 * self.token, 1)[0] for x in self.sources]

    def entries(self, step: Array | int) -> list[list[tuple[Array, Array]]]:
        """Each source's slots and what they hold. These loads do not wait for the lengths."""

        def of_octet(source: Source, octet: int) -> tuple[Array, Array]:
            slot = 8 * self.member + (self.lane >> 2) + (step * _octets(source) + octet) * (8 * self.members)
            indices: Ref = source.indices
            return slot, slot if indices is None else _load(indices.at[self.token], slot, slot < source.slots)

        return [[of_octet(source, octet) for octet in range(_octets(source))] for source in self.sources]

    def rows(self, entries: list[list[tuple[Array, Array]]]) -> Words:
        """The lane's row in each octet, or -1."""
        rows = []
        for source, length, request, pairs in zip(self.sources, self.lengths, self.requests, entries, strict=True):
            for slot, entry in pairs:
                real = (slot < length) & (entry >= 0) & (entry < source.entries)
                if pages := source.pages:
                    row = entry.astype(jnp.uint32)
                    column, offset = (jnp.int32(op(row, jnp.uint32(pages.size))) for op in (lax.div, lax.rem))
                    table: Ref = pages.table
                    entry = _load(table.at[request], column, real) * pages.size + offset
                rows.append(jnp.where(real, entry, -1))
        return rows

    def start_rows(self, rows: Words) -> list[Words]:
        return [
            sm90_widen.load_sixteen(source.rows, source.format, row, self.sixteen)
            for source, row in zip(self.octets, rows, strict=True)
        ]

    def widen(self, stored: list[Words]) -> list[Words]:
        def of_warp(is_last: bool) -> list[Words]:
            return [
                sm90_widen.widen_sixteen(source.format, words, is_last, self.shrunk)
                for source, words in zip(self.octets, stored, strict=True)
            ]

        return lax.cond(self.warp == WARPS - 1, partial(of_warp, True), partial(of_warp, False))

    def start_queries(self) -> list[Words]:
        return [simt.read(self.q.at[self.token], 2 * DIM * head + 32 * self.sixteen, 8) for head in self.own_heads]

    def angles(self, rope: Rotate | None, first: Array, count: int) -> list[Values]:
        tables: Sequence[Ref] = (rope.cos, rope.sin) if rope else ()
        return [lanes.load(table.at[self.token], first, count) for table in tables]

    def finish_queries(self, queries: list[Words], angles: list[Values]) -> tuple[list[Words], Values]:
        """Also returns each head's scale, which its norm joins."""
        scales = [jnp.float32(self.scale * self.unit * LOG2_E)] * 2
        values = [lanes.unpack(words) for words in queries]
        if self.norm_eps is not None:
            places = [self.smem.squares + 4 * WARPS * ((self.lane >> 2) + more) for more in (0, 8)]
            for place, head in zip(places, values, strict=True):
                squares = lanes.across(lax.add, reduce(lax.add, map(lax.mul, head, head)), 4)
                simt.store_shared(place + 4 * self.warp, squares)
            simt.sync_block()
            for h, place in enumerate(places):
                shares = [x for plus in (0, 16) for x in simt.load_shared(place + plus, *[jnp.float32] * 4)]
                scales[h] *= lax.rsqrt(reduce(lax.add, shares) * (1 / DIM) + self.norm_eps)

        def turned() -> list[Words]:
            return [lanes.pack(_rotate(head, *angles)) for head in values]

        if angles:
            queries = lax.cond(self.warp == WARPS - 1, turned, lambda: queries)
        return queries, scales

    def share_scores(self, queries: list[Words], keys: list[Words], rows: Words) -> None:
        """Over this warp's channels. Padding's start from minus infinity."""
        text = ".reg .b32 real, bit; .reg .pred p; .reg .f32 first<2>, s<4>; "
        scores = mma.names("s", 4)
        for octet in range(len(rows)):
            text += f"setp.ge.s32 p, $rows{octet}, 0; vote.sync.ballot.b32 real, p, -1; "
            for i in range(2):
                text += f"and.b32 bit, real, $bits{i}; setp.ne.b32 p, bit, 0; selp.f32 first{i}, 0.0, 0fFF800000, p; "
            for k in range(0, 8, 2):
                a = [f"$low{k}", f"$high{k}", f"$low{k + 1}", f"$high{k + 1}"]
                start = None if k else mma.names("first", 2) * 2
                text += mma.multiply(scores, a, mma.names("$keys", 2, 8 * octet + k), start)
            text += f"st.shared.v4.b32 [$at+{octet * WARPS * FRAGMENT}], {mma.vector(scores)}; "
        bits = [bit << 8 * (self.lane & 3) for bit in (1, 16)]
        at = self.smem.shares + 16 * self.thread
        simt.named_ptx(text, low=queries[0], high=queries[1], keys=sum(keys, []), rows=rows, bits=bits, at=at)

    def gather_scores(self) -> list[tuple[Array, ...]]:
        """For each octet, two of the first head and two of the second."""

        def add_up(octet: Array) -> None:
            first = self.smem.shares + octet * (WARPS * FRAGMENT) + 16 * self.lane
            shares = [simt.load_shared(first + warp * FRAGMENT, *[jnp.float32] * 4) for warp in range(WARPS)]
            totals = (reduce(lax.add, same) for same in zip(*shares, strict=True))
            simt.store_shared(self.smem.scores + octet * FRAGMENT + 16 * self.lane, *totals)

        count = len(self.octets)
        simt.sync_block()
        for first in range(0, count, WARPS):
            pl.when(first + self.warp < count)(partial(add_up, first + self.warp))
        simt.sync_block()
        at = self.smem.scores + 16 * self.lane
        return [simt.load_shared(at + octet * FRAGMENT, *[jnp.float32] * 4) for octet in range(count)]

    def attend(self, queries: list[Words], scales: Values, keys: list[Words], rows: Words, old: _Softmax) -> _Softmax:
        self.share_scores(queries, keys, rows)
        values = _transpose(sum(keys, []))
        scores = self.gather_scores()
        peaks, decays, totals, weights = [], [], [], []
        for h, scale in enumerate(scales):
            own = [x for four in scores for x in four[2 * h : 2 * h + 2]]
            peak = lax.max(lanes.across(lax.max, reduce(lax.max, own), 4) * scale, old.peaks[h])
            decay, *powers = _exp2([old.peaks[h] - peak, *(lax.sub(lax.mul(x, scale), peak) for x in own)])
            peaks.append(peak)
            decays.append(decay)
            totals.append(reduce(lax.add, powers, old.totals[h] * decay))
            weights.append(lanes.pack(powers))

        text = "".join(f"mul.f32 $out{i}, $sums{i}, $decays{i // 2 % 2}; " for i in range(32))
        for i in range(len(values)):
            sums = mma.vector(mma.names("$out", 4, 4 * (i % 8)))
            text += "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
            text += f"{sums}, {{$low{i // 8}, $high{i // 8}}}, {{$values{i}}}, {sums}; "
        operands = {"sums": old.sums, "decays": decays, "low": weights[0], "high": weights[1], "values": values}
        return _Softmax(peaks, totals, list(simt.named_ptx(text, (jnp.float32,) * 32, **operands)))

    def start_softmax(self) -> _Softmax:
        """The sink is a first key, with no value. Kept finite, it also gives zeros to a token that reads nothing."""
        peaks = [jnp.float32(-1e30)] * 2
        if self.sink is not None:
            logits = [self.sink[head].astype(jnp.float32) * LOG2_E for head in self.own_heads]
            peaks = [jnp.maximum(jnp.where(self.member == 0, logit, -1e30), -1e30) for logit in logits]
        return _Softmax(peaks, [jnp.float32(1 / 4)] * 2, [jnp.float32(0)] * 32)

    def open_inbox(self) -> None:
        text = "@$1 mbarrier.init.shared.b64 [$0], 1; "
        text += f"@$1 mbarrier.arrive.expect_tx.shared.b64 _, [$0], {PARTS * (2 * FRAGMENT + 4 * 8)}; "
        text += "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;"
        simt.ptx(text, self.smem.barrier, self.thread == 0)

    def send(self, softmax: _Softmax) -> None:
        """Part p goes to member `p % members`."""
        simt.ptx("barrier.cluster.wait;")
        store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        text = ".reg .b32 at, log, barrier; mapa.shared::cluster.u32 barrier, $barrier, $owner; "
        text += "mapa.shared::cluster.u32 at, $at, $owner; mapa.shared::cluster.u32 log, $log_at, $owner; "
        for i in range(2):
            text += f"{store}.v4.b32 [at+{i * HALF_PART}], {mma.vector(mma.names('$words', 4, 4 * i))}, [barrier]; "
        text += f"@$is_first {store}.f32 [log], $log, [barrier];"
        for h in range(2):
            total = lanes.across(lax.add, softmax.totals[h], 4)
            factor = self.unit * lanes.reciprocal(total)
            part = 2 * self.warp + h
            slot = self.smem.inbox + ((part & -self.members) + self.member) * PART_BYTES
            simt.named_ptx(
                text,
                words=lanes.pack([lax.mul(x, factor) for i, x in enumerate(softmax.sums) if i // 2 % 2 == h]),
                log=softmax.peaks[h] + jnp.log2(total),
                at=slot + 16 * self.lane,
                log_at=slot + FRAGMENT + (self.lane & -4),
                is_first=self.lane & 3 == 0,
                owner=part & (self.members - 1),
                barrier=self.smem.barrier,
            )

    def merge(self, angles: list[Values]) -> None:
        """A warp has one head of each part, and a lane one pair of its channels."""
        text = ".reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [$0], 0; @!done bra again;"
        simt.ptx(text, self.smem.barrier)
        own = 64 * self.warp + 16 * (self.lane >> 3) + HALF_PART * (self.lane >> 2 & 1) + 4 * (self.lane & 3)

        def from_members(address: Array, dtype: Any) -> list[Array]:
            text = "".join(f"ld.shared.b32 $out{i}, [$at+{i * PART_BYTES}]; " for i in range(self.members))
            return list(simt.named_ptx(text, (dtype,) * self.members, at=address))

        for first in range(0, PARTS, self.members):
            slots = self.smem.inbox + first * PART_BYTES
            logs = from_members(slots + FRAGMENT + 4 * self.warp, jnp.float32)
            values = lanes.unpack(from_members(slots + own, jnp.int32))
            largest = reduce(lax.max, logs)
            shares = _exp2([lax.sub(x, largest) for x in logs])
            factor = lanes.reciprocal(reduce(lax.add, shares))
            pair = [reduce(lax.add, map(lax.mul, shares, values[i::2])) * factor for i in range(2)]
            part = first + self.member
            if angles and first + self.members == PARTS:
                pair = [jnp.where(part >= PARTS - 2, *both) for both in zip(_rotate(pair, *angles), pair, strict=True)]
            head = self.first_head + 8 * (part & 1) + self.warp
            lanes.store(self.out.at[self.token], DIM * head + 64 * (part >> 1) + 2 * self.lane, pair, head < self.heads)

    def run(self) -> None:
        """Every load starts as early as it can, and the queries are made ready while the first rows come."""
        entries = self.entries(0)
        queries = self.start_queries()
        q_angles = self.angles(self.q_rope, 8 * (self.lane & 3), 8)
        out_angles = self.angles(self.out_rope, self.lane, 1)
        simt.issue_reads()
        self.open_inbox()
        rows = self.rows(entries)
        stored = self.start_rows(rows)
        simt.issue_reads()
        softmax = self.start_softmax()
        attend = partial(self.attend, *self.finish_queries(queries, q_angles))

        def one_step(step: Array, state: tuple) -> tuple:
            rows, stored, next_rows, softmax = state
            entries = self.entries(step + 2)
            keys = self.widen(stored)
            stored = self.start_rows(next_rows)
            softmax = attend(keys, rows, softmax)
            return next_rows, stored, self.rows(entries), softmax

        each = [8 * self.members * _octets(source) for source in self.sources]
        if all(source.slots <= count for source, count in zip(self.sources, each, strict=True)):
            softmax = attend(self.widen(stored), rows, softmax)
        else:
            longest = zip(self.sources, self.lengths, each, strict=True)
            steps = reduce(lax.max, (lax.div(jnp.minimum(n, x.slots) + count - 1, count) for x, n, count in longest))
            softmax = lax.fori_loop(0, steps, one_step, (rows, stored, self.rows(self.entries(1)), softmax))[3]
        self.send(softmax)
        self.merge(out_angles)


@partial(jax.jit, static_argnames=("scale", "norm_eps"))
def launch_kernel(
    q: Array,
    sources: Sequence[Source],
    sink: Weight | None,
    scale: float,
    norm_eps: float | None = None,
    q_rope: Rotate | None = None,
    out_rope: Rotate | None = None,
) -> Array:
    tokens, heads, _ = q.shape
    cluster = gpu().largest_cluster
    octets = sum(map(_octets, sources))
    sizes = _Shared(octets * WARPS * FRAGMENT, octets * FRAGMENT, 4 * HEADS * WARPS, PARTS * PART_BYTES, 8)

    def sparse_attention_spread(
        q: Ref, sources: Any, sink: Ref, q_rope: Any, out_rope: Any, out: Ref, smem: Any
    ) -> None:
        addresses = _Shared(*map(simt.shared_address, smem))
        _Block(q, sources, sink, q_rope, out_rope, out, addresses, scale, norm_eps, cluster).run()

    return launch(
        sparse_attention_spread,
        q,
        list(sources),
        sink,
        q_rope,
        out_rope,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        blocks=tokens * pl.cdiv(heads, HEADS),
        cluster=cluster,
        warpgroups=2,
        scratch_types=[_Shared(*(plgpu.SMEM((size // 4,), jnp.int32) for size in sizes))],
        approx_math=True,
    )
