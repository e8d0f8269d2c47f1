"""Dense products whose time goes on reading the weights: FP8 in blocks, or bfloat16. Several share a launch.

This file shares out the work, so that every multiprocessor has some. `sm90_streamed_block` does it.
"""

from collections.abc import Callable, Sequence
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
from pallas_kernels.matmul.sm90_streamed_block import BARRIER_BYTES, LINES, Block, Family, Shape, start_barriers

FEW_ROWS = 16  # With these, half of the multiprocessors can keep memory busy.
SOME_ROWS = 64  # Up to here any matrix's time goes on reading it.
TILE_ROWS = 128
MOST_ROWS = 512
NARROW = 1536  # Outputs, which the large kernel's tiles would leave to a few multiprocessors.
USUAL_GROUP, LARGEST_GROUP = 16, 18  # Of multiprocessors.
SHARED_BYTES = 224 * 1024


class Plan(NamedTuple):
    rows: int  # Of a block.
    splits: int
    slices: tuple[int, ...]  # For each family.
    turns: int = 1  # Tiles of a block.

    def shapes(self) -> list[Shape]:
        return [Shape(self.rows, self.splits, slices, self.turns) for slices in self.slices]

    def blocks(self, families: Sequence[Family]) -> int:
        return self.splits * sum(map(Shape.blocks, self.shapes(), families))

    def steps(self, families: Sequence[Family]) -> list[int]:
        """Of a tile, for one block."""
        return [pl.cdiv(family.lines, self.splits * n) for family, n in zip(families, self.slices, strict=True)]


def takes(product: Product) -> bool:
    """Other kernels take what it does not, so it has no reason to give."""
    return _is_faster(product) and _fits(product)


def _is_faster(product: Product) -> bool:
    rows = product.x.shape[0]
    outputs = product.weight.shape[0]
    if isinstance(product.weight, Fp8Blocks | Fp8SmallBlocks):
        no_other = outputs <= NARROW if isinstance(product.x, QuantisedActivations) else product.groups > 1
        return rows <= (MOST_ROWS if no_other else SOME_ROWS)
    if isinstance(product.weight, Quantised) or product.weight.dtype != jnp.bfloat16:
        return False
    # Float32 results are those of narrow matrices and of a model's head.
    return rows <= (max(MOST_ROWS, outputs // 8) if product.dtype == jnp.float32 else SOME_ROWS)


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
    plan = Plan(rows, 1, (1,) * len(families))
    while plan.blocks(families) > max(multiprocessors(), len(families)):
        plan = plan._replace(turns=plan.turns + 1)
    if plan.turns > 1:
        return plan
    most_splits = max(1, min(8, min(family.lines for family in families) // 2))
    plans = [plan._replace(splits=splits) for splits in range(1, most_splits + 1)]
    plans = [one if whole_blocks else _sliced(one, families) for one in plans if _is_one_wave(one, families)]
    # A cluster takes a microsecond longer to start and to end, so it must be needed.
    work = sum(sum(family.tiles(rows, LINES)) * family.lines for family in families)
    share = work / ((0.55 if rows <= FEW_ROWS else 0.75) * multiprocessors())
    return min(plans, key=lambda one: max(share, *one.steps(families)), default=plan)


def _is_one_wave(plan: Plan, families: Sequence[Family]) -> bool:
    """A cluster lies within a group of multiprocessors, and those differ in size. Only pairs can use all of them."""
    if plan.splits <= 2:
        return plan.blocks(families) <= multiprocessors()
    return plan.blocks(families) <= multiprocessors() // LARGEST_GROUP * (USUAL_GROUP - USUAL_GROUP % plan.splits)


def _sliced(plan: Plan, families: Sequence[Family]) -> Plan:
    """The longest blocks are halved while there are multiprocessors for them. Slices multiply the rows of a step."""
    steps = plan.steps(families)
    slices = tuple(2 * n if count == max(steps) else n for n, count in zip(plan.slices, steps, strict=True))
    finer = plan._replace(slices=slices)
    divides = all(f.lines % n == 0 and f.lines >= n * plan.splits for f, n in zip(families, slices, strict=True))
    possible = divides and max(slices) <= min(8, TILE_ROWS // plan.rows)
    return _sliced(finer, families) if possible and _is_one_wave(finer, families) else plan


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
    shapes = [shape.filling(SHARED_BYTES, family) for shape, family in zip(plan.shapes(), families, strict=True)]
    counts = list(map(Shape.blocks, shapes, families))
    size = max(shape.offsets(family)[-1] for shape, family in zip(shapes, families, strict=True))
    out_type = [[ShapeDtypeStruct((f.x.shape[0], w.shape[0]), f.dtype) for w in f.weights] for f in families]
    rows, outputs = out_type[0][0].shape
    rounded = [ShapeDtypeStruct((rows, outputs), FP8), ShapeDtypeStruct((outputs // BLOCK, rows), jnp.float32)]

    def streamed_matmul(families: Any, sources: Any, outs: Sequence[Ref], rounded: Sequence[Ref], scratch: Ref) -> None:
        shared = simt.shared_address(scratch)
        start_barriers(shared + size)

        def role(work: Callable[[Block], None], registers: int) -> None:
            if plan.rows > SOME_ROWS:
                plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
            for i, (family, source, shape, out) in enumerate(zip(families, sources, shapes, outs, strict=True)):
                index = lax.axis_index("block") - sum(counts[:i])
                block = Block(family, source, shape, out, rounded, ue8m0, shared, shared + size, index)
                pl.when((index >= 0) & (index < counts[i]))(partial(work, block))

        lax.cond(lax.axis_index("warpgroup") < 2, partial(role, Block.multiply, 232), partial(role, Block.copy, 40))

    return launch(
        streamed_matmul,
        list(families),
        [family.sources() for family in families],
        out_type=(out_type, [] if ue8m0 is None else rounded),
        blocks=sum(counts),
        warpgroups=3,
        cluster=plan.splits,
        scratch_types=[plgpu.SMEM(((size + BARRIER_BYTES) // 4,), jnp.int32)],
    )
