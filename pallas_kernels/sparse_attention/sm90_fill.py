"""The warpgroup that fills `sm90_pipelined`'s tiles. It has few registers, so no row passes through them on its way in.

A warp has 16 rows of a tile. Each lane looks one of them up, and eight lanes copy each, four rows at a time. A quantised
row lands as it is in the first of its own columns, and is widened in place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Format, Plain
from pallas_kernels.sparse_attention import sm90_ring, sm90_widen
from pallas_kernels.sparse_attention.sm90_lookup import Lookup
from pallas_kernels.sparse_attention.sm90_ring import COLUMN, EIGHT_ROWS, HEADS, Items, Ring, lane, warp
from pallas_kernels.sparse_attention.source import Source

TURNS = range(4)
TUNE = {"prefetch": True, "evict": True, "early": 0, "l2": False, "ahead": False, "batches": ((7, 0, 1, 2), (3, 4, 5, 6))}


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


def _copy(array: Ref, row_bytes: int, row: Array, target: Array, once: bool = False) -> None:
    """The 16-byte chunks that hold a row, which may start or end halfway through one. Padding gets zeros."""
    text = ".reg .b64 at, policy; .reg .b32 row, size; .reg .pred p; "
    text += f"max.s32 row, $1, 0; mad.wide.u32 at, row, {row_bytes}, $0; mad.wide.u32 at, $3, 16, at; "
    text += "and.b64 at, at, -16; " * bool(row_bytes % 16)
    text += "setp.ge.s32 p, $1, 0; selp.b32 size, 16, 0, p; "
    text += "createpolicy.fractional.L2::evict_first.b64 policy; " * once
    copy = "cp.async.cg.shared.global" + ".L2::cache_hint" * once
    for column, start in enumerate(range(0, row_bytes, 128)):
        if row_bytes - start < 128:
            text += f"setp.lt.s32 p, $3, {pl.cdiv(row_bytes - start, 16)}; @p "
        text += f"{copy} [$2+{column * COLUMN}], [at+{start}], 16, size{', policy' * once}; "
    simt.ptx(text, array, row, target, lane() & 7)


def _copy_plain(array: Ref, rows: Array, ring: Ring, once: bool = False) -> None:
    for turn in TURNS:
        _copy(array, 2 * array.shape[-1], _row_of_turn(rows, turn), _target(ring.tile, turn), once)
    simt.ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", ring.note(sm90_ring.FILLED))


def _load_staged(layout: Format, staging: Array, skipped: Array) -> tuple[Array, ...]:
    pieces = sm90_widen.pieces(layout)
    count = sum(piece.words for piece in pieces)
    text = ".reg .b32 byte, at; "
    first = 0
    for offset, stride, words in pieces:
        text += f"mad.lo.s32 byte, ${count + 1}, {stride}, ${count + 2}; add.s32 byte, byte, {offset % 128}; "
        text += f"and.b32 at, byte, 127; xor.b32 at, at, ${count}; and.b32 byte, byte, 128; mad.lo.s32 at, byte, 8, at; "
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


def is_shrunk(sources: Sequence[Source]) -> bool:
    return not any(isinstance(source.format, Plain) for source in sources)


def _claim(ring: Ring, rows: Array, is_last: Array | bool) -> None:
    ring.wait(sm90_ring.FREE)
    text = ".reg .b32 real; vote.sync.ballot.b32 real, $0, -1; @$1 st.shared.u16 [$2], real; @$1 st.shared.b32 [$3], $4;"
    mask = ring.note(sm90_ring.MASK) + 2 * warp()
    simt.ptx(text, rows >= 0, lane() == 0, mask, ring.note(sm90_ring.IS_LAST), jnp.int32(is_last))
    sm90_ring.arrive(ring.note(sm90_ring.FILLED))


def _prefetch(array: Ref, first: Any, size: int) -> None:
    """Into the L2 cache. `first` indexes the array."""
    for start in range(0, size, 128 * simt.WARPGROUP):
        offset = start + 128 * (simt.thread_id() & (simt.WARPGROUP - 1))
        simt.prefetch(array.at[first], offset, offset < size)


def _widen(layout: Format, rows: Array, ring: Ring, shrunk: bool, midway: Callable[[], Any]) -> Any:
    odd_rows = simt.ptx("vote.sync.ballot.b32 $0, $1, -1;", rows & 1 == 1, out=(jnp.int32,))[0] << 3 >> (lane() >> 3)
    early = TUNE["early"]

    def load(turn: int) -> tuple[Array, ...]:
        if not early or turn < early:
            simt.ptx(f"cp.async.wait_group {TURNS[-1] - turn};")
        skipped = odd_rows >> 4 * turn & 8 if layout.row_bytes % 16 else 0
        return _load_staged(layout, _staging(ring.tile, turn), skipped)

    loaded = None
    for turn in TURNS:
        if turn == (early or 2):
            if early:
                simt.ptx("cp.async.wait_group 0;")
            result = midway()
        loaded = loaded or load(turn)
        if turn == 0:
            sm90_ring.mark(3)
        for groups in TUNE["batches"]:
            words = [sm90_widen.widen(layout, loaded, lane() & 7, g, shrunk) for g in groups]
            # This keeps the compiler from making each store's words in the last one's registers, which waits for it.
            simt.ptx("pmevent 0;")
            if groups is TUNE["batches"][-1]:
                loaded = load(turn + 1) if turn < 3 and TUNE["ahead"] and turn + 1 != early else None
            for g, four in zip(groups, words, strict=True):
                simt.store_shared(_target(ring.tile, turn) + g * COLUMN, *four)
    simt.ptx("fence.proxy.async.shared::cta; mbarrier.arrive.shared.b64 _, [$0];", ring.note(sm90_ring.FILLED))
    return result


def fill(items: Items, q: Ref, sources: Sequence[Source], tables: Sequence[Ref], ring: Ring) -> None:
    """`tables` have a row for each token, which other warpgroups will read."""
    formats = list(dict.fromkeys(source.format for source in sources))

    def start(lookup: Lookup, step: Array, stop: Array, rows: Array, ring: Ring) -> None:
        def copy(n: int) -> None:
            if isinstance(sources[n].format, Plain):
                _copy_plain(sources[n].rows, rows, ring)
            else:
                _stage(sources[n], rows, ring)

        _claim(ring, rows, step == stop - 1)
        if not TUNE["early"]:
            sm90_ring.mark(1)
        lookup.in_source(step, copy)

    def one_step(lookup: Lookup, stop: Array, step: Array, carry: tuple) -> tuple:
        rows, entries, has_started, *place = carry
        here = Ring(ring.base, *place)
        next_rows = lookup.start_row(step + 1, entries)
        entries = lookup.entry(step + 2)
        sm90_ring.mark(0)
        pl.when(~has_started if TUNE["early"] else True)(partial(start, lookup, step, stop, rows, here))
        sm90_ring.mark(2)

        def midway() -> tuple[Array, Array]:
            rows = next_rows()
            if not TUNE["early"]:

                def prefetch(n: int) -> None:
                    size = sources[n].format.row_bytes
                    for line in range(0, size + 127, 256):
                        offset = jnp.minimum(line + 8 * (lane() & 16), size - 1)
                        simt.prefetch(sources[n].rows.at[rows], offset, rows >= 0)

                if TUNE["l2"]:
                    lookup.in_source(step + 1, prefetch)
                return rows, has_started
            can_start = sm90_ring.in_any_lane((step + 1 < stop) & here.next().has_passed(sm90_ring.FREE))
            pl.when(can_start)(partial(start, lookup, step + 1, stop, rows, here.next()))
            return rows, can_start

        def finish(layout: Format) -> tuple[Array, Array]:
            if isinstance(layout, Plain):
                sm90_ring.mark(3)
                return next_rows(), jnp.bool_(False)
            return _widen(layout, rows, here, is_shrunk(sources), midway)

        kinds = (jnp.where(lookup.source_at(step) == n, formats.index(s.format), 0) for n, s in enumerate(sources))
        rows, has_started = lax.switch(sum(kinds), [partial(finish, layout) for layout in formats])
        sm90_ring.mark(4)
        return rows, entries, has_started, *here.next()[1:]

    def work(index: Array, ring: Ring) -> Ring:
        token, first_head, split = items[index]
        lookup = Lookup(sources, token, _own_row())
        each = lax.div(lookup.steps + items.splits - 1, items.splits)
        first = split * each
        stop = jnp.maximum(jnp.minimum(first + each, lookup.steps), first + 1)  # With nothing to read, a step of padding.
        entries = lookup.entry(first), lookup.entry(first + 1)

        head = first_head + _own_row()
        q_rows = jnp.where(head < items.heads, token * items.heads + head, -1)
        sm90_ring.mark(5)
        _claim(ring, q_rows, False)
        sm90_ring.mark(6)
        _copy_plain(q, q_rows, ring, once=TUNE["evict"])
        rows = lookup.start_row(first, entries[0])

        if len(items) > items.blocks:
            ahead = items[jnp.minimum(index + items.blocks, len(items) - 1)]
            for table in *tables, *(source.indices for source in sources if source.indices is not None):
                _prefetch(table, ahead.token, 4 * table.shape[1])
            for source in sources:
                simt.ptx("prefetch.global.L1 [$0];", source.lengths.at[pl.ds(ahead.token, 1)])
            if TUNE["prefetch"]:
                _prefetch(q, (ahead.token, ahead.first_head), 2 * (items.heads % HEADS or HEADS) * q.shape[2])

        sm90_ring.mark(7)
        carry = rows(), entries[1], jnp.bool_(False), *ring.after_queries()[1:]
        return Ring(ring.base, *lax.fori_loop(first, stop, partial(one_step, lookup, stop), carry)[3:])

    items.each(work, ring)
    simt.ptx("cp.async.wait_all;")
