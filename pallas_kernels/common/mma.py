"""The instructions that portable kernels are made of: `cp.async`, `ldmatrix` and `mma.sync`, which Ampere introduced.

Each function gives PTX for `simt.ptx`, from the names of registers. Tracing costs by the call, so a kernel joins a
whole tile's instructions into one.

A warp multiplies `a[16, k]` by `b[8, k].T`, where k is 32 bytes. Lane l holds bytes `4 * (l % 4)` on of row `l // 4`:

    a    four words: rows 0-7 and then rows 8-15 of the first 16 bytes, and the same of the last 16
    b    two words: the first 16 bytes and the last
    sums four floats: columns `2 * (l % 4)` and the next of row `l // 4`, and the same of 8 rows further down
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

type Names = Sequence[str]

COMMIT = "cp.async.commit_group; "

_SHAPES = {
    jnp.dtype(jnp.bfloat16): "m16n8k16.row.col.f32.bf16.bf16.f32",
    jnp.dtype(jnp.float16): "m16n8k16.row.col.f32.f16.f16.f32",
    jnp.dtype(jnp.float8_e4m3fn): "m16n8k32.row.col.f32.e4m3.e4m3.f32",  # From sm_89 on.
}


def names(prefix: str, count: int, first: int = 0) -> list[str]:
    """Registers declared as `.reg .b32 prefix<n>`, or with the prefix "$" the operands."""
    return [f"{prefix}{first + i}" for i in range(count)]


def vector(registers: Names) -> str:
    return "{" + ", ".join(registers) + "}"


def multiply(sums: Names, a: Names, b: Names, start: Names | None = None, dtype: DTypeLike = jnp.bfloat16) -> str:
    """`sums = start + a @ b.T`. By default `start` is `sums`, and an empty one is zeros."""
    start = sums if start is None else start or ["0f00000000"] * 4
    return f"mma.sync.aligned.{_SHAPES[jnp.dtype(dtype)]} {', '.join(map(vector, (sums, a, b, start)))}; "


def load_matrices(words: Names, address: str, plus: int = 0, transpose: bool = False) -> str:
    """One, two or four matrices of 8 rows by 16 bytes, a word of each. Lane `8 * i + r` points at row r of matrix i.

    Rows must begin in different banks to be read at once. `transpose` turns each matrix, as 16-bit values.
    """
    shape = f"m8n8.x{len(words)}{'.trans' * transpose}"
    return f"ldmatrix.sync.aligned.{shape}.shared.b16 {vector(words)}, [{address}+{plus}]; "


def a_place(lane: Array) -> tuple[Array, Array]:
    """The row and the 16-byte chunk that a lane points at, for `load_matrices` to give an `a`."""
    return lane & 15, lane >> 4


def b_place(lane: Array) -> tuple[Array, Array]:
    """The same for two `b`, of rows 0-7 and 8-15. When transposing, the two functions change places."""
    return (lane & 7) + (lane >> 4) * 8, (lane >> 3) & 1


def copy(target: str, source: str, size: int = 16, present: str | None = None) -> str:
    """Start copying 4, 8 or 16 aligned bytes to shared memory. Bytes past the first `present` become zeros, unread."""
    cache = "cg" if size == 16 else "ca"  # Only the largest copies can skip the L1 cache.
    return f"cp.async.{cache}.shared.global [{target}], [{source}], {size}{f', {present}' if present else ''}; "


def wait(pending: int) -> str:
    """Wait for all but the last `pending` groups that this thread has committed. Other threads need a barrier next."""
    return f"cp.async.wait_group {pending}; "
