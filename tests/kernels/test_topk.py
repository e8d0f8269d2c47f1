import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.kernels.backends import at_most, compiled_backends, compiled_gpu, lower_for_cuda, needs_gpu


def check(scores, lengths, k, how):
    scores, lengths = np.asarray(scores, np.float32), np.asarray(lengths, np.int32)
    found = np.asarray(pk.top_k(scores, lengths, k, **how))
    assert found.shape == (len(scores), k) and found.dtype == np.int32
    for row, length, columns in zip(scores, lengths, found, strict=True):
        values = np.nan_to_num(row[:length], nan=-np.inf, posinf=np.inf, neginf=-np.inf)
        expected = np.sort(np.argsort(-values, kind="stable")[:k])
        np.testing.assert_array_equal(np.sort(columns[: len(expected)]), expected)
        assert (columns[len(expected) :] == -1).all()
    np.testing.assert_array_equal(pk.top_k(scores, lengths, k, **how), found)


@compiled_backends
@pytest.mark.parametrize(
    ("rows", "width", "k"), [(150, 5003, 512), (3, 70001, 2048), (140, 3000, 1000), (9, 40, 64), (5, 300, 1)]
)
def test_ragged_rows(how, rows, width, k):
    rng, rows = np.random.default_rng(k), at_most(how, rows, 12)
    lengths = rng.integers(0, width + 1, rows)
    lengths[:3] = width, min(k + 1, width), min(k, width)
    scores = rng.normal(size=(rows, width))
    scores[np.arange(width) >= lengths[:, None]] = np.inf  # Columns past the end must not count.
    check(scores, lengths, k, how)


def hard_rows(rng, width):
    few_positive = np.zeros(width)
    few_positive[rng.choice(width, 100, replace=False)] = rng.uniform(1, 2, 100)
    return [
        rng.permutation(1 + np.arange(width) * 2.0**-23),
        few_positive,
        np.zeros(width),
        rng.choice([0.0, -0.0], width),
        rng.integers(-2, 3, width),
        np.arange(width),
        -np.arange(width),
        np.full(width, -np.inf),
        np.full(width, np.inf),
        rng.choice([np.inf, -np.inf, np.nan, 1.0], width, p=[0.01, 0.49, 0.49, 0.01]),
        rng.normal(size=width) + 100 * (np.arange(width) % 256 < 3),  # The best fall to a few threads.
        rng.normal(size=width) * 10.0 ** rng.integers(-30, 30, width),
    ]


@compiled_backends
@pytest.mark.parametrize(("width", "k", "repeats"), [(4100, 512, 12), (8192, 2048, 1), (40000, 512, 1)])
def test_ties_near_ties_and_infinities(how, width, k, repeats):
    rng = np.random.default_rng(width)
    scores = [row for _ in range(at_most(how, repeats, 1)) for row in hard_rows(rng, width)]
    check(scores, [width] * len(scores), k, how)


@needs_gpu
@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        (144, 300_001, 100),
        (36, 300_000, 2048),
        (72, 140_000, 700),
        (12, 1_100_000, 1024),
        (300, 70_000, 1000),
        (276, 40_001, 200),
    ],
)
def test_rows_of_several_levels(rows, width, k):
    """Alone or in clusters, Hopper's blocks go up two levels or more, and keep the lower ones in global memory."""
    rng = np.random.default_rng(width)
    scores = np.tile(np.array(hard_rows(rng, width), np.float32), (rows // 12, 1))
    lengths = np.geomspace(width, k + 1, rows).astype(np.int32)
    lengths[:12] = width - np.arange(12)
    scores[np.arange(width) >= lengths[:, None]] = np.inf
    check(scores, lengths, k, {"backend": "gpu"})


@needs_gpu
@pytest.mark.parametrize(
    ("width", "k"), [(200_000, 1024), (170_001, 300), (1_200_000, 100), (200_000, 2048), (65_538, 2048)]
)
def test_long_rows_that_a_cluster_prunes(width, k):
    rng = np.random.default_rng(width)
    lengths = width - np.array([0, 1, 2, 30_003])
    for scores in np.split(np.array(hard_rows(rng, width)), 3):
        scores[np.arange(width) >= lengths[:, None]] = np.inf
        check(scores, lengths, k, {"backend": "gpu"})


@pytest.mark.parametrize(("rows", "width", "k"), [(8192, 32768, 512), (1024, 262144, 1024), (1, 131072, 2048)])
def test_lowers_for_cuda(rows, width, k):
    args = jax.ShapeDtypeStruct((rows, width), jnp.float32), jax.ShapeDtypeStruct((rows,), jnp.int32)
    assert "mosaic_gpu" in lower_for_cuda(lambda *args: pk.top_k(*args, k, backend="gpu"), *args)


@compiled_gpu
def test_lengths_outside_the_row_are_cut_to_it(how):
    found = pk.top_k(np.array([[1.0, 3, 2]] * 2), np.array([-4, 99]), 4, **how)
    assert np.sort(found).tolist() == [[-1] * 4, [-1, 0, 1, 2]]


@compiled_backends
def test_arguments_that_are_slices_at_odd_offsets(how):
    flat, lengths = np.random.default_rng(0).normal(size=64 * 300).astype(np.float32), np.arange(100, 200)
    found = jax.jit(lambda x, n: pk.top_k(x[5 : 5 + 64 * 256].reshape(64, 256), n[3:67], 1, **how))(flat, lengths)
    assert found.ravel().tolist() == [flat[5 + 256 * row :][: 103 + row].argmax() for row in range(64)]
