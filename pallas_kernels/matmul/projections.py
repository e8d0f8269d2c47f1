"""A layer's dense products, of any stored type. On a GPU those with few rows share one launch."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from jax import Array

from pallas_kernels.common.arrays import contract
from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Quantised, QuantisedActivations, expand
from pallas_kernels.matmul import matmul, sm80, sm80_project, sm90_unrounded, xla
from pallas_kernels.matmul.product import Product, unrounded_product

UNROUNDED = FusedOp(
    "unrounded_matmul",
    Implementation("sm90", sm90_unrounded.multiply, sm80_project.unsupported_reason, when=sm90_unrounded.is_faster),
    Implementation("sm80", sm80.multiply, sm80_project.unsupported_reason, when=sm90_unrounded.is_faster),
)
# Its kernels are chosen for each product, and then take all of theirs at once.
FEW_ROWS = FusedOp(
    "few_rows_matmul",
    Implementation("sm80", sm80_project.project_all, sm80_project.unsupported_reason, when=sm80_project.is_faster),
)


def project(products: Sequence[Product], backend: Backend = "auto") -> list[Array]:
    results: dict[int, Array] = {}
    together: dict[Callable, list[int]] = defaultdict(list)
    for i, product in enumerate(products):
        if kernel := UNROUNDED.kernel(product, backend=backend):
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
