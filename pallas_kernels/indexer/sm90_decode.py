"""FP8 indexer logits for tokens that share no keys, which is bound by memory. This kernel can be interpreted."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import FP8
from pallas_kernels.indexer.gpu import DIM, share
from pallas_kernels.indexer.sm90_keys import Buffers, Keys, ready_barriers, stream

STEP = 128
STAGES = 2
WAVES = 10
PER_KEY = plgpu.Layout.WGMMA.reduce(1)
PER_HEAD = plgpu.Layout.WGMMA.reduce(0)


def _splits(tokens: int, width: int) -> int:
    """How many blocks share one token's keys, so that even one token fills the GPU."""
    return max(1, min(min(WAVES, 4 * tokens) * multiprocessors() // tokens, width // STEP))


def index_logits(q: Array, keys: Keys, weights: Array, lengths: Array, width: int, interpret: bool) -> Array:
    tokens, heads, _ = q.shape
    splits = _splits(tokens, width)

    def index_logits_decode(
        q: Ref, keys: Keys, weights: Ref, lengths: Ref, out: Ref, q_smem: Any, keys_smem: Any, *rest: Ref
    ) -> None:
        q_bytes, q_fp8 = q_smem
        keys_bytes, keys_fp8 = keys_smem
        scales_smem, ready, q_ready = rest
        token = lax.div(lax.axis_index("block"), splits)
        split = lax.rem(lax.axis_index("block"), splits)
        request = keys.pages.requests[token] if keys.pages else jnp.int32(0)
        first, steps = share(lengths[token], STEP, split, splits, least=1)

        @pl.when(steps > 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(q.at[token], q_fp8 if q.dtype == FP8 else q_bytes, q_ready)
            head_weights = plgpu.load(weights.at[token], layout=PER_HEAD, optimized=False)

            def consume(column: Array, stage: Array) -> None:
                pl.when(column == first * STEP)(lambda: plgpu.barrier_wait(q_ready))

                # Keys are rows and heads are columns, so the sum over heads stays inside a warp.
                def multiply(acc: Ref) -> Array:
                    plgpu.wgmma(acc, keys_fp8.at[stage], q_fp8.transpose((1, 0)))
                    return acc[...]

                dots = pl.run_scoped(multiply, plgpu.ACC((STEP, heads), jnp.float32))
                weighted = jnp.maximum(dots, 0.0) * lax.broadcast_in_dim(head_weights, dots.shape, (1,))
                scales = plgpu.load(scales_smem.at[stage], layout=PER_KEY, optimized=False)
                out[token, pl.ds(column, STEP)] = weighted.sum(axis=1) * scales
                plgpu.commit_smem()  # Also a barrier: every warp has read the stage.

            buffers = Buffers(keys_fp8 if keys.values.dtype == FP8 else keys_bytes, scales_smem, ready)
            stream(keys, buffers, request, first, steps, consume)

    def bytes_or_fp8(*shape: int) -> Any:
        return plgpu.RefUnion(*(plgpu.SMEM(shape, dtype, transforms=simt.swizzled(FP8)) for dtype in (jnp.uint8, FP8)))

    return launch(
        index_logits_decode,
        q,
        keys,
        weights,
        lengths,
        out_type=jax.ShapeDtypeStruct((tokens, width), jnp.float32),
        blocks=tokens * splits,
        scratch_types=[
            bytes_or_fp8(heads, DIM),
            bytes_or_fp8(STAGES, STEP, DIM),
            plgpu.SMEM((STAGES, STEP), jnp.float32),
            ready_barriers(STAGES, STEP, keys.pages),
            plgpu.Barrier(),
        ],
        interpret=interpret,
    )
