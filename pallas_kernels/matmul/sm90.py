"""The dense quantised matmul on Hopper."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from pallas_kernels.formats import Quantised, QuantisedActivations, as_one_group
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_kernel import is_meant, multiply
from pallas_kernels.matmul.sm90_shape import SLAB, choose_shape


@jax.jit(static_argnames="all_outputs")
def matmul(x: QuantisedActivations, weight: Quantised, all_outputs: int = 0) -> Array:
    shape = choose_shape(x.shape[0], 1, max(weight.shape[0], all_outputs), x.shape[1], type(weight), gated=False)
    return multiply(x, [as_one_group(weight)], None, shape)[0]


def gate_is_faster(x: Array | QuantisedActivations, matrices: Sequence[Any], _: Gate) -> bool:
    """With fewer rows, its tiles would leave most multiprocessors idle."""
    return isinstance(x, QuantisedActivations) and x.shape[0] > SLAB and all(is_meant(x, one) for one in matrices)


@jax.jit(static_argnames="gate")
def gated_matmul(x: QuantisedActivations, matrices: Sequence[Quantised], gate: Gate) -> QuantisedActivations:
    shape = choose_shape(x.shape[0], 1, 2 * matrices[0].shape[0], x.shape[1], type(matrices[0]), gated=True)
    return QuantisedActivations(*multiply(x, list(map(as_one_group, matrices)), None, shape, gate))
