"""A chunk that is long enough to have its entries widened once, beside a short one, in a loop over two layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.attention.backend import LayerLoop
from dsa_jax.attention.batch import Batch
from dsa_jax.attention.caches import Caches
from dsa_jax.attention.paged import PagedAttention
from dsa_jax.kv_cache.specs import Cache, Paged, SlidingWindow
from pallas_kernels.formats import Fp8Rows
from pallas_kernels.indexer.gather import LEAST_TOKENS
from pallas_kernels.rows import Norm, Rotate, Rows
from pallas_kernels.scaled_rows import Fp4Rows, MxFp8Rows
from tests.kernels.backends import f64, needs_gpu

BF16 = jnp.dtype(jnp.bfloat16)
HEADS = 8
PAGES = 18
STARTS = np.array([700, 50, 0])
COUNTS = np.array([90, LEAST_TOKENS + 30, 0])
TOKENS = LEAST_TOKENS + 128
V4 = Fp8Rows(512, 64, 64)
MODELS = {
    "c4": (V4, Paged(4, V4), True),
    "c128": (V4, Paged(128, V4), False),
    "v41": (MxFp8Rows(512), Paged(2, Fp4Rows(512)), True),
    "v32": (None, Paged(1, Fp8Rows(576, 64, 128)), True),
}


def step_for(model):
    """A function of the back end and the arrays, which are returned after it."""
    window_rows, kind, selects = MODELS[model]
    rng = np.random.default_rng(0)
    entries = Cache("entries", kind, layers=2)
    window = window_rows and Cache("window", SlidingWindow(128, window_rows), layers=2)
    caches = Caches.abstract([entries, window] if window else [entries], pages=PAGES + 1, slots=4)
    for cache in caches.declared:
        rows = rng.standard_normal((len(caches[cache][0]), cache.kind.format.dim), np.float32)
        caches[cache] = jax.jit(cache.kind.format.encode)(rows)

    padding = 0, TOKENS - COUNTS.sum()
    positions = np.concatenate([start + np.arange(count) for start, count in zip(STARTS, COUNTS, strict=True)])
    positions = np.pad(positions, padding, constant_values=-1)
    table = np.pad(1 + rng.permutation(PAGES).reshape(2, -1), ((0, 1), (0, 0)))
    requests = np.pad(np.repeat(np.arange(3), COUNTS), padding)
    batch = Batch(np.zeros(TOKENS, int), positions, requests, STARTS, STARTS + COUNTS, np.array([3, 1, 0]), table)
    visible = (positions[:, None] + 1) // kind.ratio
    selection = np.where(np.arange(100) < visible, rng.integers(0, np.maximum(visible, 1), (TOKENS, 100)), -1)
    q = rng.standard_normal((TOKENS, HEADS, kind.format.dim), np.float32).astype(BF16)
    angles = rng.uniform(0, 7, (TOKENS, 32)).astype(np.float32)

    def step(backend, batch, caches, selection, q, angles):
        rope, inverse = (Rotate(jnp.cos(x), jnp.sin(x), interleaved=True, first=False) for x in (angles, -angles))

        def layer(outputs, state):
            queries = Rows(q, backend)
            mixed = state.attend(
                queries.then(Norm(None, 1e-6), rope) if window else queries,
                scale=0.05,
                value_dim=512,
                entries=entries,
                selection=selection if selects else None,
                window=window and (window, Rows(q[:, 0], backend)),
                out_rope=window and inverse,
            )
            return outputs[1], mixed.array()

        nothing = jnp.zeros((TOKENS, HEADS, 512), BF16)
        state = PagedAttention(batch, caches, backend)
        outputs = state.run_layers(LayerLoop(0, repeats=2), lambda *_: layer, (nothing, nothing))
        return jnp.stack(outputs), window and window_rows.decode(caches[window])[1:]

    return step, (batch, caches, selection, q, angles)


@needs_gpu
@pytest.mark.parametrize("model", MODELS)
def test_it_matches_xla(model):
    step, arrays = step_for(model)
    (found, rings), (expected, expected_rings) = (
        jax.jit(step, static_argnums=0)(how, *arrays) for how in ("gpu", "xla")
    )
    errors, sizes = (np.linalg.norm(x, axis=(2, 3)) for x in (f64(found) - f64(expected), f64(expected)))
    assert (errors <= 1e-2 * sizes).all()
    np.testing.assert_array_equal(rings, expected_rings)
