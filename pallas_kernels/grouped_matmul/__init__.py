"""The experts' matmul: consecutive groups of rows, each with its own matrix."""

from jaxtyping import Array, Float, Int

from pallas_kernels.common.arrays import as_int32, check_shapes
from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Quantised, QuantisedActivations
from pallas_kernels.grouped_matmul import reference, sm80, sm90, sm90_quantised, xla
from pallas_kernels.matmul import sm80_shapes, sm90_decoded, sm90_kernel, tpu

GROUPED_MATMUL = Op(
    "grouped_matmul",
    Implementation("sm90", sm90_quantised.grouped_matmul, sm90_kernel.unsupported_reason, when=sm90_kernel.is_meant),
    Implementation("sm90", sm90_decoded.grouped_matmul, sm90_decoded.unsupported_reason, when=sm90_decoded.is_meant),
    Implementation(
        "sm90",
        sm90.grouped_matmul,
        sm90.unsupported_reason,
        when=lambda x, weights, sizes: not isinstance(weights, Quantised),
        interpretable=True,
    ),
    Implementation("sm80", sm80.grouped_matmul, sm80_shapes.unsupported_reason, when=sm80_shapes.is_meant),
    Implementation("tpu", tpu.grouped_matmul, tpu.unsupported_reason, when=tpu.has_kernel, interpretable=True),
    Implementation("xla", xla.grouped_matmul),
    Implementation("reference", reference.grouped_matmul),
)


def grouped_matmul(
    x: Float[Array, "rows inputs"] | QuantisedActivations,
    weights: Float[Array, "groups *parts outputs inputs"] | StackSlice | Quantised,
    sizes: Int[Array, " groups"],
    *,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Float[Array, "rows all_outputs"]:
    """Group g is the next `sizes[g]` rows, times `weights[g].T`. Rows after the last group are undefined.

    A group's matrix may come in parts, whose outputs lie side by side. Quantised activations give bfloat16.
    """
    sizes = as_int32("grouped_matmul", "sizes", sizes)
    axes = "groups parts outputs inputs" if len(weights.shape) == 4 else "groups outputs inputs"
    check_shapes("grouped_matmul", x=(x, "rows inputs"), weights=(weights, axes), sizes=(sizes, "groups"))
    return GROUPED_MATMUL(x, weights, sizes, backend=backend, interpret=interpret)
