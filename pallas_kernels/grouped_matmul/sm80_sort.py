"""A counting sort of tokens' rows by expert, in two launches: one block finds the places, and one a token fills them.

Atomics order an expert's rows differently on each run. No result follows that order, since rows are multiplied apart.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import QuantisedActivations

type Activations = Array | QuantisedActivations

THREADS = 1024  # Of the block that finds the places. Each adds up one expert's rows.
LOADS = 8  # Choices that a thread has in flight.
CHUNK = 16  # Bytes that a thread copies at once.


def _row_bytes(x: Activations) -> int:
    values = x.values if isinstance(x, QuantisedActivations) else x
    return values.shape[1] * values.dtype.itemsize


def unsupported_reason(x: Activations, chosen: Array, experts: int) -> str | None:
    if experts > THREADS:
        return f"{experts} experts are more than {THREADS}"
    if _row_bytes(x) % CHUNK:
        return f"rows of {_row_bytes(x)} bytes are not a multiple of {CHUNK}"
    return None


@partial(jax.jit, static_argnames="experts")
def sort_rows(x: Activations, chosen: Array, experts: int) -> tuple[Activations, Array, Array]:
    sizes, places = find_places(chosen.ravel(), experts)
    places = places.reshape(chosen.shape)
    return _copy_to_places(x, places), sizes, places


def find_places(chosen: Array, experts: int) -> tuple[Array, Array]:
    """A choice that is no expert gets the place -1."""
    rows = len(chosen)

    def expert_places(chosen: Ref, sizes: Ref, places: Ref, cursors: Ref, warp_totals: Ref) -> None:
        thread = simt.thread_id()
        lane = thread & (WARP - 1)
        warp = thread >> 5
        cursors = simt.shared_address(cursors)
        warp_totals = simt.shared_address(warp_totals)

        def each_choice(visit: Callable[[Array, Array, Array], None]) -> None:
            """`visit` is given a row, the address of its expert's cursor, and whether it has an expert."""

            @pl.loop(0, pl.cdiv(rows, LOADS * THREADS))
            def _(batch: Array) -> None:
                mine = [(batch * LOADS + i) * THREADS + thread for i in range(LOADS)]
                choices = [chosen[jnp.minimum(row, rows - 1)] for row in mine]
                for row, expert in zip(mine, choices, strict=True):
                    visit(row, cursors + 4 * expert, (row < rows) & (expert >= 0) & (expert < experts))

        def count(row: Array, cursor: Array, real: Array) -> None:
            simt.ptx("@$0 red.shared.add.s32 [$1], 1;", real, cursor)

        def place(row: Array, cursor: Array, real: Array) -> None:
            (found,) = simt.ptx("mov.b32 $0, -1; @$1 atom.shared.add.s32 $0, [$2], 1;", real, cursor, out=(jnp.int32,))
            simt.write(places, 4 * row, [found], row < rows)

        simt.store_shared(cursors + 4 * thread, jnp.int32(0))
        simt.sync_block()
        each_choice(count)
        simt.sync_block()

        (size,) = simt.load_shared(cursors + 4 * thread, jnp.int32)
        simt.write(sizes, 4 * thread, [size], thread < experts)
        through = simt.warp_cumsum(size)
        simt.store_shared(warp_totals + 4 * warp, through, where=lane == WARP - 1)
        simt.sync_block()
        (warp_total,) = simt.load_shared(warp_totals + 4 * lane, jnp.int32)
        in_earlier_warps = simt.warp_reduce("add", jnp.where(lane < warp, warp_total, 0))
        simt.store_shared(cursors + 4 * thread, in_earlier_warps + through - size)
        simt.sync_block()
        each_choice(place)

    return launch(
        expert_places,
        chosen,
        out_type=(ShapeDtypeStruct((experts,), jnp.int32), ShapeDtypeStruct((rows,), jnp.int32)),
        blocks=1,
        warpgroups=THREADS // WARPGROUP,
        scratch_types=[plgpu.SMEM((THREADS,), jnp.int32), plgpu.SMEM((WARP,), jnp.int32)],
    )


def _copy_to_places(x: Activations, places: Array) -> Activations:
    tokens, active = places.shape
    rows = tokens * active
    chunks = _row_bytes(x) // CHUNK
    values, *scales = jax.tree.leaves(x)

    def expert_rows(values: Ref, scales: list[Ref], places: Ref, out: Ref, *out_scales: Ref) -> None:
        token = lax.axis_index("block")
        thread = simt.thread_id()
        targets = [places[token, i] for i in range(active)]
        mine = [first + thread for first in range(0, chunks, WARPGROUP)]
        words = [simt.read(values.at[token], CHUNK * jnp.minimum(chunk, chunks - 1), CHUNK // 4) for chunk in mine]
        for target in targets:
            row = out.at[jnp.maximum(target, 0)]
            for chunk, own in zip(mine, words, strict=True):
                simt.write(row, CHUNK * chunk, own, (target >= 0) & (chunk < chunks))

        for source, destination in zip(scales, out_scales, strict=True):
            blocks = source.shape[0]
            for first in range(0, blocks, WARPGROUP):
                block = jnp.minimum(first + thread, blocks - 1)
                scale = source[block, token]
                for target in targets:
                    simt.write(destination.at[block], 4 * target, [scale], (target >= 0) & (first + thread < blocks))

    out_type = [ShapeDtypeStruct((rows, values.shape[1]), values.dtype)]
    out_type += [ShapeDtypeStruct((len(part), rows), part.dtype) for part in scales]
    copied = launch(expert_rows, values, scales, places, out_type=out_type, blocks=tokens)
    return jax.tree.unflatten(jax.tree.structure(x), copied)
