"""The experts' matmul: consecutive groups of rows, each with its own matrix."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.arrays import check_integers, check_shapes
from pallas_kernels.dispatch import Backend, choose, refuse_to_interpret
from pallas_kernels.formats import Quantised, Rounded
from pallas_kernels.grouped_matmul import gpu, gpu_quantised, reference, xla
from pallas_kernels.matmul import gpu_kernel


def grouped_matmul(
    x: Float[Array, "rows inputs"] | Rounded,
    weights: Float[Array, "groups *parts outputs inputs"] | Quantised,
    sizes: Int[Array, " groups"],
    *,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Float[Array, "rows all_outputs"]:
    """Group g is the next `sizes[g]` rows, times `weights[g].T`. Rows after the last group are undefined.

    A group's matrix may come in parts, whose outputs lie side by side. Rounded rows give bfloat16.
    """
    axes = "groups parts outputs inputs" if len(weights.shape) == 4 else "groups outputs inputs"
    check_shapes("grouped_matmul", x=(x, "rows inputs"), weights=(weights, axes), sizes=(sizes, "groups"))
    check_integers("grouped_matmul", sizes=sizes)
    sizes = jnp.asarray(sizes, jnp.int32)
    obstacle = gpu_kernel.obstacle(x, weights) if isinstance(weights, Quantised) else gpu.obstacle(x, weights)
    match choose("grouped_matmul", backend, obstacle):
        case "gpu" if isinstance(weights, Quantised):
            refuse_to_interpret("grouped_matmul with quantised weights", interpret)
            return gpu_quantised.grouped_matmul(x, weights, sizes)
        case "gpu":
            return gpu.grouped_matmul(x, weights, sizes, interpret)
        case "xla":
            return xla.grouped_matmul(x, weights, sizes)
    return reference.grouped_matmul(x, weights, sizes)
