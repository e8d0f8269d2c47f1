"""Dense products whose time goes on reading the weights: FP8 in blocks, or bfloat16. Several share a launch.

This file shares out the work, so that every multiprocessor has some. `sm90_streamed_block` does it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, FP8, Fp8Blocks, Fp8SmallBlocks, Quantised, QuantisedActivations
from pallas_kernels.matmul import sm90_streamed_norm
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.sm90_streamed_block import LINES, THREADS, Block, Family, Shape

SLICED_ROWS = 16  # Up to here a block's lines may be slices of fewer outputs.
TILE_ROWS = 64
MOST_ROWS = 512
NARROW = 1536  # Outputs, which the large kernel's tiles would leave to a few multiprocessors.
LARGE = 2**24  # Weights, which fill the GPU in the large kernel too.
SHARED_BYTES = 224 * 1024


class Plan(NamedTuple):
    rows: int  # Of a block.
    splits: int
    slices: tuple[int, ...]  # For each family.


def takes(product: Product) -> bool:
    """Other kernels take what it does not, so it has no reason to give."""
    return _is_faster(product) and _fits(product)


def _is_faster(product: Product) -> bool:
    rows = product.x.shape[0]
    outputs = product.weight.shape[0]
    if isinstance(product.weight, Fp8Blocks | Fp8SmallBlocks):
        if not isinstance(product.x, QuantisedActivations):
            return rows <= TILE_ROWS
        if math.prod(product.weight.shape) > LARGE:
            return rows <= TILE_ROWS // 2
        return rows <= (MOST_ROWS if outputs <= NARROW else TILE_ROWS)
    if isinstance(product.weight, Quantised) or product.weight.dtype != jnp.bfloat16:
        return False
    # Float32 results are those of narrow matrices and of a model's head.
    return rows <= (max(MOST_ROWS, outputs // 8) if product.dtype == jnp.float32 else TILE_ROWS)


def _fits(product: Product) -> bool:
    x = product.x
    outputs, inputs = product.weight.shape
    if isinstance(product.weight, Quantised) and product.weight.misfit():
        return False
    rows_fit = x.block == BLOCK if isinstance(x, QuantisedActivations) else x.dtype == jnp.bfloat16
    multiple = LINES * product.groups if product.groups > 1 else 4
    return rows_fit and outputs % multiple == 0 and inputs % BLOCK == 0


def choose_plan(families: Sequence[Family], whole_blocks: bool = False) -> Plan:
    """With `whole_blocks`, a block must have all of 128 outputs."""
    count = max(family.x.shape[0] for family in families)
    rows = round_up(pl.cdiv(count, pl.cdiv(count, TILE_ROWS)), 8)
    if rows <= SLICED_ROWS and not whole_blocks:
        # A cluster takes a microsecond longer to start and to end, and slices cost little with so few rows.
        share = sum(family.lines * family.outputs for family in families) / (0.9 * multiprocessors())
        return Plan(rows, 1, tuple(_slices(family, share) for family in families))
    tiles = sum(sum(family.tiles(rows, LINES)) for family in families)
    lines = min(family.lines for family in families)
    splits = next((n for n in range(8, 1, -1) if n * tiles <= multiprocessors() and 2 * n <= lines), 1)
    return Plan(rows, splits, (1,) * len(families))


def _slices(family: Family, share: float) -> int:
    """The fewest that leave a block no more than its `share` of lines."""
    possible = [n for n in (1, 2, 4, 8) if family.lines % n == 0]
    return next((n for n in possible if family.lines * LINES // n <= share), possible[-1])


def _families(products: Sequence[Product]) -> tuple[list[Family], list[int]]:
    """Also returns the products' numbers, in the families' order."""
    members: dict[Any, list[int]] = {}
    for i, product in enumerate(products):
        kind = type(product.weight) if isinstance(product.weight, Quantised) else None
        members.setdefault((id(product.x), kind, jnp.dtype(product.dtype), product.groups > 1 and i + 1), []).append(i)
    few = all(product.x.shape[0] <= sm90_streamed_norm.MOST_ROWS for product in products)
    families = []
    for numbers in members.values():
        first = products[numbers[0]]
        x = first.origin if few and first.origin and sm90_streamed_norm.fits(first.origin) else first.x
        families.append(Family(x, [products[i].weight for i in numbers], first.dtype, first.groups))
    return families, sum(members.values(), [])


def project(products: Sequence[Product], plan: Plan | None = None) -> list[Array]:
    families, order = _families(products)
    by_family, _ = _launch(families, None, plan or choose_plan(families))
    results = [result for family in by_family for result in family]
    return [results[order.index(i)] for i in range(len(products))]


def project_and_round(product: Product, ue8m0: bool) -> tuple[Array, QuantisedActivations]:
    """For outputs in whole blocks."""
    families, _ = _families([product])
    ((out,),), rounded = _launch(families, ue8m0, choose_plan(families, whole_blocks=True))
    return out, QuantisedActivations(*rounded)


@partial(jax.jit, static_argnames=("ue8m0", "plan"))
def _launch(families: Sequence[Family], ue8m0: bool | None, plan: Plan) -> tuple[list[list[Array]], list[Array]]:
    sliced = list(zip(families, plan.slices, strict=True))
    counts = [sum(family.tiles(plan.rows, LINES // slices)) for family, slices in sliced]
    # Two blocks, or one and a neighbouring kernel's, share a multiprocessor. Three do if that spares a second wave.
    room = SHARED_BYTES // (3 if 2 < sum(counts) * plan.splits / multiprocessors() <= 3 else 2)
    shapes = [Shape(plan.rows, plan.splits, slices).filling(room, family) for family, slices in sliced]
    out_type = [[ShapeDtypeStruct((f.x.shape[0], w.shape[0]), f.dtype) for w in f.weights] for f in families]
    rows, outputs = out_type[0][0].shape
    rounded = [ShapeDtypeStruct((rows, outputs), FP8), ShapeDtypeStruct((outputs // BLOCK, rows), jnp.float32)]

    def streamed_matmul(families: Sequence[Family], outs: Sequence[Ref], rounded: Sequence[Ref], scratch: Ref) -> None:
        shared = simt.shared_address(scratch)
        for i, (family, shape, out) in enumerate(zip(families, shapes, outs, strict=True)):
            tile = lax.axis_index("block") - sum(counts[:i])
            pl.when((tile >= 0) & (tile < counts[i]))(Block(family, shape, out, rounded, ue8m0, shared, tile).run)

    return launch(
        streamed_matmul,
        list(families),
        out_type=(out_type, [] if ue8m0 is None else rounded),
        blocks=sum(counts),
        warpgroups=THREADS // simt.WARPGROUP,
        cluster=plan.splits,
        scratch_types=[plgpu.SMEM((max(map(Shape.shared_bytes, shapes, families)) // 4,), jnp.int32)],
    )
