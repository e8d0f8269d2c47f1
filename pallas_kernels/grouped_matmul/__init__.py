"""The experts' matmul: consecutive groups of rows, each with its own matrix."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.arrays import check_integers, check_shapes
from pallas_kernels.dispatch import Backend, choose
from pallas_kernels.grouped_matmul import gpu, reference, xla


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups outputs inputs"],
    sizes: Int[Array, " groups"],
    *,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """Group g is the next `sizes[g]` rows, times `weights[g].T`. Rows after the last group are undefined."""
    check_shapes(
        "grouped_matmul", x=(x, "rows inputs"), weights=(weights, "groups outputs inputs"), sizes=(sizes, "groups")
    )
    check_integers("grouped_matmul", sizes=sizes)
    sizes = jnp.asarray(sizes, jnp.int32)
    match choose("grouped_matmul", backend, gpu.obstacle(x, weights)):
        case "gpu":
            return gpu.grouped_matmul(x, weights, sizes, interpret)
        case "xla":
            return xla.grouped_matmul(x, weights, sizes)
    return reference.grouped_matmul(x, weights, sizes)
