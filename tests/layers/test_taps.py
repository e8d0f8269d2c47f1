"""Taps on layers in and out of loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from dsa_jax.attention.paged import PagedAttention
from dsa_jax.layers.params import param
from dsa_jax.layers.stack import Layers
from dsa_jax.layers.taps import run_tapped
from pallas_kernels.hyper_connections import Residual
from tests.support.reference_models import make_batch, one_rank

FACTORS = [5, 7, 2, 3, 2, 3, 2, 3, 11]


class Scale(nnx.Module):
    def __init__(self, factor):
        self.factor = factor
        self.unused = param((), jnp.float32)

    def __call__(self, x, state):
        return Residual.of(self.factor * x.streams())


@pytest.mark.parametrize("depths", [(6, 7, 8), (0, 0, 1), (9, 2, 3, 4)])
def test_each_is_the_mean_of_the_streams_at_its_depth_and_the_loop_stays_one(depths):
    layers = Layers([Scale(factor) for factor in FACTORS])
    layers.stack()
    streams = np.arange(24, dtype="f4").reshape(3, 4, 2)

    def run(x):
        return run_tapped(layers, Residual.of(x), PagedAttention(make_batch([1, 2, 3]), one_rank([])), depths)

    traced = jax.jit(run).trace(streams)
    assert [eqn.params["length"] for eqn in traced.jaxpr.eqns if eqn.primitive.name == "scan"] == [3]
    last, taps = traced.lower().compile()(streams)
    np.testing.assert_array_equal(last.streams(), np.prod(FACTORS) * streams)
    np.testing.assert_equal(jax.device_get(taps), {n: np.prod(FACTORS[:n]) * streams.mean(1) for n in depths})
