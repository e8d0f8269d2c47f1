"""The warpgroup that fills the tiles. It has too few registers for rows to wait in.

A warp has 16 rows of a tile. Each lane looks one of them up, and eight lanes copy each, four rows at a time. A
quantised row lands as it is in the first of its own columns, and is widened in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Format, Plain
from pallas_kernels.sparse_attention import sm90_widen
from pallas_kernels.sparse_attention.sm90_pipelined import ring as smem
from pallas_kernels.sparse_attention.sm90_pipelined.items import Items
from pallas_kernels.sparse_attention.sm90_pipelined.lookup import Lookup
from pallas_kernels.sparse_attention.sm90_pipelined.ring import COLUMN, EIGHT_ROWS, Ring, lane, warp
from pallas_kernels.sparse_attention.source import Source

TURNS = range(4)
BATCHES = (7, 0, 1, 2), (3, 4, 5, 6)  # Columns that are stored together. The last holds the most registers.
PAIRS = (0, 1), (2, 3), (4, 5), (6, 7)  # With two formats to widen, larger batches would spill.


def _own_row() -> Array:
    return 16 * warp() + (lane() & 15)


def _row_of_turn(rows: Array, turn: int) -> Array:
    return simt.shuffle(rows, 4 * turn + (lane() >> 3))


def _target(tile: Array, turn: int) -> Array:
    """Of the thread's first chunk."""
    first = tile + simt.swizzled_offset(16 * warp() + (lane() >> 3), lane() & 7, EIGHT_ROWS // 8)
    return (first ^ turn % 2 * (4 * 128 + 4 * 16)) + turn // 2 * EIGHT_ROWS


def _staging(tile: Array, turn: int) -> Array:
    """Byte b of a quantised row lands at this XOR b % 128, in column b // 128. Odd rows begin in other banks."""
    first = tile + 2 * EIGHT_ROWS * warp() + 128 * (lane() >> 3) + 8 * (lane() & 8)
    return first + (turn % 2 * 4 * 128 + turn // 2 * EIGHT_ROWS)


def _copy(array: Ref, row_bytes: int, row: Array, target: Array) -> None:
    """The 16-byte chunks that hold a row, which may start or end halfway through one. Padding gets zeros."""
    text = ".reg .b64 at; .reg .b32 row, size; .reg .pred p; "
    text += f"max.s32 row, $1, 0; mad.wide.u32 at, row, {row_bytes}, $0; mad.wide.u32 at, $3, 16, at; "
    text += "and.b64 at, at, -16; " * bool(row_bytes % 16)
    text += "setp.ge.s32 p, $1, 0; selp.b32 size, 16, 0, p; "
    for column, start in enumerate(range(0, row_bytes, 128)):
        if row_bytes - start < 128:
            text += f"setp.lt.s32 p, $3, {pl.cdiv(row_bytes - start, 16)}; @p "
        text += f"cp.async.cg.shared.global [$2+{column * COLUMN}], [at+{start}], 16, size; "
    simt.ptx(text, array, row, target, lane() & 7)


def _copy_plain(array: Ref, rows: Array, ring: Ring) -> None:
    """The barrier passes once the bytes are in shared memory, where the tensor cores see them."""
    for turn in TURNS:
        _copy(array, 2 * array.shape[-1], _row_of_turn(rows, turn), _target(ring.tile, turn))
    simt.ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", ring.note(smem.FILLED))


def _load_staged(layout: Format, staging: Array, skipped: Array) -> tuple[Array, ...]:
    pieces = sm90_widen.pieces(layout)
    count = sum(piece.words for piece in pieces)
    text = ".reg .b32 byte, at; "
    first = 0
    for offset, stride, words in pieces:
        text += f"mad.lo.s32 byte, ${count + 1}, {stride}, ${count + 2}; add.s32 byte, byte, {offset % 128}; "
        text += (
            f"and.b32 at, byte, 127; xor.b32 at, at, ${count}; and.b32 byte, byte, 128; mad.lo.s32 at, byte, 8, at; "
        )
        load = "ld.shared" + f".v{words}" * (words > 1)
        text += f"{load}.b32 {simt.registers(first, words)}, [at+{offset // 128 * COLUMN}]; "
        first += words
    text = f"bar.warp.sync -1; {text} bar.warp.sync -1;"
    return simt.ptx(text, staging, lane() & 7, skipped, out=(jnp.int32,) * count)


def _stage(source: Source, rows: Array, ring: Ring) -> None:
    for turn in TURNS:
        target = _staging(ring.tile, turn) ^ 16 * (lane() & 7)
        _copy(source.rows, source.format.row_bytes, _row_of_turn(rows, turn), target)
        simt.ptx("cp.async.commit_group;")


def _claim(ring: Ring, rows: Array, is_last: Array | bool) -> None:
    ring.wait(smem.FREE)
    text = (
        ".reg .b32 real; vote.sync.ballot.b32 real, $0, -1; @$1 st.shared.u16 [$2], real; @$1 st.shared.b32 [$3], $4;"
    )
    mask = ring.note(smem.MASK) + 2 * warp()
    simt.ptx(text, rows >= 0, lane() == 0, mask, ring.note(smem.IS_LAST), jnp.int32(is_last))
    smem.arrive(ring.note(smem.FILLED))


def _widen(
    layout: Format,
    rows: Array,
    ring: Ring,
    shrunk: bool,
    batches: Sequence[Sequence[int]],
    meanwhile: Callable[[], None],
) -> None:
    """`meanwhile` runs once the first rows have come."""
    (odd_rows,) = simt.ptx("vote.sync.ballot.b32 $0, $1, -1;", rows & 1 == 1, out=(jnp.int32,))
    for turn in TURNS:
        is_odd = odd_rows >> (lane() >> 3) >> 4 * turn & 1
        simt.ptx(f"cp.async.wait_group {TURNS[-1] - turn};")
        loaded = _load_staged(layout, _staging(ring.tile, turn), layout.row_bytes % 16 * is_odd)
        if turn == 0:
            meanwhile()
        for columns in batches:
            words = [sm90_widen.widen(layout, loaded, lane() & 7, column, shrunk) for column in columns]
            # The compiler moves nothing past this. It would make each store's words in the last one's registers.
            simt.ptx("pmevent 0;")
            for column, four in zip(columns, words, strict=True):
                simt.store_shared(_target(ring.tile, turn) + column * COLUMN, *four)
    simt.ptx("fence.proxy.async.shared::cta; mbarrier.arrive.shared.b64 _, [$0];", ring.note(smem.FILLED))


@dataclass
class Filler:
    items: Items
    q: Ref
    sources: Sequence[Source]
    tables: Sequence[Ref]  # With a row for each token, which other warpgroups will read.

    def copy(self, rows: Array, ring: Ring, n: int) -> None:
        source = self.sources[n]
        if isinstance(source.format, Plain):
            _copy_plain(source.rows, rows, ring)
        else:
            _stage(source, rows, ring)

    def prefetch_rows(self, rows: Array, where: Array, n: int) -> None:
        """Two lanes have each row, and take its lines in turn."""
        pool: Ref = self.sources[n].rows
        row_bytes = pool.shape[1] * pool.dtype.itemsize
        text = f".reg .b64 start, at; .reg .b32 byte; mad.wide.u32 start, $1, {row_bytes}, $0; "
        for first in range(0, row_bytes, 256):
            text += f"add.s32 byte, $2, {first}; min.s32 byte, byte, {row_bytes - 1}; "
            text += "mad.wide.u32 at, byte, 1, start; @$3 prefetch.global.L2 [at]; "
        simt.ptx(text, pool, rows, 8 * (lane() & 16), where & (rows >= 0))

    def step(self, lookup: Lookup, last: Array, step: Array, carry: tuple[Array, Array, Ring]) -> tuple:
        rows, entries, ring = carry
        next_rows = lookup.start_row(step + 1, entries)
        entries = lookup.entry(step + 2)
        _claim(ring, rows, step == last)
        lookup.in_source(step, partial(self.copy, rows, ring))
        formats = [source.format for source in self.sources]
        quantised = dict.fromkeys(one for one in formats if not isinstance(one, Plain))
        batches = PAIRS if len(quantised) > 1 else BATCHES

        def look_ahead() -> None:
            """A chunk's tokens find their rows in the L2 cache, but a decode step's would wait for memory."""
            if self.items.are_few and len(quantised) == 1:  # Two formats leave it no register.
                lookup.in_source(step + 1, partial(self.prefetch_rows, next_rows(), step < last))

        widen = partial(_widen, rows=rows, ring=ring, shrunk=sm90_widen.is_shrunk(self.sources), batches=batches)
        for layout in quantised:
            is_next = reduce(or_, (lookup.source_at(step) == n for n, one in enumerate(formats) if one == layout))
            pl.when(is_next)(partial(widen, layout, meanwhile=look_ahead))
        return next_rows(), entries, ring.next()

    def prefetch(self, token: Array) -> None:
        offset = 128 * (simt.thread_id() & (simt.WARPGROUP - 1))
        for table in *self.tables, *(source.indices for source in self.sources if source.indices is not None):
            simt.prefetch(table.at[token], offset, offset < 4 * table.shape[1])
        for source in self.sources:
            simt.ptx("prefetch.global.L1 [$0];", source.lengths.at[pl.ds(token, 1)])

    def work(self, index: Array, ring: Ring) -> Ring:
        items = self.items
        token, first_head, split = items[index]
        lookup = Lookup(self.sources, token, _own_row())
        each = lax.div(lookup.steps + items.splits - 1, items.splits)
        if items.paired:
            each = jnp.where(items.is_paired(index), (each + 1) >> 1, each)
        first = split * each
        last = jnp.maximum(jnp.minimum(first + each, lookup.steps) - 1, first)  # With nothing to read, it is padding.
        entries = lookup.entry(first), lookup.entry(first + 1)

        head = first_head + _own_row()
        queries = jnp.where(head < items.heads, token * items.heads + head, -1)
        _claim(ring, queries, False)
        _copy_plain(self.q, queries, ring)

        rows = lookup.start_row(first, entries[0])
        if len(items) > items.blocks:
            self.prefetch(items[jnp.minimum(index + items.blocks, len(items) - 1)].token)
        carry = rows(), entries[1], ring.after_queries()
        return lax.fori_loop(first, last + 1, partial(self.step, lookup, last), carry)[2]
