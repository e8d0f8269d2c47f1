"""The GPU reads the rows from the host's page-locked memory itself, so the host takes no part in a step."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.host_rows.table import HostTable

# A tensor may start at any byte of its file, so a word is put together from the two aligned ones around it.
READ_WORD = (
    ".reg .b64 at, offset; .reg .b32 odd, low, high; .reg .pred split; "
    "mov.b64 at, {$1, $2}; mad.wide.u32 at, $3, $4, at; cvt.u64.u32 offset, $5; add.s64 at, at, offset; "
    "and.b32 odd, $1, 3; setp.ne.u32 split, odd, 0; and.b64 at, at, -4; mov.b32 high, 0; "
    "ld.global.nc.b32 low, [at]; @split ld.global.nc.b32 high, [at+4]; "
    "shl.b32 odd, odd, 3; shf.r.wrap.b32 $0, low, high, odd;"
)


def unsupported_reason(table: HostTable, *_: Array) -> str | None:
    return f"rows of {table.row_bytes} bytes are not whole words" if table.row_bytes % 4 else None


def read_rows(table: HostTable, addresses: Array, rows: Array) -> Array:
    found = _read(addresses, rows.ravel(), table.row_bytes, table.piece_rows)
    return found.reshape(*rows.shape, table.row_bytes)


@partial(jax.jit, static_argnames=("row_bytes", "piece_rows"))
def _read(addresses: Array, rows: Array, row_bytes: int, piece_rows: int) -> Array:
    words = row_bytes // 4
    count = math.prod(rows.shape)

    def host_rows(addresses: Ref, rows: Ref, out: Ref) -> None:
        thread = lax.axis_index("block") * WARPGROUP + simt.thread_id()
        place = lax.div(thread, words)
        byte = 4 * lax.rem(thread, words)

        @pl.when(place < count)
        def _() -> None:
            row = rows[place]
            low, high = simt.read(addresses, 8 * lax.div(row, piece_rows), 2)
            word = simt.ptx(READ_WORD, low, high, lax.rem(row, piece_rows), row_bytes, byte, out=(jnp.int32,))
            simt.write(out.at[place], byte, word, True)

    out_type = jax.ShapeDtypeStruct((count, row_bytes), jnp.uint8)
    return launch(host_rows, addresses, rows, out_type=out_type, blocks=pl.cdiv(count * words, WARPGROUP))
