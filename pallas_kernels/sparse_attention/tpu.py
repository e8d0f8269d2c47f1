"""Sparse attention on a TPU: a grid step for each token, with an online softmax over blocks of rows.

The token's indices and its request's row of the page table are in SMEM. From them the next block's rows are copied,
one by one, while this block is multiplied. A TPU keeps two 16-bit rows in the halves of the same 32-bit words, so a
row comes with its neighbour, which a shift then drops. A source with no indices is copied a page at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common import tpu
from pallas_kernels.common.arrays import LANES, map_tiles, pad_to, round_up
from pallas_kernels.common.stacks import Weight, read
from pallas_kernels.common.tpu import Ref, iota, span
from pallas_kernels.formats import FP8, Plain, TpuFp8Rows
from pallas_kernels.sparse_attention.source import Source, sink_logits

BLOCK = 256
HALF_WORDS = jnp.bfloat16, jnp.uint16  # Other rows are read as float32.
BURST = 8  # Copies that are started without a branch between them, and awaited together.


def unsupported_reason(q: Array, sources: Sequence[Source], *_: Any) -> str | None:
    if q.shape[1] > 256 or q.shape[2] > 2048:
        return f"{q.shape[1]} heads of {q.shape[2]} are over 256 of 2048"
    for source in sources:
        if not isinstance(source.format, Plain | TpuFp8Rows):
            return f"{source.format} is not a TPU's layout"
        if source.indices is not None and source.slots > tpu.MOST_LISTED:
            return f"{source.slots} indices a token are over {tpu.MOST_LISTED}"
        if source.pages and source.pages.size & (source.pages.size - 1 or 1):
            return f"pages of {source.pages.size} rows are not a power of two, from 2 up"
    return next(filter(None, (tpu.unsupported_table_reason(source.pages) for source in sources)), None)


class Reader(NamedTuple):
    """What is known of a source when the kernel is traced."""

    format: Any
    entries: int
    page: int  # Rows in a page, or 0.
    block: int  # Slots in a block.
    copy_rows: int
    copy_slots: int  # How many slots those rows fill.

    @staticmethod
    def of(source: Source) -> "Reader":
        block = min(BLOCK, round_up(source.slots, LANES))
        page = source.pages.size if source.pages else 0
        run = math.gcd(page, block)
        copy = (run, run) if source.indices is None else (2 if source.rows.dtype in HALF_WORDS else 1, 1)
        return Reader(source.format, source.entries, page, block, *copy)


def _floats(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float32)


def _decode(words: Array, layout: TpuFp8Rows) -> Array:
    """`TpuFp8Rows.decode`, 128 channels at a time, of words whose high halves are the stored ones."""
    planes = jnp.concatenate([words[:, :-LANES] >> 16, words[:, :-LANES] >> 24], axis=1)
    values = lax.bitcast_convert_type((planes & 255).astype(jnp.uint8), FP8).astype(jnp.float32)
    tail = _floats(words[:, -LANES:])
    tiles = []
    for start in range(0, layout.dim, LANES):
        channel = start + iota(tail.shape, 1)
        tile = jnp.where(channel < layout.dim, tail, 0)
        for block in range(start // layout.block, -(-min(start + LANES, layout.fp8_dim) // layout.block)):
            lane = (layout.dim + block) % LANES
            end = min((block + 1) * layout.block, layout.fp8_dim)
            scaled = values[:, start : start + LANES] * tail[:, lane : lane + 1]
            tile = jnp.where((channel >= block * layout.block) & (channel < end), scaled, tile)
        tiles.append(tile)
    return jnp.concatenate(tiles, axis=1)


def _unpack(landed: Array, entries: Array, reader: Reader) -> Array:
    """A block's rows in float32. `entries` is [1, block], with -1 for padding, whose rows may be NaN and become 0."""
    entries = jnp.broadcast_to(entries, (LANES, reader.block)).T[:, :1]
    if reader.copy_rows > reader.copy_slots:
        words = (pltpu.bitcast(landed, jnp.int32) >> (entries & 1) * 16) << 16
    elif landed.dtype == jnp.uint16:
        words = landed.astype(jnp.int32) << 16
    else:
        words = lax.bitcast_convert_type(landed.astype(jnp.float32), jnp.int32)
    words = jnp.where(entries >= 0, words, 0)
    return _decode(words, reader.format) if isinstance(reader.format, TpuFp8Rows) else _floats(words)


def _add_source(
    q: Array, reader: Reader, length: Array, refs: dict[str, Ref], landed: Ref, arrived: Ref, scale: float, state: Any
) -> tuple[Array, Array, Array]:
    block = reader.block
    copies = reader.block // reader.copy_slots
    burst = min(BURST, copies)

    def bursts(step: Array) -> Array:
        return pl.cdiv(jnp.minimum(length - step * block, block), burst * reader.copy_slots)

    def fetch(step: Array, slot: Array) -> None:
        def start(first: Array, i: Array) -> None:
            entry = step * block + (first + i) * reader.copy_slots
            row = jnp.clip(refs["listed"][0, entry] if "listed" in refs else entry, 0, reader.entries - 1)
            if reader.page:
                page = refs["table"][0, row >> reader.page.bit_length() - 1]
                row = page * reader.page + (row & reader.page - 1)
            rows = refs["rows"].at[span(row >> reader.copy_rows.bit_length() - 1, reader.copy_rows)]
            pltpu.async_copy(rows, landed.at[slot, span(first + i, reader.copy_rows)], arrived.at[slot])

        pl.loop(0, bursts(step))(lambda i: pl.loop(0, burst, unroll=True)(partial(start, i * burst)))

    def add(step: Array, slot: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = state
        some = landed.at[slot, pl.ds(0, burst * reader.copy_rows)]
        pl.loop(0, bursts(step))(lambda _: pltpu.make_async_copy(some, some, arrived.at[slot]).wait())
        slots = step * block + iota((1, block), 1)
        entries = refs["blocks"][pl.ds(step, 1)] if "blocks" in refs else slots
        real = (slots < length) & (entries >= 0) & (entries < reader.entries)
        rows = _unpack(landed[slot], jnp.where(real, entries, -1), reader).astype(q.dtype)
        scores = jnp.where(real, tpu.dot(q, rows, transposed=True) * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
        decay = jnp.exp(peak - new_peak)
        probs = jnp.exp(scores - new_peak)
        mixed = tpu.dot(probs.astype(q.dtype), rows[:, : out.shape[1]])
        return out * decay + mixed, new_peak, total * decay + probs.sum(1, keepdims=True)

    return tpu.double_buffered(pl.cdiv(length, block), fetch, add, state)


def _kernel(
    scalars: list[Ref], inputs: list[Ref], out: Ref, buffers: list[Ref], *, readers: list[Reader], scale: float
) -> None:
    q, sink, *sources = inputs
    peak = jnp.maximum(sink[...], -1e30)  # The sink is a first key, with no value.
    state = jnp.zeros(out.shape, jnp.float32), peak, jnp.ones_like(peak)
    for reader, (lengths, _), refs, (landed, arrived) in zip(readers, scalars, sources, buffers, strict=True):
        state = _add_source(q[...], reader, lengths[pl.program_id(0)], refs, landed, arrived, scale, state)
    out[...] = (state[0] / state[2]).astype(out.dtype)


def _by_token(*shape: int) -> pl.BlockSpec:
    return pl.BlockSpec((None, *shape), lambda token, _: (token, 0, 0))


def _inputs(number: int, source: Source, reader: Reader) -> tuple[dict[str, Array], dict[str, pl.BlockSpec]]:
    rows = source.rows if source.rows.dtype in HALF_WORDS else source.rows.astype(jnp.float32)
    rows = pad_to(pad_to(rows, round_up(len(rows), reader.copy_rows)), round_up(rows.shape[1], LANES), 1)
    inputs = {"rows": (rows, tpu.IN_HBM)}
    if source.indices is not None:
        indices = pad_to(source.indices.astype(jnp.int32), round_up(source.slots, reader.block), 1)
        blocks = indices.reshape(len(indices), -1, reader.block)
        inputs["listed"] = tpu.row_in_smem(indices, lambda token, _: token)
        inputs["blocks"] = blocks, _by_token(*blocks.shape[1:])
    if source.pages:
        table = source.pages.table.astype(jnp.int32)
        inputs["table"] = tpu.row_in_smem(table, lambda token, scalars: scalars[number][1][token])
    return {name: array for name, (array, _) in inputs.items()}, {name: spec for name, (_, spec) in inputs.items()}


@partial(jax.jit, static_argnames=("scale", "value_dim", "interpret"))
def attend(
    q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int, interpret: bool
) -> Array:
    heads = round_up(q.shape[1], 8)
    dim = round_up(q.shape[2], LANES)
    values = round_up(value_dim, LANES)
    dtype = tpu.operand_dtype(q.dtype, *(source.rows.dtype for source in sources if isinstance(source.format, Plain)))
    readers = [Reader.of(source) for source in sources]

    def tile(per_token: tuple[Array, list]) -> Array:
        q, fields = per_token
        inputs = [
            _inputs(number, replace(source, indices=indices), reader)
            for number, (source, reader, (indices, _)) in enumerate(zip(sources, readers, fields, strict=True))
        ]
        buffers = [
            pltpu.VMEM((2, reader.block // reader.copy_slots * reader.copy_rows, rows.shape[1]), rows.dtype)
            for reader, rows in zip(readers, (arrays["rows"] for arrays, _ in inputs), strict=True)
        ]
        return tpu.launch(
            partial(_kernel, readers=readers, scale=scale),
            [scalars for _, scalars in fields],
            [q, pad_to(sink_logits(sink, q.shape[1]), heads)[:, None], *(arrays for arrays, _ in inputs)],
            grid=(len(q),),
            in_specs=[_by_token(heads, dim), pl.BlockSpec((heads, 1), lambda *_: (0, 0)), *(s for _, s in inputs)],
            out_spec=_by_token(heads, values),
            out_type=jax.ShapeDtypeStruct((len(q), heads, values), dtype),
            scratch=[[(buffer, pltpu.SemaphoreType.DMA((2,))) for buffer in buffers]],
            name="sparse_attention",
            interpret=interpret,
        )

    fields = [(read(s.indices), (jnp.clip(s.lengths, 0, s.slots), s.pages and s.pages.requests)) for s in sources]
    out = map_tiles(tile, (pad_to(pad_to(q.astype(dtype), heads, 1), dim, 2), fields), tpu.MOST_TOKENS)
    return out[:, : q.shape[1], :value_dim].astype(q.dtype)
