"""Streams a request's index keys and their scales through shared memory, for both logits kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.paging import Pages
from pallas_kernels.simt import Ref

DIM = 128
TILE = 64  # Keys in one tensor-core instruction.


class Keys(NamedTuple):
    """In global memory. With no pages, every token reads the rows in order."""

    values: Ref
    scales: Ref
    pages: Pages | None


class Buffers(NamedTuple):
    values: Ref  # [stages, step, DIM]
    scales: Ref  # [stages, step]
    ready: Ref


def copies_per_step(step: int, pages: Pages | None) -> int:
    return max(1, step // pages.size) if pages else 1


def ready_barriers(stages: int, step: int, pages: Pages | None) -> Any:
    return plgpu.Barrier(num_arrivals=2 * copies_per_step(step, pages), num_barriers=stages)


def share(length: Array, step: int, split: Array, splits: int, least: int) -> tuple[Array, Array]:
    """The first step and the number of steps of one of `splits` blocks, each of which takes at least `least`."""
    steps = lax.div(length + step - 1, step)
    each = jnp.maximum(lax.div(steps + splits - 1, splits), least)
    return split * each, jnp.minimum(each, steps - split * each)


def stream(
    keys: Keys, buffers: Buffers, request: Array, first: Array, count: Array, consume: Callable[[Array, Array], None]
) -> None:
    """Call `consume(column, stage)` on `count` steps of keys. It returns only when no warp needs the stage."""
    stages, step = buffers.scales.shape
    pages = keys.pages
    piece = step // copies_per_step(step, pages)

    def locate(i: Array) -> list[Array]:
        column = (first + i) * step
        if pages is None:
            return [column]
        columns = [jnp.minimum(column + start, pages.capacity - piece) for start in range(0, step, piece)]
        return [pages.table[request, lax.div(c, pages.size)] * pages.size + lax.rem(c, pages.size) for c in columns]

    def fetch(rows: list[Array], stage: Array) -> None:
        for j, row in enumerate(rows):
            for source, buffer in (keys.values, buffers.values), (keys.scales, buffers.scales):
                target = buffer.at[stage, pl.ds(j * piece, piece)]
                plgpu.copy_gmem_to_smem(source.at[pl.ds(row, piece)], target, buffers.ready.at[stage])

    pl.loop(0, jnp.minimum(count, stages))(lambda i: fetch(locate(i), i))

    @pl.loop(0, count)
    def _(i: Array) -> None:
        stage = lax.rem(i, stages)
        rows = locate(i + stages)  # Early, so that the page table's latency passes during the work.
        plgpu.barrier_wait(buffers.ready.at[stage])
        consume((first + i) * step, stage)
        pl.when(i + stages < count)(lambda: fetch(rows, stage))
