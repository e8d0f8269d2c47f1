"""Dense products with few rows. Several share a launch, since a small one alone would leave the GPU mostly idle."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, Fp8SmallBlocks, QuantisedActivations
from pallas_kernels.matmul import sm80_few
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.sm80_few import ROWS, Shape, Tile

MOST_ROWS = 64
MOST_ROWS_IN_PARTS = 512
WARPS = 8
# Tiles of outputs and of rows in a warp, and teams of warps.
_TILINGS = [(2, 8, 2), (2, 8, 1), (2, 4, 1), (2, 2, 4), (2, 2, 1), (1, 4, 1), (1, 2, 1)]
_TILINGS += [(4, 1, 1), (2, 1, 2), (2, 1, 1), (1, 1, 1)]
_START = 8 * 24 * 1024  # The bits that a block could have read in the time it takes to start and to end.


def is_faster(product: Product) -> bool:
    """Whether this kernel is the faster. Each block reads all the rows, which tells once a matrix needs many blocks."""
    bits = sm80_few.bits(product.weight)
    large = math.prod(product.weight.shape) > 2**23
    if bits == 4 or (bits > 8 and large):
        return False  # It takes no FP4, and cuBLAS reads a large plain matrix at full speed.
    if isinstance(product.weight, Fp8SmallBlocks) and product.groups == 1 and product.weight.shape[1] % BLOCK:
        return False  # A device's share of the inputs may end in the middle of a step, which the large kernel takes.
    unrounded = product.groups > 1 or product.dtype == jnp.float32
    most_rows = 2 * ROWS if large and not unrounded else MOST_ROWS
    return product.x.shape[0] <= most_rows


def parts_are_faster(product: Product) -> bool:
    return sm80_few.bits(product.weight) == 32 and product.x.shape[0] <= MOST_ROWS_IN_PARTS


def unsupported_reason(product: Product) -> str | None:
    outputs = product.weight.shape[0]
    if product.groups > 1 and outputs % (BLOCK * product.groups):
        return f"groups of {outputs // product.groups} outputs are not a multiple of {BLOCK}"
    if not isinstance(product.x, QuantisedActivations) and product.x.dtype != jnp.bfloat16:
        return f"the rows are {product.x.dtype}"
    if isinstance(product.x, QuantisedActivations) and product.x.block != BLOCK:
        return f"the rows have a scale for each {product.x.block} inputs"
    return sm80_few.unsupported_reason(product.weight)


def _blocks(product: Product, shape: Shape, splits: int) -> int:
    return pl.cdiv(product.x.shape[0], shape.rows) * pl.cdiv(product.weight.shape[0], shape.outputs) * splits


def _candidates(product: Product, splits: int) -> list[tuple[int, int, Shape]]:
    """For each shape, the bits that one block reads and that all do. Rows count as bfloat16, which they become."""
    rows, _ = product.x.shape
    _, inputs = product.weight.shape
    bits = sm80_few.bits(product.weight)
    steps = inputs // sm80_few.step_inputs(product.weight) // splits
    found = []
    for outputs, row_tiles, teams in _TILINGS:
        # With one tile of rows, teams do better if each warp would have many steps, and wide warps if it has one.
        unsuited = row_tiles == 1 and (outputs == 4 if steps > WARPS else teams > 1)
        if row_tiles <= pl.next_power_of_2(pl.cdiv(rows, ROWS)) and not unsuited:
            # About 64 registers of operands in flight, unless warps would have no work.
            most = min(4 // max(outputs, row_tiles), steps * teams // WARPS)
            at_once = next((n for n in (4, 2) if n <= most and steps % n == 0), 1)
            shape = Shape(outputs, row_tiles, at_once, WARPS, teams)
            # Multiplying a weight by a row takes about as long as reading half a bit.
            each = shape.outputs * (bits + shape.rows // 2) + min(rows, shape.rows) * 16
            block = each * inputs // splits + _START
            found.append((block, block * _blocks(product, shape, splits), shape))
    return found


def choose_shapes(products: Sequence[Product], splits: int) -> list[Shape]:
    """Large blocks read the rows less often, but the launch lasts as long as its largest block."""
    each = [_candidates(product, splits) for product in products]

    def within(most: int) -> list[tuple[int, int, Shape]]:
        return [min(found, key=lambda c: (max(c[0], most), c[1])) for found in each]

    def time(plan: list[tuple[int, int, Shape]]) -> float:
        longest = max(c[0] for c in plan)
        blocks = sum(c[1] // c[0] for c in plan)
        return longest if blocks <= multiprocessors() else sum(c[1] for c in plan) / multiprocessors() + longest / 2

    best = min((within(block) for found in each for block, _, _ in found), key=time)
    return [shape for _, _, shape in best]


def project_all(products: Sequence[Product]) -> list[Array]:
    # With many rows, a float32 matrix needs small blocks, which would push the others' into a second wave.
    apart = [p.x.shape[0] > 16 and sm80_few.bits(p.weight) == 32 for p in products]
    results = {}
    for side in sorted(set(apart)):
        members = [i for i in range(len(products)) if apart[i] == side]
        for i, splits in zip(members, project([products[i] for i in members]), strict=True):
            results[i] = splits[0]
    return [results[i] for i in range(len(products))]


def in_parts(product: Product) -> Array:
    steps = product.weight.shape[1] // sm80_few.step_inputs(product.weight)
    return project([product], math.gcd(steps, 8 if product.x.shape[0] <= MOST_ROWS else 4))[0]


@partial(jax.jit, static_argnames="splits")
def project(products: Sequence[Product], splits: int = 1) -> list[Array]:
    """Each result is [splits, rows, outputs]: the sums over equal shares of the inputs."""
    shapes = choose_shapes(products, splits)
    counts = [_blocks(p, shape, splits) for p, shape in zip(products, shapes, strict=True)]

    def one(product: Product, shape: Shape, out: Ref, scratch: Ref, block: Array) -> None:
        rows = product.x.shape[0]
        outputs, inputs = product.weight.shape
        block, row_tile = lax.div(block, pl.cdiv(rows, shape.rows)), lax.rem(block, pl.cdiv(rows, shape.rows))
        first = lax.div(block, splits) * shape.outputs
        split = lax.rem(block, splits)
        steps = inputs // sm80_few.step_inputs(product.weight) // splits

        def place(i: Array) -> tuple[Array, Array, Array]:
            row = row_tile * shape.rows + i
            return jnp.minimum(row, rows - 1), row, row < rows

        first_input = lax.div(first, outputs // product.groups) * inputs if product.groups > 1 else 0
        Tile(
            product.x, product.weight, out.at[split], scratch, shape, first, place, steps, split * steps, first_input
        ).run()

    def few_rows_matmul(products: Sequence[Product], *refs: Ref) -> None:
        for i, (product, shape, out) in enumerate(zip(products, shapes, refs, strict=False)):
            block = lax.axis_index("block") - sum(counts[:i])
            pl.when((block >= 0) & (block < counts[i]))(partial(one, product, shape, out, refs[-1], block))

    return launch(
        few_rows_matmul,
        list(products),
        out_type=[jax.ShapeDtypeStruct((splits, p.x.shape[0], p.weight.shape[0]), p.dtype) for p in products],
        blocks=sum(counts),
        warpgroups=shapes[0].warps // 4,
        scratch_types=[sm80_few.scratch(shapes)],
        name="split_matmul" if splits > 1 else None,
    )
