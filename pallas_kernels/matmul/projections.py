"""A layer's dense products, of any stored type. On a GPU those with few rows share one launch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.arrays import contract
from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import BLOCK, Fp8Blocks, Fp8SmallBlocks, Quantised, QuantisedActivations, expand
from pallas_kernels.matmul import matmul, sm80, sm80_few, sm80_project, sm90_streamed, xla
from pallas_kernels.matmul.product import Product, unrounded_product

MOST_UNROUNDED_ROWS = 512


def _is_unrounded(product: Product) -> bool:
    """In groups, where XLA would expand the whole matrix, or so narrow that it would make two launches."""
    outputs, inputs = product.weight.shape
    narrow = product.dtype == jnp.float32 and outputs <= 1024 and outputs % 64 == 0 and inputs % BLOCK == 0
    more_rows = sm80_project.MOST_ROWS < product.x.shape[0] <= MOST_UNROUNDED_ROWS
    if product.groups > 1:
        return (
            isinstance(product.weight, Fp8Blocks | Fp8SmallBlocks) and 32 <= product.x.shape[0] <= MOST_UNROUNDED_ROWS
        )
    return sm80_few.bits(product.weight) == 16 and narrow and more_rows


UNROUNDED = FusedOp(
    "unrounded_matmul",
    Implementation("sm80", sm80.multiply, sm80_project.unsupported_reason, when=_is_unrounded),
)
# The kernels of these two are chosen for each product, and then take all of theirs at once.
STREAMED = FusedOp("few_rows_matmul", Implementation("sm90", sm90_streamed.project, when=sm90_streamed.takes))
FEW_ROWS = FusedOp(
    "few_rows_matmul",
    Implementation("sm80", sm80_project.project_all, sm80_project.unsupported_reason, when=sm80_project.is_faster),
)
IN_PARTS = FusedOp(
    "few_rows_matmul",
    Implementation("sm80", sm80_project.in_parts, sm80_project.unsupported_reason, when=sm80_project.parts_are_faster),
)


def project(products: Sequence[Product], backend: Backend = "auto") -> list[Array]:
    # Only that kernel reads an origin, and another would wait for it.
    products = [p if STREAMED.kernel(p, backend=backend) else replace(p, origin=None) for p in products]
    results: dict[int, Array] = {}
    together: dict[Callable, list[int]] = defaultdict(list)
    for i, product in enumerate(products):
        if kernel := STREAMED.kernel(product, backend=backend):
            together[kernel].append(i)
        elif kernel := UNROUNDED.kernel(product, backend=backend):
            results[i] = kernel(product)
        elif kernel := FEW_ROWS.kernel(product, backend=backend):
            together[kernel].append(i)
    for kernel, members in together.items():
        results.update(zip(members, kernel([products[i] for i in members]), strict=True))

    rest = {i: product for i, product in enumerate(products) if i not in results}
    all_outputs = sum(p.weight.shape[0] for p in rest.values() if isinstance(p.x, QuantisedActivations))
    for i, product in rest.items():
        results[i] = _unfused(product, backend, all_outputs)
    return [results[i] for i in range(len(products))]


def project_and_round(
    product: Product, ue8m0: bool | None, backend: Backend = "auto"
) -> tuple[Array, QuantisedActivations | None]:
    """The result, which comes rounded as well if `ue8m0` says how and a kernel can do it on the way."""
    if ue8m0 is not None and product.weight.shape[0] % BLOCK == 0 and STREAMED.kernel(product, backend=backend):
        return sm90_streamed.project_and_round(product, ue8m0)
    return project([product], backend)[0], None


def project_in_parts(product: Product, backend: Backend = "auto") -> Array:
    """[parts, rows, outputs], which add up to the result. A matrix with few outputs fills a GPU only in parts."""
    if kernel := IN_PARTS.kernel(product, backend=backend):
        return kernel(product)
    return project([product], backend)[0][None]


def _unfused(product: Product, backend: Backend, all_outputs: int) -> Array:
    x = product.x
    weight = product.weight
    if product.groups > 1:
        assert not isinstance(x, QuantisedActivations)
        rows = x.reshape(len(x), product.groups, -1)
        matrices = expand(weight, x.dtype).reshape(product.groups, -1, weight.shape[1])
        return contract("tgi,goi->tgo", rows, matrices, product.dtype).reshape(len(x), -1)
    if not isinstance(weight, Quantised):
        assert not isinstance(x, QuantisedActivations)
        return unrounded_product(x, weight, product.dtype)
    if isinstance(x, QuantisedActivations) or x.dtype == product.dtype:
        return matmul(x, weight, all_outputs=all_outputs, backend=backend)
    return xla.matmul(x.astype(product.dtype), weight)  # No kernel gives a result wider than its rows.
