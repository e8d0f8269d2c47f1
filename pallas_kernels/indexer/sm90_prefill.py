"""FP8 indexer logits for many tokens of one request, which is bound by the tensor cores.

Keys are the rows of each product. Its 128 columns are a panel of 32 heads of 4 tokens, ordered so that a thread's
columns all belong to one token: the sum over heads then needs no other thread. A block has two panels, and folds one
while the tensor cores work on the other; a second block on the multiprocessor fills the gaps.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import FP8
from pallas_kernels.indexer.gpu import DIM
from pallas_kernels.indexer.sm90_keys import Buffers, Keys, ready_barriers, stream
from pallas_kernels.indexer.sm90_work import Part, Work

HEADS = (32, 64)
PANEL = 128
TILE = 64  # Keys in one tensor-core instruction.
STEP = 256
STAGES = 2


def _fold(dots: Sequence[Array], weights: Sequence[Array], pending: int) -> tuple[Array, Array]:
    """Wait until only `pending` products run, then sum over the heads, for each of this thread's two keys."""
    text = f".reg .f32 x; wgmma.wait_group.sync.aligned {pending}; "
    for i in range(64):
        total = f"${i % 4}"
        weight = f"${68 + i // 4 * 2 + i % 2}"
        text += f"max.f32 x, ${4 + i}, 0f00000000; "
        text += f"mul.f32 {total}, x, {weight}; " if i < 4 else f"fma.rn.f32 {total}, x, {weight}, {total}; "
    totals = simt.ptx(text, *dots, *weights, out=(jnp.float32,) * 4)
    return totals[0] + totals[1], totals[2] + totals[3]


def index_logits(q: Array, keys: Keys, weights: Array, lengths: Array, width: int) -> Array:
    tokens, heads, _ = q.shape
    block_tokens = 2 * PANEL // heads
    work = Work(tokens, block_tokens, STEP)
    panels = [(0, 0), (0, 32)] if heads == 64 else [(0, 0), (4, 0)]  # Each one's first token and first head.

    def score_group(
        q: Ref,
        keys: Keys,
        weights: Ref,
        lengths: Ref,
        out: Ref,
        q_smem: Ref,
        buffers: Buffers,
        first: Array,
        part: Part,
    ) -> None:
        thread = simt.thread_id()
        q_address = simt.shared_address(q_smem, simt.swizzled(FP8))
        keys_address = simt.shared_address(buffers.values, simt.swizzled(FP8))
        key_row = (thread >> 5) * 16 + ((thread & 31) >> 2)
        scales_address = simt.shared_address(buffers.scales) + 4 * key_row

        def clamp(token: Array) -> Array:
            return jnp.minimum(token, tokens - 1)

        my_tokens = [first + offset + (thread & 3) for offset in range(0, block_tokens, 4)]
        my_requests = [keys.pages.requests[clamp(t)] if keys.pages else jnp.int32(0) for t in my_tokens]
        my_lengths = [jnp.where(t < tokens, lengths[clamp(t)], 0) for t in my_tokens]

        def highest(values: list[Array]) -> Array:
            return simt.warp_reduce("max", jnp.maximum(values[0], values[-1]))

        def score_request(left: list[Array]) -> list[Array]:
            """Score one request's keys. A block that spans several comes here once for each."""
            request = highest([jnp.where(n > 0, r, 0) for r, n in zip(my_requests, left, strict=True)])
            now = [jnp.where(r == request, n, 0) for r, n in zip(my_requests, left, strict=True)]
            first_step, steps = part(highest(now))
            pl.when(steps > 0)(lambda: sweep(request, now, first_step, steps))
            return [n - done for n, done in zip(left, now, strict=True)]

        def sweep(request: Array, now: list[Array], first_step: Array, steps: Array) -> None:
            # Column 8j + 2t + e of a panel is head 2j + e of token t.
            row = thread >> 3
            chunk = thread & 7
            head_weights = []
            for p, (token, head) in enumerate(panels):
                source = q.at[
                    clamp(first + token + ((row >> 1) & 3)), head + (row >> 3) * 2 + (row & 1), pl.ds(16 * chunk, 1)
                ]
                copies = (f"cp.async.cg.shared.global [$0+{16 * DIM * i}], [$1+{4 * DIM * i}], 16;" for i in range(8))
                simt.ptx(" ".join(copies), q_address + p * PANEL * DIM + simt.swizzled_offset(row, chunk, DIM), source)
                loads = (f"ld.global.nc.v4.f32 {simt.registers(i, 4)}, [$32+{4 * i}];" for i in range(0, 32, 4))
                source = weights.at[clamp(my_tokens[token // 4]), pl.ds(head, 1)]
                head_weights.append(simt.ptx(" ".join(loads), source, out=(jnp.float32,) * 32))
            simt.finish_copies()
            simt.sync_block()

            longest = highest(now)

            def consume(column: Array, stage: Array) -> None:
                @pl.loop(0, jnp.minimum(longest - column, STEP), step=TILE)
                def _(key: Array) -> None:
                    place = stage * STEP + key
                    dots = [
                        simt.start_product(keys_address + place * DIM, q_address + p * PANEL * DIM, PANEL, DIM, FP8)
                        for p in range(2)
                    ]
                    scales = [simt.load_shared(scales_address + 4 * (place + row), jnp.float32)[0] for row in (0, 8)]
                    sums = [_fold(dots[p], head_weights[p], pending=1 - p) for p in range(2)]
                    if heads == 64:
                        sums = [(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1])]
                    for token, length, pair in zip(my_tokens, now, sums, strict=True):
                        target = out.at[clamp(token), pl.ds(column + key + key_row, 1)]
                        for row, total, scale in zip((0, 8), pair, scales, strict=True):
                            simt.store_global(target, total * scale, offset=row, where=length > 0)

                simt.sync_block()

            stream(keys, buffers, request, first_step, steps, consume)

        lax.while_loop(lambda left: highest(left) > 0, score_request, my_lengths)

    def index_logits_prefill(q: Ref, keys: Keys, weights: Ref, lengths: Ref, *rest: Ref) -> None:
        work.each(lengths, partial(score_group, q, keys, weights, lengths, *rest))

    return launch(
        index_logits_prefill,
        q,
        keys,
        weights,
        lengths,
        out_type=jax.ShapeDtypeStruct((tokens, width), jnp.float32),
        blocks=work.blocks,
        scratch_types=[
            plgpu.SMEM((2 * PANEL, DIM), FP8, transforms=simt.swizzled(FP8)),
            Buffers(
                plgpu.SMEM((STAGES, STEP, DIM), keys.values.dtype, transforms=simt.swizzled(FP8)),
                plgpu.SMEM((STAGES, STEP), jnp.float32),
                ready_barriers(STAGES, STEP, keys.pages),
            ),
        ],
    )
