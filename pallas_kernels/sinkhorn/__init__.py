"""Sinkhorn's normalisation of a small matrix for each token, for V4's hyper-connections."""

from jaxtyping import Array, Float32

from pallas_kernels.arrays import check_shapes
from pallas_kernels.dispatch import Backend, choose
from pallas_kernels.sinkhorn import gpu, reference


def sinkhorn(
    matrices: Float32[Array, "tokens n n"],
    rounds: int,
    eps: float,
    *,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Float32[Array, "tokens n n"]:
    """Divide columns by their sums plus `eps`; then, in each further round, rows and columns again."""
    check_shapes("sinkhorn", matrices=(matrices, "tokens n n"))
    if choose("sinkhorn", backend, gpu.obstacle(matrices.shape[1])) == "gpu":
        return gpu.sinkhorn(matrices, rounds, eps, interpret)
    return reference.sinkhorn(matrices, rounds, eps)
