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
from pallas_kernels.rows import Merge, Rotate
from pallas_kernels.sparse_attention import sm90_widen
from pallas_kernels.sparse_attention.sm90 import HEADS
from pallas_kernels.sparse_attention.sm90_gather import ROWS
from pallas_kernels.sparse_attention.sm90_pipelined import registers, ring
from pallas_kernels.sparse_attention.sm90_pipelined.fill import Filler
from pallas_kernels.sparse_attention.sm90_pipelined.items import Items
from pallas_kernels.sparse_attention.sm90_pipelined.mix import Mixer
from pallas_kernels.sparse_attention.sm90_pipelined.ring import Ring
from pallas_kernels.sparse_attention.sm90_pipelined.score import Scorer
from pallas_kernels.sparse_attention.source import Source

SCORING, MIXING, FILLING = 144, 160, 48  # Registers. The first 24 cannot hold a product's operands.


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
    unit = 1 / sm90_widen.SHRINK if sm90_widen.is_shrunk(sources) else 1.0

    def sparse_attention_pipelined(q: Ref, sources: Any, sink: Ref, q_rope: Any, out_rope: Any, *refs: Ref) -> None:
        out, *others, smem = refs
        log_totals = others[0] if others else None
        registers.declare()
        base = simt.shared_address(smem)
        filler = Filler(items, q, sources, jax.tree.leaves((q_rope, out_rope)))
        warpgroup = lax.axis_index("warpgroup")
        if items.are_few:
            pl.when(warpgroup == 1)(lambda: filler.prefetch(items[items.first()].token))
        ring.init_barriers(base)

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
            items.each(filler.work, Ring.start(base, phases=0b111))  # Every tile starts free.
            simt.ptx("cp.async.wait_all;")

        if items.paired:  # The mixers merge between two of the cluster's barriers, which count every warp.
            stands_by = ((warpgroup == 0) | (warpgroup == 3)) & (items.first() < items.paired)
            simt.ptx("@$0 barrier.cluster.arrive.relaxed; @$0 barrier.cluster.wait; " * 2, stands_by)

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
        blocks=items.blocks // items.cluster,
        cluster=items.cluster,
        warpgroups=4,
        scratch_types=[ring.scratch()],
        approx_math=True,
    )
    return Merge(out, *log_totals) if log_totals else out[0]
