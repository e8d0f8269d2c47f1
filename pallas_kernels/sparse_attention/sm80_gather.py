"""Finds a token's rows, and brings them into shared memory as bfloat16.

Eight neighbouring threads move a row, each a chunk of every 128 bytes. A quantised row is first staged as it is stored.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import fp4, mma, simt
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.instructions import mul_bf16x2
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Format, Fp8Rows
from pallas_kernels.scaled_rows import Fp4Rows, MxFp8Rows
from pallas_kernels.sparse_attention.source import Source

THREADS_PER_ROW = 8
PAIRS = mma.names("x", 4)
# An E4M3 byte, moved to the low end of a bfloat16's exponent, is its value times 2^-120, subnormals included.
E4M3_TO_VALUES = 0x7B807B80


def _read_or_pad(ref: Ref, index: Array, where: Array) -> Array:
    text = simt.address(1) + "mov.b32 $0, -1; @$3 ld.global.nc.b32 $0, [at];"
    return simt.ptx(text, ref, 4 * index, where, out=(jnp.int32,))[0]


def find_rows(source: Source, token: Array, length: Array, slots: Sequence[Array]) -> list[Array]:
    """The rows in a token's slots. Padding, or a slot outside `length`, gives -1. The source's arrays are refs."""
    entries = []
    for slot in slots:
        is_used = (slot >= 0) & (slot < length)
        if source.indices is None:
            entries.append(jnp.where(is_used, slot, -1))
        else:
            entries.append(_read_or_pad(source.indices.at[token], slot, is_used))
    real = [(entry >= 0) & (entry < source.entries) for entry in entries]
    rows = entries
    if pages := source.pages:
        table = pages.table.at[pages.requests[token]]
        found = [_read_or_pad(table, lax.div(x, pages.size), where) for x, where in zip(entries, real, strict=True)]
        rows = [page * pages.size + lax.rem(x, pages.size) for page, x in zip(found, entries, strict=True)]
    return [jnp.where(where, row, -1) for row, where in zip(rows, real, strict=True)]


def staged_bytes(layout: Format) -> int:
    """The room for a staged row. Quantised neighbours lie in opposite halves of the banks."""
    return min(round_up(layout.row_bytes - 64, 128) + 64, 2 * layout.dim)


def _lead(row: Array, row_bytes: int) -> Array | int:
    """FP8 rows are aligned to only 8 bytes. So every other one is copied along with the 8 before it."""
    return 8 * (row & 1) if row_bytes % 16 else 0


def start_copy(rows: Ref, row: Array, target: Array, chunk: Array) -> None:
    """Of a row's bytes, whose first chunk for this thread goes to `target`. Padding reads nothing, and gives zeros."""
    row_bytes = rows.shape[1] * rows.dtype.itemsize
    safe = jnp.maximum(row, 0)
    start = 16 * chunk - _lead(safe, row_bytes)
    text = f".reg .b64 at; mad.wide.s32 at, $1, {row_bytes}, $0; mad.wide.s32 at, $2, 1, at; "
    whole = row_bytes // 128 * 128
    for byte in range(0, whole, 128):
        text += mma.copy(f"$3+{byte}", f"at+{byte}", present="$4")
    if whole < row_bytes:
        text += f".reg .b32 left; .reg .pred p; sub.s32 left, {row_bytes - whole}, $2; setp.gt.s32 p, left, 0; "
        text += "min.s32 left, left, $4; @p " + mma.copy(f"$3+{whole}", f"at+{whole}", present="left")
    simt.ptx(text, rows, safe, start, target, jnp.where(row >= 0, 16, 0))


def widen(layout: Format, row: Array, staged: Array, target: Array, chunk: Array) -> None:
    """From where `start_copy` put a row to its chunks from `target` on. Each thread takes 8 of every 64 channels."""
    staged += _lead(jnp.maximum(row, 0), layout.row_bytes)
    match layout:
        case Fp8Rows():
            narrow, bits, block, scales = layout.fp8_dim, 8, layout.block, layout.scales_offset
        case MxFp8Rows():
            narrow, bits, block, scales = layout.dim, 8, layout.block, layout.dim
        case Fp4Rows():
            narrow, bits, block, scales = layout.dim, 4, layout.block, layout.dim // 2
        case _:
            narrow, bits, block, scales = 0, 8, 64, 0

    # All loads come first, since the compiler will not move one above a store.
    groups = layout.dim // 64
    loads = f".reg .b32 x<4>, stored<{4 * groups}>, scale<{groups}>, e4m3, e2m1; "
    text = f"mov.b32 e4m3, {E4M3_TO_VALUES}; mov.b32 e2m1, {fp4.TO_VALUES}; "
    for group, channel in enumerate(range(0, layout.dim, 64)):
        words = mma.names("stored", 4, 4 * group)
        if channel >= narrow:
            for half in range(2):
                pair = mma.vector(words[2 * half : 2 * half + 2])
                loads += f"ld.shared.v2.b32 {pair}, [$3+{2 * channel - narrow + 8 * half}]; "
            text += f"st.shared.v4.b32 [$0+{2 * channel}], {mma.vector(words)}; "
            continue
        if channel % block == 0:
            scale = f"scale{group}"
            loads += f"ld.shared.u8 {scale}, [$2+{scales + channel // block}]; "
            text += _widen_scale(scale, bits)
        codes = words[: bits // 4]
        loads += f"ld.shared{'.v2' * (bits == 8)}.b32 {mma.vector(codes)}, [$1+{channel * bits // 8}]; "
        text += _widen_values(codes, scale) + f"st.shared.v4.b32 [$0+{2 * channel}], {mma.vector(PAIRS)}; "
    scale_of_chunk = chunk >> (block // 8).bit_length() - 1
    simt.ptx(loads + text, target, staged + bits * chunk, staged + scale_of_chunk, staged + 16 * chunk)


def _widen_scale(scale: str, bits: int) -> str:
    """Into both halves of its register. FP8 values have an E8M0 scale, and FP4 values an E4M3 one."""
    if bits == 8:
        return f"mul.lo.u32 {scale}, {scale}, 0x00800080; "
    return f"mul.lo.u32 {scale}, {scale}, 0x00100010; " + mul_bf16x2(scale, scale, "e4m3")


def _widen_values(codes: mma.Names, scale: str) -> str:
    """One word of FP4 or two of FP8, into `PAIRS`."""
    if len(codes) == 1:
        unit = "e2m1"
        text = fp4.widened(codes[0], PAIRS)
    else:
        unit = "e4m3"
        text = ""
        for i, x in enumerate(PAIRS):
            text += f"prmt.b32 {x}, {codes[i // 2]}, 0, {'0xB3A2' if i % 2 else '0x9180'}; "
            text += f"shl.b32 {x}, {x}, 4; and.b32 {x}, {x}, 0x87F087F0; "
    return text + "".join(mul_bf16x2(x, x, unit) + mul_bf16x2(x, x, scale) for x in PAIRS)


def write_row(out: Ref, row: Array, source: Array, chunk: Array, where: Array) -> None:
    """The reverse of `start_copy`, for bfloat16."""
    row_bytes = 2 * out.shape[1]
    text = f".reg .b32 x<4>; .reg .b64 at; mad.wide.s32 at, $1, {row_bytes}, $0; mad.wide.s32 at, $2, 1, at; "
    for byte in range(0, row_bytes, 128):
        text += f"ld.shared.v4.b32 {mma.vector(PAIRS)}, [$3+{byte}]; "
        text += f"@$4 st.global.v4.b32 [at+{byte}], {mma.vector(PAIRS)}; "
    simt.ptx(text, out, row, 16 * chunk, source, where)
