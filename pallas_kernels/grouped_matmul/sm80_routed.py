"""The experts' matmul for few rows, on any GPU from Ampere on. Each block looks through them for its own expert's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.formats import MxFp4, Quantised, QuantisedActivations, is_weight_only, merge_parts
from pallas_kernels.matmul import sm80_shapes
from pallas_kernels.matmul.sm80_kernel import Block

MOST_ROWS = 2048
_EARLIER = 1 << 16  # Counts a row that comes before the block's own.


def is_faster(x: Array | QuantisedActivations, both: Sequence[Weight | Quantised], chosen: Array) -> bool:
    """A block takes its expert's tiles in turn, so rows are sorted once a busy expert would have many."""
    if not (sm80_shapes.is_meant() or all(map(is_weight_only, both))):
        return False  # Hopper's own kernels are as fast.
    rows_each = 32 if isinstance(both[0], MxFp4) else 8
    return len(chosen) <= min(MOST_ROWS, rows_each * both[0].shape[0])


def unsupported_reason(x: Array | QuantisedActivations, both: Sequence[Weight | Quantised], _: Array) -> str | None:
    return sm80_shapes.unsupported_reason(x, both[0]) or sm80_shapes.unsupported_reason(x, both[1])


def list_rows(chosen: Ref, slot: Array, experts: int, threads: int, listed: Array) -> tuple[Array, Array]:
    """Writes the rows of this slot's expert from 4 bytes after `listed`, and returns the expert and their count.

    With fewer rows than experts, a slot is a row, and serves its expert unless an earlier row has the same.
    """
    rows = chosen.shape[0]
    thread = simt.thread_id()
    expert, own = (chosen[slot], slot) if rows < experts else (slot, 0)
    theirs = [chosen[jnp.minimum(thread + i, rows - 1)] for i in range(0, rows, threads)]
    simt.store_shared(listed, jnp.int32(0), where=thread == 0)
    simt.sync_block()
    for i, choice in enumerate(theirs):
        row = thread + i * threads

        @pl.when((choice == expert) & (row < rows))
        def _(row: Array = row) -> None:
            added = jnp.where(row < own, _EARLIER, 1)
            (before,) = simt.ptx("atom.shared.add.s32 $0, [$1], $2;", listed, added, out=(jnp.int32,))
            simt.store_shared(listed + 4 + 4 * (before & (_EARLIER - 1)), row)

    simt.sync_block()
    (count,) = simt.load_shared(listed, jnp.int32)
    return expert, jnp.where((count < _EARLIER) & (expert >= 0) & (expert < experts), count, 0)


@jax.jit
def multiply(x: Array | QuantisedActivations, weights: Weight | Quantised, chosen: Array) -> Array:
    """Row r of the result is `x[r // n] @ weights[chosen[r]].T`, where `chosen` is n times as long as `x`."""
    weights = merge_parts(weights)
    x = sm80_shapes.in_form(x, weights)
    experts, outputs, _ = weights.shape
    rows = len(chosen)
    tiling = sm80_shapes.choose_tiling(x, weights, rows, experts, reserved=4 * (rows + 2))
    shape = tiling.shape
    across = pl.cdiv(outputs, shape.outputs)

    def portable_routed_matmul(x: Any, weights: Any, chosen: Ref, out: Ref, scratch: Ref, listed: Ref) -> None:
        block = lax.axis_index("block")
        listed = simt.shared_address(listed)
        expert, count = list_rows(chosen, lax.div(block, across), experts, shape.threads, listed)
        first = lax.rem(block, across) * shape.outputs

        @pl.loop(0, lax.div(count + shape.rows - 1, shape.rows))
        def _(turn: Array) -> None:
            done = turn * shape.rows

            def place(i: Array) -> tuple[Array, Array]:
                (row,) = simt.load_shared(listed + 4 + 4 * jnp.minimum(done + i, count - 1), jnp.int32)
                return lax.div(row, rows // x.shape[0]), row

            matrix = jax.tree.map(lambda part: part.at[expert], weights)
            Block(tiling, x, matrix, out, scratch, first, jnp.minimum(count - done, shape.rows), place=place).run()
            simt.sync_block()

    return launch(
        portable_routed_matmul,
        x,
        weights,
        chosen,
        out_type=jax.ShapeDtypeStruct((rows, outputs), jnp.bfloat16),
        blocks=min(rows, experts) * across,
        warpgroups=shape.threads // WARPGROUP,
        scratch_types=[tiling.scratch(), plgpu.SMEM((rows + 2,), jnp.int32)],
    )
