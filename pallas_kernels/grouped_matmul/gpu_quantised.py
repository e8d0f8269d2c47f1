"""The grouped matmul on Hopper, with FP8 or FP4 weights."""

import jax
from jax import Array

from pallas_kernels.formats import Quantised, Rounded
from pallas_kernels.matmul.gpu_kernel import choose_shape, multiply
from pallas_kernels.tiles import ALIGN, cut


@jax.jit
def grouped_matmul(x: Rounded, weights: Quantised, sizes: Array) -> Array:
    weights = jax.tree.map(lambda part: part.reshape(len(sizes), -1, part.shape[-1]), weights)
    shape = choose_shape(x.shape[0], len(sizes), weights.shape[1], weights.fp4)
    return multiply(x, weights, cut(sizes, x.shape[0], shape.rows, ALIGN), shape)
