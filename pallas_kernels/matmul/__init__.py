"""A linear layer's product with a quantised matrix."""

from jaxtyping import Array, Float

from pallas_kernels.common.arrays import check_shapes
from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Quantised, QuantisedActivations
from pallas_kernels.matmul import reference, sm80, sm80_shapes, sm90, sm90_decoded, sm90_kernel, tpu, xla

MATMUL = Op(
    "matmul",
    Implementation("sm80", sm80.matmul, sm80_shapes.unsupported_reason, when=sm80.is_first_choice),
    Implementation("sm90", sm90.matmul, sm90_kernel.unsupported_reason, when=sm90_kernel.is_meant),
    Implementation("sm90", sm90_decoded.matmul, sm90_decoded.unsupported_reason, when=sm90_decoded.is_meant),
    Implementation("tpu", tpu.matmul, tpu.unsupported_reason, when=tpu.has_kernel, interpretable=True),
    Implementation("xla", lambda x, weight, _: xla.matmul(x, weight)),
    Implementation("reference", lambda x, weight, _: reference.matmul(x, weight)),
)


def matmul(
    x: Float[Array, "rows inputs"] | QuantisedActivations,
    weight: Quantised,
    *,
    all_outputs: int = 0,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """`x @ weight.T`, in the type of `x`. Quantised activations give bfloat16.

    `all_outputs` counts those of every product of `x`. A GPU runs them side by side, so none need fill it.
    """
    check_shapes("matmul", x=(x, "rows inputs"), weight=(weight, "outputs inputs"))
    return MATMUL(x, weight, all_outputs, backend=backend, interpret=interpret)
