"""The dense quantised matmul on Hopper: one group, with tiles that are known in advance."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.formats import Quantised, Rounded
from pallas_kernels.matmul.gpu_kernel import choose_shape, multiply
from pallas_kernels.tiles import Tiles


@jax.jit
def matmul(x: Rounded, weight: Quantised) -> Array:
    rows = x.shape[0]
    shape = choose_shape(rows, 1, weight.shape[0], weight.fp4)
    starts = np.arange(0, rows, shape.rows)
    tiles = Tiles(*map(jnp.asarray, (0 * starts, starts, np.minimum(rows - starts, shape.rows))))
    return multiply(x, Quantised(weight.values[None], weight.scales[None]), tiles, shape)
