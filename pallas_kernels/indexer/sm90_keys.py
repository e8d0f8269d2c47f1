"""Streams a request's index keys and their scales through shared memory, for both logits kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.paging import Pages
from pallas_kernels.common.simt import Ref
from pallas_kernels.indexer.gather import Gathered


class Keys(NamedTuple):
    """In global memory. With no pages, every token reads the rows in order."""

    values: Ref
    scales: Ref
    pages: Pages | None
    gathered: Gathered | None  # Some requests' keys again, contiguous.


class Buffers(NamedTuple):
    values: Ref  # [stages, step, DIM]
    scales: Ref  # [stages, step]
    ready: tuple[Ref, Ref]  # For contiguous keys, and for pages, which can take more copies.


def _pieces(step: int, pages: Pages | None) -> int:
    return max(1, step // pages.size) if pages else 1


def ready_barriers(stages: int, step: int, pages: Pages | None) -> tuple[Any, ...]:
    return tuple(plgpu.Barrier(num_arrivals=2 * n, num_barriers=stages) for n in (1, _pieces(step, pages)))


def stream(
    keys: Keys, buffers: Buffers, request: Array, first: Array, count: Array, consume: Callable[[Array, Array], None]
) -> None:
    """Call `consume(column, stage)` on `count` steps of keys. It returns only when no warp needs the stage."""
    stages, step = buffers.scales.shape

    def run(values: Ref, scales: Ref, ready: Ref, locate: Callable[[Array], list[Array]]) -> None:
        def fetch(rows: list[Array], stage: Array) -> None:
            piece = step // len(rows)
            for j, row in enumerate(rows):
                for source, buffer in (values, buffers.values), (scales, buffers.scales):
                    target = buffer.at[stage, pl.ds(j * piece, piece)]
                    plgpu.copy_gmem_to_smem(source.at[pl.ds(row, piece)], target, ready.at[stage])

        pl.loop(0, jnp.minimum(count, stages))(lambda i: fetch(locate((first + i) * step), i))

        @pl.loop(0, count)
        def _(i: Array) -> None:
            stage = lax.rem(i, stages)
            column = (first + i) * step
            rows = locate(column + stages * step)  # Early, so that the page table's latency passes during the work.
            plgpu.barrier_wait(ready.at[stage])
            consume(column, stage)
            pl.when(i + stages < count)(lambda: fetch(rows, stage))

    pages = keys.pages
    gathered = keys.gathered
    if pages is None:
        return run(keys.values, keys.scales, buffers.ready[0], lambda column: [column])

    def in_pages(column: Array) -> list[Array]:
        piece = step // _pieces(step, pages)
        columns = [jnp.minimum(column + start, pages.capacity - piece) for start in range(0, step, piece)]
        return [pages.table[request, lax.div(c, pages.size)] * pages.size + lax.rem(c, pages.size) for c in columns]

    if gathered is None:
        return run(keys.values, keys.scales, buffers.ready[1], in_pages)
    start = gathered.starts[request]
    lax.cond(
        start >= 0,
        lambda: run(gathered.keys, gathered.scales, buffers.ready[0], lambda column: [start + column]),
        lambda: run(keys.values, keys.scales, buffers.ready[1], in_pages),
    )
