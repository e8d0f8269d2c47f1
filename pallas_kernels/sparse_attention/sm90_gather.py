"""Brings a step's rows into swizzled shared memory as bfloat16. Hopper's copy engine cannot gather, so threads do.

Thread t of the warpgroup moves chunk t % 8, of 8 values, in every 64 channels of rows t // 8 + 16 i.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Plain
from pallas_kernels.sparse_attention import sm90_widen
from pallas_kernels.sparse_attention.source import Source

ROWS = 64


class Found(NamedTuple):
    """What a thread knows of its next steps. A row number takes two loads, so each is made a step before its use."""

    rows: list[list[Array]]  # For the next step or two; -1 pads.
    entries: list[Array]  # For the step after those.


def _start_entry(source: Source, token: Array, slot: Array) -> Callable[[], Array]:
    """Starts to read a token's slot. The function returned gives its entry, or -1. The source's arrays are refs."""
    entry = slot if source.indices is None else source.indices[token, jnp.minimum(slot, source.slots - 1)]
    length = jnp.minimum(source.lengths[token], source.slots)
    return lambda: jnp.where((slot < length) & (entry >= 0) & (entry < source.entries), entry, -1)


def _start_row(source: Source, token: Array, entry: Array) -> Callable[[], Array]:
    if (pages := source.pages) is None:
        return lambda: entry
    page = pages.table[pages.requests[token], lax.div(jnp.maximum(entry, 0), pages.size)]
    return lambda: jnp.where(entry >= 0, page * pages.size + lax.rem(entry, pages.size), -1)


def _thread() -> tuple[Array, Array]:
    thread = simt.thread_id() & (simt.WARPGROUP - 1)
    return thread >> 3, thread & 7


def _start_entries(source: Source, token: Array, step: Array) -> list[Callable[[], Array]]:
    return [_start_entry(source, token, step * ROWS + _thread()[0] + i) for i in range(0, ROWS, 16)]


def _write_mask(rows: Sequence[Array], mask: Ref) -> None:
    first, chunk = _thread()
    for i, row in enumerate(rows):
        address = simt.shared_address(mask) + 4 * (first + 16 * i)
        simt.store_shared(address, jnp.where(row >= 0, 0.0, -jnp.inf), where=chunk == 0)


def _targets(tile: Ref) -> list[Array]:
    row_bytes = 2 * tile.shape[1]
    first = simt.shared_address(tile, simt.swizzled(jnp.bfloat16)) + simt.swizzled_offset(*_thread(), row_bytes)
    return [first + i * row_bytes for i in range(0, ROWS, 16)]


def _start_copies(source: Source, rows: Sequence[Array], tile: Ref) -> None:
    """For bfloat16 rows. Padding copies no bytes, which fills its row with zeros."""
    groups = range(tile.shape[1] // 64)
    text = " ".join(f"cp.async.cg.shared.global [$0+{1024 * g}], [$1+{128 * g}], 16, $2;" for g in groups)
    for row, target in zip(rows, _targets(tile), strict=True):
        simt.ptx(
            text, target, source.rows.at[jnp.maximum(row, 0), pl.ds(8 * _thread()[1], 1)], jnp.where(row >= 0, 16, 0)
        )


def _prefetch(source: Source, rows: Sequence[Array]) -> None:
    byte = jnp.minimum(128 * _thread()[1], source.format.row_bytes - 1)
    for row in rows:
        simt.ptx("@$0 prefetch.global.L2 [$1];", row >= 0, source.rows.at[row, pl.ds(byte, 1)])


def find_first(source: Source, token: Array, step: Array) -> Found:
    ahead = 1 if isinstance(source.format, Plain) else 2
    *known, last = ([entry() for entry in _start_entries(source, token, step + i)] for i in range(ahead + 1))
    return Found([[_start_row(source, token, entry)() for entry in entries] for entries in known], last)


def move_step(source: Source, token: Array, step: Array, found: Found, claim: Callable, tile: Ref, mask: Ref) -> Found:
    """Fill `tile` and `mask` once `claim` returns."""
    rows, *later = found.rows
    new_rows = [_start_row(source, token, entry) for entry in found.entries]
    new_entries = _start_entries(source, token, step + len(found.rows) + 1)
    if isinstance(source.format, Plain):
        claim()
        _start_copies(source, rows, tile)
    else:
        # These pass through registers, which hold only one step. So the next waits in L2.
        loaded = [sm90_widen.load(source.rows, source.format, row, _thread()[1]) for row in rows]
        _prefetch(source, later[0])
        claim()
        for values, target in zip(loaded, _targets(tile), strict=True):
            for group in range(source.format.dim // 64):
                simt.store_shared(target + 1024 * group, *sm90_widen.widen(source.format, values, _thread()[1], group))
    _write_mask(rows, mask)
    simt.finish_copies()
    return Found([*later, [row() for row in new_rows]], [entry() for entry in new_entries])


def interpret_step(source: Source, token: Array, step: Array, _: None, claim: Callable, tile: Ref, mask: Ref) -> None:
    """`move_step`, a row at a time, in plain Pallas."""

    def read(i: Array, done: tuple[Array, Array]) -> tuple[Array, Array]:
        row = _start_row(source, token, _start_entry(source, token, step * ROWS + i)())()
        values = jnp.where(row >= 0, source.format.decode((source.rows[jnp.maximum(row, 0)],)), 0)
        return done[0].at[i].set(values), done[1].at[i].set(jnp.where(row >= 0, 0.0, -jnp.inf))

    claim()
    tile[...], mask[...] = lax.fori_loop(0, ROWS, read, (jnp.zeros(tile.shape, tile.dtype), jnp.zeros(ROWS)))
    plgpu.commit_smem()
