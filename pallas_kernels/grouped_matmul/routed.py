"""The experts' matmuls, from each token's choices. Rows are sorted by expert only where that pays."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Quantised, QuantisedActivations
from pallas_kernels.grouped_matmul import (
    grouped_matmul,
    sm80_routed,
    sm80_sort,
    sm90_fp4_streamed,
    sm90_quantised,
    sm90_routed,
)
from pallas_kernels.matmul import sm90_kernel
from pallas_kernels.matmul.gate import Gate

type Weights = Float[Array, "experts *parts outputs inputs"] | StackSlice | Quantised

# Its kernels are chosen for both matrices, and then take one at a time.
ROUTED = FusedOp(
    "routed_matmul",
    Implementation("sm90", sm90_routed.multiply, sm90_routed.unsupported_reason, when=sm90_routed.is_faster),
    Implementation("sm80", sm80_routed.multiply, sm80_routed.unsupported_reason, when=sm80_routed.is_faster),
)
GATED = FusedOp(
    "grouped_matmul",
    Implementation(
        "sm90", sm90_quantised.gated_matmul, sm90_kernel.gate_unsupported_reason, when=sm90_quantised.takes_gate
    ),
)
# Its kernels do all of `expert_rows`.
STREAMED = FusedOp(
    "routed_matmul",
    Implementation(
        "sm90",
        sm90_fp4_streamed.expert_rows,
        sm90_fp4_streamed.unsupported_reason,
        when=sm90_fp4_streamed.is_faster,
    ),
)
SORT = FusedOp("expert_sort", Implementation("sm80", sm80_sort.sort_rows, sm80_sort.unsupported_reason))


def through_experts(x: Array | QuantisedActivations, chosen: Array, *args: Any, **options: Any) -> Array:
    """`expert_rows`, as [tokens, n, outputs]."""
    return in_order(*expert_rows(x, chosen, *args, **options), chosen)


def in_order(rows: Array, places: Array | None, chosen: Array) -> Float[Array, "tokens n outputs"]:
    return rows.reshape(*chosen.shape, -1) if places is None else rows[places]


def expert_rows(
    x: Float[Array, "tokens inputs"] | QuantisedActivations,
    chosen: Int[Array, "tokens n"],
    first: Weights,
    between: Callable[[Array], Array | QuantisedActivations],
    second: Weights,
    backend: Backend = "auto",
    gate: Gate | None = None,
) -> tuple[Float[Array, "rows outputs"], Int[Array, "tokens n"] | None]:
    """`between(x @ first[e].T) @ second[e].T` for each chosen e. One past the last gives an undefined row.

    Each choice's place among the rows follows, unless they lie in the choices' order.
    A `gate` says that it is all that `between` does, so that a kernel may do it instead.
    """
    if kernel := STREAMED.kernel(x, chosen, first, gate, second, backend=backend):
        return kernel(x, chosen, first, gate, second)
    experts = chosen.ravel()
    if kernel := ROUTED.kernel(x, (first, second), experts, backend=backend):
        inner = between(kernel(x, first, experts))
        return kernel(inner, second, experts), None
    sorted_rows, sizes, places = sort_rows(x, chosen, first.shape[0], backend)
    if kernel := GATED.kernel(x, [first], gate, backend=backend):
        inner = kernel(sorted_rows, first, sizes, gate)
    else:
        inner = between(grouped_matmul(sorted_rows, first, sizes, backend=backend))
    return grouped_matmul(inner, second, sizes, backend=backend), places


def sort_rows(
    x: Float[Array, "tokens inputs"] | QuantisedActivations,
    chosen: Int[Array, "tokens n"],
    experts: int,
    backend: Backend = "auto",
) -> tuple[Array | QuantisedActivations, Int[Array, " experts"], Int[Array, "tokens n"]]:
    """A row for each choice, in order of expert; how many each expert has; and where each choice's row is."""
    if kernel := SORT.kernel(x, chosen, experts, backend=backend):
        return kernel(x, chosen, experts)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=experts)
    return x[order // chosen.shape[1]], sizes, inverse(order).reshape(chosen.shape)


def inverse(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
