import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.routing import Rule, route
from pallas_kernels.routing.sums import ExpertSum, added_up, in_form_of
from tests.kernels.backends import f64
from tests.kernels.fused import normal, sigmoid


@pytest.mark.parametrize(
    ("experts", "rule", "hashed"),
    [
        (64, Rule(6, "sqrtsoftplus", True, 1.5), False),
        (384, Rule(6, "sqrtsoftplus", True, 2.5), True),
        (256, Rule(8, "sigmoid", True, 2.5, 8, 4), False),
        (32, Rule(1, "sigmoid", False, 1.0), False),
    ],
)
def test_route(backend, experts, rule, hashed):
    rng, tokens = np.random.default_rng(experts), 9
    logits = normal(rng, tokens, experts, dtype=np.float32, std=3).at[1].set(0).at[2].add(-30 * hashed)
    bias = jnp.asarray(rng.integers(-9, -6, experts) / 8, jnp.float32)  # Few values, so that row 1 is full of ties.
    scores = sigmoid(f64(logits)) if rule.scoring == "sigmoid" else np.sqrt(np.logaddexp(f64(logits), 0))
    biased = (scores + f64(bias)).reshape(tokens, rule.groups, -1)
    dropped = np.argsort(-np.sort(biased)[..., -2:].sum(-1), kind="stable")[:, rule.kept_groups :]
    biased[np.arange(tokens)[:, None], dropped] = -np.inf
    expected = np.argsort(-biased.reshape(tokens, -1), kind="stable")[:, : rule.active]
    if hashed:
        expected = rng.integers(0, experts, expected.shape)
    weights = np.take_along_axis(scores, expected, 1)
    weights *= rule.scale / (weights.sum(1, keepdims=True) if rule.normalise else 1)

    real = np.arange(tokens) != 4
    how = {"chosen": jnp.asarray(expected)} if hashed else {"bias": bias}
    parts = jnp.stack([logits / 4, logits / 4, logits / 2]) if experts in (64, 384) else logits
    found = route(parts, jnp.asarray(real), rule, **how, backend=backend)
    np.testing.assert_array_equal(found[0], np.where(real[:, None], expected, experts))
    np.testing.assert_allclose(found[1], weights * real[:, None], rtol=2e-5)


def test_a_sum_keeps_its_value_in_any_form():
    rows = np.array([[1, 2], [np.nan, 0], [10, 20]], np.float32)
    shared = np.full((1, 2), 100, np.float32)
    in_order = ExpertSum(rows, None, np.array([[2, 0, 3]], np.float32), shared)
    placed = ExpertSum(rows, np.array([[2, 0]]), np.array([[3, 2]], np.float32), shared)
    total = np.array([[132, 164]], np.float32)
    for wanted, given in itertools.product([in_order, placed, total], repeat=2):
        (found,) = in_form_of([wanted], [given])
        assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, wanted)
        assert (found is given) == (wanted is given)
        np.testing.assert_array_equal(added_up(found), total)
