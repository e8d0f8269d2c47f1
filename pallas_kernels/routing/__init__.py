"""From a router's logits to each token's experts and their weights."""

from jaxtyping import Array, Bool, Float32, Int

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.dispatch import Backend
from pallas_kernels.routing import reference, sm80
from pallas_kernels.routing.reference import Rule

ROUTE = FusedOp("routing", Implementation("sm80", sm80.route, sm80.unsupported_reason))


def route(
    logits: Float32[Array, "*parts tokens experts"],
    real: Bool[Array, " tokens"],
    rule: Rule,
    *,
    bias: Float32[Array, " experts"] | StackSlice | None = None,
    chosen: Int[Array, "tokens active"] | None = None,
    backend: Backend = "auto",
) -> tuple[Int[Array, "tokens active"], Float32[Array, "tokens active"]]:
    """Chooses by score plus `bias`, the lowest expert winning a tie, unless they are `chosen`; weights by score alone.

    A token that is not `real` gets the expert after the last, and no weight.
    The logits may come in parts, which add up to them.
    """
    parts = logits.reshape(-1, *logits.shape[-2:])
    if kernel := ROUTE.kernel(parts, rule, backend=backend):
        return kernel(parts, bias, chosen, real, rule)
    return reference.route(parts.sum(0), bias, chosen, real, rule)
