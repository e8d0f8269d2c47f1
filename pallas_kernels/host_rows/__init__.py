"""Rows of a table that is too large for the device, read from inside a program."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt32

from pallas_kernels import dispatch
from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.dispatch import Backend
from pallas_kernels.host_rows import sm80
from pallas_kernels.host_rows.table import HostTable

__all__ = ["HostTable", "read_rows", "reads_in_place"]


def _by_callback(table: HostTable, _: Array, rows: Array) -> Array:
    found = jax.ShapeDtypeStruct((*rows.shape, table.row_bytes), jnp.uint8)
    return jax.pure_callback(table.take, found, rows, vmap_method="expand_dims")


READ = Op(
    "host_rows",
    Implementation("sm80", sm80.read_rows, sm80.unsupported_reason),
    Implementation("xla", _by_callback),
    Implementation("reference", _by_callback),
)


def read_rows(
    table: HostTable, addresses: UInt32[Array, "pieces 2"], rows: Int[Array, "..."], *, backend: Backend = "auto"
) -> Array:
    """`table[rows]`, for rows that exist. `addresses` are the table's.

    The GPU kernel needs the pieces page-locked. Every other back end calls the host, and waits for it.
    """
    found = READ(table, addresses, rows, backend=backend)
    if table.dtype.itemsize > 1:
        found = found.reshape(*rows.shape, table.width, -1)
    return lax.bitcast_convert_type(found, table.dtype)


def reads_in_place(table: HostTable, backend: Backend) -> bool:
    """Whether `read_rows` takes the GPU kernel."""
    has_kernel = any(row.target in dispatch.gpu_targets() and not row.unsupported_reason(table) for row in READ.table)
    return backend in ("auto", "gpu") and has_kernel and not dispatch.withheld_reason(READ.name)
