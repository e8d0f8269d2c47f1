"""A chain of row operations in one launch. A vector stays in its threads' registers from start to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.lanes import WARP, Lanes, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import BLOCK, FP8, Format, Fp8Rows, IndexKeys, Plain, Stored
from pallas_kernels.rows import sm80_fp4
from pallas_kernels.rows.reference import (
    MASKED,
    Gated,
    Merge,
    Norm,
    Pool,
    Rotate,
    Rounding,
    Start,
    Step,
    SwiGlu,
    Target,
)
from pallas_kernels.scaled_rows import Fp4Keys, Fp4Rows, MxFp8Rows

SCALED = Fp8Rows, MxFp8Rows, Fp4Rows, Fp4Keys, IndexKeys
POOL_AT_ONCE = 16  # Rows whose loads are in flight together.


def _spread(start: Start, steps: Sequence[Step], dim: int, target: Target) -> tuple[int, int] | None:
    """The threads of a vector, and the values of each. Blocks of channels that need no others count as vectors."""
    if not steps and not isinstance(start, Pool | Merge) and not isinstance(target, SCALED):
        return None if dim % BLOCK else (BLOCK // 8, 8)
    for width in (4,) if isinstance(start, Pool | Merge) else (16, 8, 4):
        threads = dim // width
        fits = WARP if isinstance(start, Pool) else 1
        if dim % width == 0 and (threads in (8, 16, WARP) or threads % WARPGROUP == 0) and fits <= threads <= 1024:
            return threads, width
    only_norms = not callable(start) and all(isinstance(step, Norm) for step in steps)
    if only_norms and not isinstance(target, Format) and dim % BLOCK == 0 and BLOCK * 4 < dim <= 8192:
        return round_up(dim // 16, WARPGROUP), 16  # The last threads are idle.
    return None


def unsupported_reason(start: Start, steps: Sequence[Step], spec: ShapeDtypeStruct, target: Target) -> str | None:
    dim = spec.shape[-1]
    if spec.dtype != (jnp.float32 if isinstance(start, Gated) and not steps else jnp.bfloat16):
        return f"the rows are {spec.dtype}"
    if (spread := _spread(start, steps, dim, target)) is None:
        return f"vectors of {dim} do not spread over a warp or whole warpgroups"
    if any(isinstance(step, Rotate) and (not step.interleaved or step.cos.shape[1] % 8) for step in steps):
        return "rotary pairs are not neighbours, in a multiple of 8"
    match target:
        case Rounding() if dim % BLOCK:
            return f"vectors of {dim} are not whole blocks of {BLOCK}"
        case Fp8Rows() if target.fp8_dim % target.block or target.block > WARP * spread[1] or target.rope_dim % 16:
            return f"{target} has a short or long block"
        case MxFp8Rows() if dim % 512:
            return f"{target} is not aligned to 16 bytes"
        case Fp4Rows() | Fp4Keys() if spread[1] != sm80_fp4.WIDTH or len(spec.shape) > 2:
            return f"{target} does not have {sm80_fp4.WIDTH} channels of a token in each thread"
        case IndexKeys() if not target.fp8 or spread[0] > WARP:
            return f"{target} is not in FP8 within a warp"
        case Plain() if target.dtype != spec.dtype:
            return f"{target} is not in {spec.dtype}"
        case Format() if type(target) not in (Plain, *SCALED):
            return f"{target} is not a GPU's format"
    return None


@dataclass
class _Thread:
    lanes: Lanes
    width: int
    token: Array
    first: Array  # This thread's first channel, counted over all of the token's vectors.
    real: Array
    span: int = 0  # A vector's channels, if its last threads are idle. They repeat its last ones, and write nothing.

    @property
    def channel(self) -> Array:
        channel = self.lanes.lane * self.width
        return jnp.minimum(channel, self.span - self.width) if self.span else channel

    @property
    def is_busy(self) -> Array:
        return self.lanes.lane * self.width < self.span

    def inverse_rms(self, values: Values, eps: float) -> Array:
        if not self.span:
            return self.lanes.inverse_rms(values, eps)
        squares = jnp.where(self.is_busy, reduce(lax.add, (x * x for x in values)), 0.0)
        return lax.rsqrt(self.lanes.total(squares) * (1 / self.span) + eps)

    def load(self, row: Ref, plus: int = 0) -> Values:
        return lanes.load(row, self.first + plus, self.width)

    def begin(self, start: Any) -> Values:
        match start:
            case SwiGlu():
                gates = self.load(start.gate.at[self.token])
                up, plus = (start.gate, start.gate.shape[1] // 2) if start.up is None else (start.up, 0)
                ups = self.load(up.at[self.token], plus)
                if (limit := start.limit) is not None:
                    limit = float(jnp.bfloat16.dtype.type(limit))
                    gates = [jnp.minimum(x, limit) for x in gates]
                    ups = [jnp.clip(x, -limit, limit) for x in ups]
                return lanes.to_bfloat16([x * lanes.sigmoid(x) * y for x, y in zip(gates, ups, strict=True)])
            case Gated():
                ratio, dim = start.biases.shape
                rows = [start.values.at[self.token], start.gates.at[self.token]]
                biases: Ref = start.biases
                rows.append(biases.at[lax.rem(start.positions[self.token], ratio)])
                parts = [lanes.load(row, lax.rem(self.first, dim), self.width) for row in rows]
                return [lax.select(self.first < dim, x, gate + bias) for x, gate, bias in zip(*parts, strict=True)]
            case Pool():
                return lanes.to_bfloat16(self._pool(start))
            case Merge():
                head = lax.div(self.first, start.parts.shape[3])
                splits = range(start.parts.shape[0])
                vectors = [self.load(start.parts.at[i, self.token]) for i in splits]
                logs = [start.log_totals[i, self.token, head] for i in splits]
                largest = reduce(lax.max, logs)
                shares = [lanes.exp(x - largest) for x in logs]
                factor = lanes.reciprocal(reduce(lax.add, shares))
                sums = [reduce(lax.add, map(lax.mul, shares, same)) for same in zip(*vectors, strict=True)]
                return lanes.to_bfloat16([x * factor for x in sums])
        return self.load(start.at[self.token])

    def _pool(self, pool: Pool) -> Values:
        """A softmax that is brought up to date a few rows at a time."""
        indices: Ref = pool.indices
        lookback = indices.shape[1]
        dim = self.lanes.count * self.width
        at_once = math.gcd(lookback, POOL_AT_ONCE)

        def add(turn: Array, so_far: list[tuple[Array, Array, Array]]) -> list[tuple[Array, Array, Array]]:
            values = []
            gates = []
            for i in range(at_once):
                place = turn * at_once + i
                index = indices[self.token, place]
                span = lax.div(place, lookback // pool.spans)
                row = pool.rows.at[jnp.maximum(index, 0)]
                real = index >= 0
                both = [lanes.load(row, self.first + (span + j) * dim, self.width) for j in (0, pool.spans)]
                values.append([lax.select(real, x, jnp.float32(0)) for x in both[0]])
                gates.append([lax.select(real, x, jnp.float32(MASKED)) for x in both[1]])
            updated = []
            for c, (before, total, weighted) in enumerate(so_far):
                largest = reduce(lax.max, (gate[c] for gate in gates), before)
                weights = [lanes.exp(gate[c] - largest) for gate in gates]
                kept = lanes.exp(before - largest)
                terms = (weight * value[c] for weight, value in zip(weights, values, strict=True))
                updated.append((largest, sum(weights, total * kept), sum(terms, weighted * kept)))
            return updated

        nothing = [(jnp.float32(MASKED), jnp.float32(0), jnp.float32(0))] * self.width
        return [weighted / total for _, total, weighted in lax.fori_loop(0, lookback // at_once, add, nothing)]

    def apply(self, step: Step, values: Values) -> Values:
        if isinstance(step, Norm):
            weights = None if step.weight is None else lanes.load(step.weight, self.channel, self.width)
            factor = self.inverse_rms(values, step.eps)
            values = [x * factor for x in values]
            return lanes.to_bfloat16(values if weights is None else list(map(lax.mul, values, weights)))
        pairs = step.cos.shape[1]
        pair = (self.channel >> 1) - (0 if step.first else self.lanes.count * self.width // 2 - pairs)
        in_rope = (pair >= 0) & (pair < pairs)
        pair = jnp.clip(pair, 0, pairs - self.width // 2)
        cos, sin = (lanes.load(part.at[self.token], pair, self.width // 2) for part in (step.cos, step.sin))
        rotated = []
        for a, b, c, s in zip(values[::2], values[1::2], cos, sin, strict=True):
            rotated += [lax.select(in_rope, a * c - b * s, a), lax.select(in_rope, b * c + a * s, b)]
        return lanes.to_bfloat16(rotated)

    def end(self, target: Target, values: Values, out: Sequence[Ref], row: Array, weight: Any = 1.0) -> None:
        real = self.real & self.is_busy if self.span else self.real
        dim = self.lanes.count * self.width
        match target:
            case Rounding():
                lanes.store_rounded(out, row, self.first, values, target.ue8m0, real)
            case IndexKeys():
                words, scale = lanes.quantise(self.lanes.hadamard(values), dim, True)
                simt.write(out[0].at[row], self.first, words, real)
                scales = out[1].at[pl.ds(row, 1)]  # A pool's row is too far for an offset of 32 bits.
                simt.write(scales, 4 * lax.div(self.first, dim), [scale * weight], real & (self.channel == 0))
            case Fp8Rows():
                # Rows are aligned to 8 bytes only.
                words, scale = lanes.quantise(values, target.block, True)
                head = self.channel < target.fp8_dim
                simt.write(out[0].at[row], self.channel, words, real & head, most=2)
                simt.write(out[0].at[row], 2 * self.channel - target.fp8_dim, lanes.pack(values), real & ~head, most=2)
                at = lax.div(self.channel, target.block)
                leads = lax.rem(self.channel, target.block) == 0
                exponent = lanes.as_bits(scale) >> 23
                simt.write_byte(out[0].at[row], target.scales_offset + at, exponent, real & head & leads)
            case MxFp8Rows():
                words, scale = lanes.quantise(values, target.block, True)
                simt.write(out[0].at[row], self.channel, words, real)
                at = dim + lax.div(self.channel, target.block)
                leads = lax.rem(self.channel, target.block) == 0
                simt.write_byte(out[0].at[row], at, lanes.as_bits(scale) >> 23, real & leads)
            case Fp4Rows():
                sm80_fp4.write_row(out[0].at[row], dim, self.channel, values, real)
            case Fp4Keys():
                sm80_fp4.write_key(out, row, self.channel, values, real)
            case _:
                lanes.store(out[0].at[row], self.first, values, real)


@partial(jax.jit, static_argnames=("spec", "target", "after"))
def run(
    start: Start,
    steps: Sequence[Step],
    spec: ShapeDtypeStruct,
    target: Target,
    into: tuple[Stored, Array] | None = None,
    after: int = 0,
    weights: Array | None = None,
) -> Stored:
    """`into` is arrays to update, and each token's row in them. A token whose row is 0 is skipped.

    `weights` multiply the scales of `IndexKeys`.
    """
    *vectors, dim = spec.shape
    threads, width = _spread(start, steps, dim, target) or (0, 0)
    span = dim if threads * width > dim else 0
    per_token = math.prod(spec.shape[1:]) // (span or threads * width)
    block = max(threads, WARPGROUP)

    def body(start: Any, steps: Sequence[Step], rows: Ref, weights: Ref, *refs: Ref) -> None:
        vector = lax.axis_index("block") * (block // threads) + lax.div(simt.thread_id(), threads)
        lane = lax.rem(simt.thread_id(), threads)
        token = jnp.minimum(lax.div(vector, per_token), vectors[0] - 1)
        row = rows[token] if into else after + token
        real = vector < vectors[0] * per_token
        first = (lax.rem(vector, per_token) * threads + lane) * width
        if span:
            first = lax.rem(vector, per_token) * span + jnp.minimum(lane * width, span - width)
        if into:
            real &= row != 0
        thread = _Thread(Lanes(threads, lane, refs[-1]), width, token, first, real, span)

        # Shuffles need whole warps.
        @pl.when(thread.real if threads >= WARP else True)
        def _() -> None:
            weight = 1.0 if weights is None else weights[token, lax.rem(vector, per_token)]
            values = thread.begin(start)
            for step in steps:
                values = thread.apply(step, values)
            thread.end(target, values, refs[:-1], row, weight)

    out_type = [spec]
    if isinstance(target, Rounding):
        out_type = [ShapeDtypeStruct(spec.shape, FP8), ShapeDtypeStruct((dim // BLOCK, *vectors), jnp.float32)]
    elif target:
        out_type = [
            ShapeDtypeStruct((after + vectors[0], *vectors[1:], *part.shape), part.dtype) for part in target.parts
        ]
    names = [type(part).__name__ for part in ([start] if callable(start) else []) + [*steps] + [target] * bool(target)]
    results = launch(
        body,
        start,
        list(steps),
        into[1] if into else None,
        weights,
        out_type=[] if into else out_type,
        blocks=pl.cdiv(vectors[0] * per_token * threads, block),
        warpgroups=block // WARPGROUP,
        scratch_types=[lanes.scratch()],
        in_place=into[0] if into else (),
        name="_".join(["rows", *names]),
    )
    return tuple(results)


def rope_is_in_place(x: Array, steps: Sequence[Step], *_: Any) -> bool:
    """Whether `steps` only apply RoPE to a few channels of many vectors, which `run` would copy whole."""
    if len(steps) != 1 or not isinstance(steps[0], Rotate):
        return False
    if x.dtype != jnp.bfloat16 or x.ndim != 3:
        return False
    dim = x.shape[2]
    return dim % 8 == 0 and dim > 2 * steps[0].cos.shape[1]


@jax.jit
def apply_rope(x: Array, step: Rotate) -> Array:
    tokens, heads, dim = x.shape
    rope_dim = 2 * step.cos.shape[1]
    threads = rope_dim // 8

    def rows_rope(step: Rotate, x: Ref) -> None:
        thread = lax.axis_index("block") * WARPGROUP + simt.thread_id()
        vector = lax.div(thread, threads)
        lane = lax.rem(thread, threads)
        token = lax.div(vector, heads)
        first = lax.rem(vector, heads) * dim + (0 if step.first else dim - rope_dim)

        @pl.when(token < tokens)
        def _() -> None:
            mine = _Thread(Lanes(threads, lane, None), 8, token, first + 8 * lane, token < tokens)
            mine.end(None, mine.apply(step, mine.begin(x)), [x], token)

    return launch(rows_rope, step, out_type=[], blocks=pl.cdiv(tokens * heads * threads, WARPGROUP), in_place=[x])[0]
