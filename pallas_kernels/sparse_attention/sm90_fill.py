"""The warpgroup that fills `sm90_pipelined`'s tiles. It has few registers, so no row passes through them on its way in.

A warp has 16 rows of a tile. Each lane looks one of them up, and eight lanes copy each, four rows at a time. A quantised
row lands as it is in the first of its own columns, and is widened in place.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Format, Plain
from pallas_kernels.sparse_attention import sm90_ring, sm90_widen
from pallas_kernels.sparse_attention.sm90_gather import ROWS, start_entry, start_row
from pallas_kernels.sparse_attention.sm90_ring import COLUMN, EIGHT_ROWS, HEADS, Items, Ring, lane, warp
from pallas_kernels.sparse_attention.source import Source

TURNS = range(4)
TUNE = {"prefetch": True, "evict": True, "early": 0, "l2": False, "ahead": True, "gap": True, "batches": ((7, 0, 1, 2, 3), (4, 5, 6))}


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


def _in_request(source: Source, token: Array) -> Source:
    """So that its request is looked up once."""
    if source.pages is None:
        return source
    return replace(source, pages=replace(source.pages, requests=_Same(source.pages.requests[token])))


class _Same:
    def __init__(self, value):
        self.value = value

    def __getitem__(self, _):
        return self.value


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


def fill(items: Items, q: Ref, sources: Sequence[Source], tables: Sequence[Ref], ring: Ring) -> None:
    """`tables` have a row for each token, which other warpgroups will read."""

    def step(source: Source, token: Array, last: Array, bound: Array, i: Array, carry: tuple) -> tuple:
        rows, entries, is_staged, *place = carry
        here = Ring(ring.base, *place)
        # A row number takes two loads, so each is made a step before its use.
        next_rows = start_row(source, token, entries)
        next_entries = start_entry(source, token, (i + 2) * ROWS + _own_row())
        if isinstance(source.format, Plain):
            sm90_ring.mark(0)
            _claim(here, rows, i == last)
            sm90_ring.mark(1)
            _copy_plain(source.rows, rows, here)
            sm90_ring.mark(4)
            return next_rows(), next_entries(), is_staged, *here.next()[1:]

        def stage(rows: Array, ring: Ring, i: Array) -> None:
            _claim(ring, rows, i == last)
            _stage(source, rows, ring)

        sm90_ring.mark(0)
        if TUNE["early"]:
            pl.when(~is_staged)(partial(stage, rows, here, i))
        else:
            _claim(here, rows, i == last)
            sm90_ring.mark(1)
            _stage(source, rows, here)
        sm90_ring.mark(2)
        odd_rows = simt.ptx("vote.sync.ballot.b32 $0, $1, -1;", rows & 1 == 1, out=(jnp.int32,))[0] << 3 >> (lane() >> 3)
        layout = source.format

        def load(turn: int) -> tuple[Array, ...]:
            if not TUNE["early"] or turn <= TUNE["early"]:
                simt.ptx(f"cp.async.wait_group {TURNS[-1] - turn};")
            skipped = odd_rows >> 4 * turn & 8 if layout.row_bytes % 16 else 0
            return _load_staged(layout, _staging(here.tile, turn), skipped)

        loaded = load(0)
        sm90_ring.mark(3)
        for turn in TURNS:
            if turn == (TUNE["early"] or 2):
                rows = next_rows()
            if turn == TUNE["early"] > 0:
                simt.ptx("cp.async.wait_group 0;")
                is_staged = sm90_ring.in_any_lane((i + 1 < bound) & here.next().has_passed(sm90_ring.FREE))
                pl.when(is_staged)(partial(stage, rows, here.next(), i + 1))
                if not TUNE["ahead"] or TUNE["gap"]:
                    loaded = load(turn)
            elif turn and not TUNE["ahead"]:
                loaded = load(turn)
            if turn == 2 and TUNE["l2"] and not TUNE["early"]:
                for line in range(0, layout.row_bytes + 127, 256):
                    offset = jnp.minimum(line + 8 * (lane() & 16), layout.row_bytes - 1)
                    simt.prefetch(source.rows.at[rows], offset, rows >= 0)
            for groups in TUNE["batches"]:
                words = [sm90_widen.widen(layout, loaded, lane() & 7, g, is_shrunk(sources)) for g in groups]
                simt.ptx("pmevent 0;")
                if groups is TUNE["batches"][-1] and turn < 3 and TUNE["ahead"] and not (TUNE["gap"] and turn + 1 == TUNE["early"]):
                    loaded = load(turn + 1)
                for g, four in zip(groups, words):
                    simt.store_shared(_target(here.tile, turn) + g * COLUMN, *four)
        simt.ptx("fence.proxy.async.shared::cta; mbarrier.arrive.shared.b64 _, [$0];", here.note(sm90_ring.FILLED))
        sm90_ring.mark(4)
        return rows, next_entries(), is_staged, *here.next()[1:]

    def work(index: Array, ring: Ring) -> Ring:
        token, first_head, split = items[index]
        source_steps = [lax.div(jnp.clip(s.lengths[token], 0, s.slots) + ROWS - 1, ROWS) for s in sources]
        total = sum(source_steps[1:], source_steps[0])
        each = lax.div(total + items.splits - 1, items.splits)
        steps = jnp.maximum(jnp.minimum(each, total - split * each), 1)  # With nothing to read, one step of padding.
        firsts = [split * each - sum(source_steps[:n]) for n in range(len(sources))]
        starts = [jnp.maximum(first, 0) for first in firsts]
        entries = [
            [start_entry(source, token, (start + i) * ROWS + _own_row()) for i in range(2)]
            for source, start in zip(sources, starts, strict=True)
        ]

        head = first_head + _own_row()
        q_rows = jnp.where(head < items.heads, token * items.heads + head, -1)
        sm90_ring.mark(5)
        _claim(ring, q_rows, False)
        sm90_ring.mark(6)
        _copy_plain(q, q_rows, ring, once=TUNE["evict"])
        place = ring.after_queries()[1:]
        found = [(start_row(s, token, now())(), later()) for s, (now, later) in zip(sources, entries, strict=True)]

        if len(items) > items.blocks:
            ahead = items[jnp.minimum(index + items.blocks, len(items) - 1)]
            for table in *tables, *(source.indices for source in sources if source.indices is not None):
                _prefetch(table, ahead.token, 4 * table.shape[1])
            if TUNE["prefetch"]:
                heads = min(items.heads, HEADS) if items.heads < HEADS else items.heads % HEADS or HEADS
                _prefetch(q, (ahead.token, ahead.first_head), 2 * heads * q.shape[2])

        sm90_ring.mark(7)
        for n, source in enumerate(sources):
            stop = firsts[n] + steps
            bound = stop if source is sources[-1] else jnp.minimum(stop, source_steps[n])
            place = lax.fori_loop(starts[n], bound, partial(step, _in_request(source, token), token, stop - 1, bound), (*found[n], jnp.bool_(False), *place))[3:]
        return Ring(ring.base, *place)

    items.each(work, ring)
    simt.ptx("cp.async.wait_all;")
