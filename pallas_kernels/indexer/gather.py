"""The non-paged path: a long chunk's keys are copied out of their pages, and scored in contiguous memory."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.launch import MULTIPROCESSORS, launch
from pallas_kernels.paging import Pages
from pallas_kernels.simt import Ref

type IndexerPath = Literal["auto", "paged", "contiguous"]

LEAST_TOKENS = 2048  # Of one request in a step, from which the copy pays for itself. See docs/performance.md.
MOST_ROWS = 2**20  # In the buffer, at 132 bytes each.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GatherPlan:
    """Which pages fill the buffer. It depends only on the step, so every layer uses the same one."""

    pages: Int[Array, " buffer_pages"]
    used: Int[Array, " 1"]  # How many of them.
    starts: Int[Array, " requests"]  # Each request's first row in the buffer; -1 leaves it to the paged path.
    forced: bool = field(metadata={"static": True})


class Gathered(NamedTuple):
    keys: Float[Array, "rows dim"]
    scales: Float[Array, " rows"]
    starts: Int[Array, " requests"]


def plan_gather(pages: Pages, lengths: Int[Array, " tokens"], path: IndexerPath) -> GatherPlan | None:
    """Serve the requests that have enough tokens in this step, in order, as far as the buffer goes."""
    least = 1 if path == "contiguous" else LEAST_TOKENS
    requests, width = pages.table.shape
    most_served = min(requests, len(lengths) // least)
    if path == "paged" or not most_served or (pages.decode and least > 1):
        return None
    room = min(most_served * width, MOST_ROWS // pages.size)

    owned = pages.requests == jnp.arange(requests)[:, None]
    needs = -(-jnp.where(owned, lengths, 0).max(1) // pages.size)
    needs = jnp.where(((owned & (lengths > 0)).sum(1) >= least) & (needs <= room), needs, 0)
    ends = jnp.cumsum(needs)
    served = (needs > 0) & (ends <= room)
    place = jnp.arange(room)
    owner = jnp.minimum((place[:, None] >= ends).sum(1), requests - 1)
    listed = pages.table.at[owner, place - (ends - needs)[owner]].get(mode="clip")
    used = jnp.where(served, ends, 0).max(keepdims=True)
    starts = jnp.where(served, (ends - needs) * pages.size, -1)
    return GatherPlan(jnp.where(place < used, listed, 0), used, starts, forced=path == "contiguous")


def gather_xla(keys: Array, scales: Array, plan: GatherPlan, page_size: int) -> Gathered:
    rows = (plan.pages[:, None] * page_size + jnp.arange(page_size)).ravel()
    return Gathered(keys[rows], scales[rows], plan.starts)


@jax.jit(static_argnames=("page_size", "spare", "interpret"))
def gather_gpu(keys: Array, scales: Array, plan: GatherPlan, page_size: int, spare: int, interpret: bool) -> Gathered:
    """Unlike XLA's gather, it touches only the pages in use. `spare` rows follow the buffer, for reads past its end."""
    blocks = min(len(plan.pages), 2 if interpret else 4 * MULTIPROCESSORS)

    def gather_pages(pools: list[Ref], plan: GatherPlan, keys: Ref, scales: Ref, staged: list[Ref], ready: Ref) -> None:
        block = lax.axis_index("block")

        @pl.loop(0, lax.div(plan.used[0] - block + blocks - 1, blocks))
        def _(i: Array) -> None:
            place = block + i * blocks
            for pool, page in zip(pools, staged, strict=True):
                plgpu.copy_gmem_to_smem(pool.at[pl.ds(plan.pages[place] * page_size, page_size)], page, ready)
            plgpu.barrier_wait(ready)
            for page, buffer in zip(staged, (keys, scales), strict=True):
                plgpu.copy_smem_to_gmem(page, buffer.at[pl.ds(place * page_size, page_size)])
            plgpu.wait_smem_to_gmem(0)

    rows = len(plan.pages) * page_size + spare
    keys, scales = launch(
        gather_pages,
        [keys, scales],
        plan,
        out_type=[jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in (keys, scales)],
        blocks=blocks,
        scratch_types=[
            [plgpu.SMEM((page_size, *x.shape[1:]), x.dtype) for x in (keys, scales)],
            plgpu.Barrier(num_arrivals=2),
        ],
        interpret=interpret,
    )
    return Gathered(keys, scales, plan.starts)
