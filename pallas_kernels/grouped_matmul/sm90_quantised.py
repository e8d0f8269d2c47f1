"""The grouped matmul on Hopper, with FP8 or FP4 weights."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from pallas_kernels.common.tiles import ALIGN, cut
from pallas_kernels.formats import Quantised, QuantisedActivations, merge_parts
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_kernel import is_meant, multiply
from pallas_kernels.matmul.sm90_shape import choose_shape


@jax.jit
def grouped_matmul(x: QuantisedActivations, weights: Quantised, sizes: Array) -> Array:
    weights = merge_parts(weights)
    shape = choose_shape(x.shape[0], len(sizes), weights.shape[1], x.shape[1], type(weights), gated=False)
    return multiply(x, [weights], cut(sizes, x.shape[0], shape.rows, ALIGN), shape)[0]


def takes_gate(x: Array | QuantisedActivations, matrices: Sequence[Any], gate: Gate | None) -> bool:
    return gate is not None and is_meant(x, matrices[0]) and matrices[0].shape[1:-2] == (2,)


@jax.jit(static_argnames="gate")
def gated_matmul(x: QuantisedActivations, weights: Quantised, sizes: Array, gate: Gate) -> QuantisedActivations:
    weights = merge_parts(weights)
    shape = choose_shape(x.shape[0], len(sizes), weights.shape[1], x.shape[1], type(weights), gated=True)
    return QuantisedActivations(*multiply(x, [weights], cut(sizes, x.shape[0], shape.rows, ALIGN), shape, gate))
