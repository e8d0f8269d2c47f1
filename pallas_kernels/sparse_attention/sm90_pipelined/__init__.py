"""Sparse attention on Hopper for rows of 512, with most of the queries in registers.

That leaves shared memory room for three tiles of 64 rows, and spares its bandwidth. Four warpgroups work on different
tiles at once. One fills them, one scores them, and two mix half of the values each. The queries' norm and RoPE, and the
result's RoPE, are done in registers on the way.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.rows import Merge, Norm, Rotate, Rows
from pallas_kernels.sparse_attention import sm90, sm90_widen
from pallas_kernels.sparse_attention.sm90 import HEADS
from pallas_kernels.sparse_attention.sm90_gather import ROWS
from pallas_kernels.sparse_attention.sm90_pipelined import registers, ring
from pallas_kernels.sparse_attention.sm90_pipelined.fill import Filler, is_shrunk
from pallas_kernels.sparse_attention.sm90_pipelined.items import Items
from pallas_kernels.sparse_attention.sm90_pipelined.mix import Mixer
from pallas_kernels.sparse_attention.sm90_pipelined.ring import DIM, Ring
from pallas_kernels.sparse_attention.sm90_pipelined.score import Scorer
from pallas_kernels.sparse_attention.source import Source

SCORING, MIXING, FILLING = 144, 160, 48  # Registers. The first 24 cannot hold a product's operands.


def suits(q: Any, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int) -> bool:
    """It takes each head's largest score before scaling it."""
    fits = q.shape[2] == value_dim == DIM and scale > 0
    return fits and sm90.unsupported_reason(q, sources, sink, scale, value_dim) is None


def _is_last_column(step: Any) -> bool:
    return isinstance(step, Rotate) and step.interleaved and not step.first and step.cos.shape[1] == 32


def suits_rotated(q: Rows, out_rope: Rotate | None, *others: Any) -> bool:
    match q.steps:
        case [rope] | [Norm(weight=None), rope] if not callable(q.start):
            return _is_last_column(rope) and _is_last_column(out_rope) and suits(q.start, *others)
    return False


def attend(q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, _: int) -> Array | Merge:
    return launch_kernel(q, sources, sink, scale)


def attend_rotated(
    q: Rows, out_rope: Rotate, sources: Sequence[Source], sink: Weight | None, scale: float, _: int
) -> Array | Merge:
    norm_eps = q.steps[0].eps if isinstance(q.steps[0], Norm) else None
    return launch_kernel(q.start, sources, sink, scale, norm_eps, q.steps[-1], out_rope)


@partial(jax.jit, static_argnames=("scale", "norm_eps"))
def launch_kernel(
    q: Array,
    sources: Sequence[Source],
    sink: Weight | None,
    scale: float,
    norm_eps: float | None = None,
    q_rope: Rotate | None = None,
    out_rope: Rotate | None = None,
) -> Array | Merge:
    tokens, heads, _ = q.shape
    items = Items.of(tokens, heads, sum(pl.cdiv(source.slots, ROWS) for source in sources), multiprocessors())
    unit = 1 / sm90_widen.SHRINK if is_shrunk(sources) else 1.0

    def sparse_attention_pipelined(q: Ref, sources: Any, sink: Ref, q_rope: Any, out_rope: Any, *refs: Ref) -> None:
        out, *others, smem = refs
        log_totals = others[0] if others else None
        registers.declare()
        base = simt.shared_address(smem)
        ring.init_barriers(base)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == 0)
        def _() -> None:
            plgpu.set_max_registers(SCORING, action="increase")
            items.each(Scorer(items, scale * unit, unit, sink, norm_eps, q_rope, log_totals).work, Ring.start(base))

        @pl.when((warpgroup == 1) | (warpgroup == 2))
        def _() -> None:
            plgpu.set_max_registers(MIXING, action="increase")
            items.each(Mixer(items, warpgroup - 1, out_rope, out).work, Ring.start(base))

        @pl.when(warpgroup == 3)
        def _() -> None:
            plgpu.set_max_registers(FILLING, action="decrease")
            filler = Filler(items, q, sources, jax.tree.leaves((q_rope, out_rope)))
            items.each(filler.work, Ring.start(base, phases=0b111))  # Every tile starts free.
            simt.ptx("cp.async.wait_all;")

    out_types = [jax.ShapeDtypeStruct((items.splits, *q.shape), q.dtype)]
    if items.splits > 1:
        out_types.append(jax.ShapeDtypeStruct((items.splits, tokens, items.head_blocks * HEADS), jnp.float32))
    out, *log_totals = launch(
        sparse_attention_pipelined,
        q,
        list(sources),
        sink,
        q_rope,
        out_rope,
        out_type=out_types,
        blocks=items.blocks,
        warpgroups=4,
        scratch_types=[ring.scratch()],
        approx_math=True,
    )
    return Merge(out, *log_totals) if log_totals else out[0]
