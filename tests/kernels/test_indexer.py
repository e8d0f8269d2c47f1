import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import indexer
from pallas_kernels.common.paging import Pages
from pallas_kernels.dispatch import gpu
from pallas_kernels.formats import FP8
from pallas_kernels.indexer import select, sm90
from pallas_kernels.indexer.gather import plan_gather
from tests.kernels.backends import (
    GPU,
    at_most,
    compiled_backends,
    every_backend,
    f64,
    lower_for_cuda,
    needs_gpu,
    relative_error,
)

hoppers_kernel = pytest.mark.skipif(not gpu().is_hopper, reason="it runs on Hopper, or is interpreted on a CPU")


def inputs(rng, tokens, heads, rows, exact=False):
    """`exact` inputs are small integers and powers of two, whose logits no back end rounds."""
    draw = partial(rng.integers, -2, 3) if exact else rng.normal
    scales = 2.0 ** rng.integers(-1, 2, rows) if exact else rng.uniform(0.5, 1.5, rows)
    q, keys = draw(size=(tokens, heads, 128)).astype(FP8), draw(size=(rows, 128)).astype(FP8)
    return q, keys, scales.astype(np.float32), draw(size=(tokens, heads)).astype(np.float32)


def logits_of(q, keys, scales, weights):
    return f64(weights) @ np.maximum(f64(q) @ f64(keys).T, 0) * scales


def check_logits(how, tokens, heads, entries):
    rng = np.random.default_rng(entries)
    q, keys, scales, weights = inputs(rng, tokens, heads, entries)
    lengths = rng.integers(0, entries + 1, tokens)
    lengths[-1] = entries
    found = np.asarray(pk.index_logits(q, keys, scales, weights, lengths, **how))
    assert found.shape == (tokens, entries) and found.dtype == np.float32
    expected = np.stack([logits_of(q[t], keys, scales, weights[t]) for t in range(tokens)])
    visible = np.arange(entries) < lengths[:, None]
    # Hopper's FP8 tensor cores accumulate with about 14 bits.
    assert relative_error(found[visible], expected[visible]) < (5e-4 if how["backend"] == "gpu" else 1e-6)


@every_backend
@pytest.mark.parametrize(("tokens", "heads", "entries"), [(3, 64, 300), (1, 32, 256), (2, 8, 7)])
def test_logits(how, tokens, heads, entries):
    check_logits(how, tokens, heads, entries)


@compiled_backends
@pytest.mark.parametrize(("tokens", "heads", "entries"), [(261, 64, 4500), (37, 32, 9001)])
def test_logits_of_long_chunks(how, tokens, heads, entries):
    check_logits(how, at_most(how, tokens, 37), heads, entries)


@needs_gpu
@pytest.mark.parametrize(("tokens", "heads", "entries"), [(1100, 64, 2500), (5, 104, 700), (9, 128, 300), (6, 40, 300)])
def test_gpu_logits_of_many_tokens_or_heads(tokens, heads, entries):
    check_logits(GPU, tokens, heads, entries)


@needs_gpu
def test_gpu_logits_of_every_finite_e4m3_value():
    """A GPU with no FP8 tensor cores widens each byte of a word in its own way."""
    values = np.arange(256, dtype=np.uint8).view(FP8)
    values = values[np.isfinite(f64(values))]
    keys = (f64(values)[:, None, None] * np.eye(4, 128)).reshape(-1, 128).astype(FP8)
    q = np.zeros((len(values), 8, 128), FP8)
    q[:, 0, :4] = values[:, None]
    lengths = np.full(len(q), len(keys))
    found = pk.index_logits(q, keys, np.ones(len(keys)), np.ones((len(q), 8)), lengths, **GPU)
    np.testing.assert_array_equal(found, np.maximum(np.outer(f64(values), f64(values).repeat(4)), 0))


@pytest.mark.parametrize("own_keys", [False, True])
@pytest.mark.parametrize("logits", [indexer.reference.index_logits, indexer.xla._score], ids=["reference", "xla"])
def test_tuned_logits_keep_float32_even_on_a_gpu(logits, own_keys):
    """With the tuning that scripts/test turns off, XLA can choose an FP8 matmul, whose error is 1e-4."""
    q, keys, scales, weights = inputs(np.random.default_rng(0), *((24, 64, 1024) if own_keys else (256, 64, 4096)))
    given = np.broadcast_to(keys, (len(q), *keys.shape)) if own_keys else keys
    found = jax.jit(logits, compiler_options={"xla_gpu_autotune_level": 4})(q, given, scales, weights)
    expected = np.stack([logits_of(q[t], keys, scales, weights[t]) for t in range(len(q))])
    assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize("logits", [indexer.reference.index_logits, indexer.xla._score], ids=["reference", "xla"])
@pytest.mark.parametrize(("q_type", "key_type"), [(FP8, FP8), (FP8, jnp.float8_e5m2), (jnp.float8_e5m2, FP8)])
def test_a_barrier_hides_fp8_operands_from_xla(logits, q_type, key_type):
    """What the test above depends on, checked without a card."""
    q, keys, scales, weights = inputs(np.random.default_rng(0), 2, 8, 16)
    text = lower_for_cuda(logits, q.astype(q_type), keys.astype(key_type), scales, weights)
    assert re.search(r"optimization_barrier.*x(bf16|f32)>", text)


def paged_case(rng, counts, heads, page, width, decode):
    """Requests of `counts` tokens and two of padding, on shuffled pages. Unused rows hold NaN."""
    requests = np.repeat(np.arange(len(counts)), counts)
    ends = rng.integers(1, width * page + 1, len(counts))
    ends[0] = width * page
    lengths = np.concatenate([np.maximum(end - np.arange(n)[::-1], 0) for end, n in zip(ends, counts, strict=True)])
    requests, lengths = (np.pad(x, (0, 2)).astype(np.int32) for x in (requests, lengths))
    table = 1 + rng.permutation(len(counts) * width).reshape(-1, width).astype(np.int32)
    q, keys, scales, weights = inputs(rng, len(requests), heads, (table.size + 1) * page, exact=True)
    rows = (table[:, :, None] * page + np.arange(page)).reshape(len(counts), -1)
    unused = np.setdiff1d(np.arange(len(keys)), np.concatenate([r[:end] for r, end in zip(rows, ends, strict=True)]))
    keys[unused], scales[unused] = np.nan, np.nan
    table[np.arange(width) * page >= ends[:, None]] = 0
    mine = [rows[request, :length] for request, length in zip(requests, lengths, strict=True)]
    expected = [logits_of(q[t], keys[r], scales[r], weights[t]) for t, r in enumerate(mine)]
    args = q.view(np.uint8), keys.view(np.uint8), scales, weights, lengths
    return tuple(map(jnp.asarray, args)), Pages(jnp.asarray(table), jnp.asarray(requests), page, decode), expected


@compiled_backends
@pytest.mark.parametrize(
    ("counts", "heads", "page", "width", "decode"),
    [
        ([1, 1, 1, 22, 3], 64, 64, 37, False),
        ([13, 1, 2], 32, 256, 9, False),
        ([1] * 5, 64, 64, 21, True),
        ([1, 1], 32, 256, 5, True),
    ],
)
def test_selection_from_pages(how, counts, heads, page, width, decode):
    args, pages, logits = paged_case(np.random.default_rng(width), counts, heads, page, width, decode)
    found = np.asarray(select(*args, 100, pages=pages, backend=how["backend"]))
    for columns, row in zip(found, logits, strict=True):
        expected = np.sort(np.argsort(-row, kind="stable")[:100])
        np.testing.assert_array_equal(np.sort(columns[: len(expected)]), expected)
        assert (columns[len(expected) :] == -1).all()


@needs_gpu
def test_selection_in_tiles_of_queries(monkeypatch):
    """Up to 256 entries, one tile takes all the tokens."""
    (*args, lengths), pages, _ = paged_case(np.random.default_rng(0), [1, 150, 38], 64, 64, 16, False)
    monkeypatch.setattr(indexer.selection, "SCORE_BYTES", 70 * 4 * pages.capacity)

    @partial(jax.jit, static_argnums=0)
    def selected(backend, lengths):
        plan = plan_gather(pages, lengths, "contiguous")
        return select(*args, lengths, 100, pages=pages, plan=plan, backend=backend)

    for longest in 256, 257, pages.capacity:
        found, expected = (np.sort(selected(backend, jnp.minimum(lengths, longest))) for backend in ("gpu", "xla"))
        np.testing.assert_array_equal(found, expected)


@hoppers_kernel
def test_gpu_logits_from_pages():
    args, pages, logits = paged_case(np.random.default_rng(0), [1, 1], 32, 64, 5, True)
    found = np.asarray(sm90.index_logits(*args, pages, interpret=GPU["interpret"]))
    for row, expected in zip(found, logits, strict=True):
        np.testing.assert_array_equal(row[: len(expected)], expected)


@needs_gpu
@pytest.mark.parametrize("backend", ["xla", "gpu"])
@pytest.mark.parametrize("decode", [False, True])
def test_last_pages_of_a_pool_of_over_2_to_the_31_values(backend, decode):
    (q, keys, scales, weights, lengths), pages, _ = paged_case(np.random.default_rng(0), [1, 1], 64, 64, 9, decode)
    expected = select(q, keys, scales, weights, lengths, 64, pages=pages, backend=backend)
    rows = 2**32 // 128
    keys, scales = jnp.pad(keys, ((rows, 0), (0, 0))), jnp.pad(scales, (rows, 0))
    far = Pages(pages.table + rows // 64, pages.requests, 64, decode)
    np.testing.assert_array_equal(select(q, keys, scales, weights, lengths, 64, pages=far, backend=backend), expected)


def abstract_select(tokens, heads, page, context, k, backend, decode=False):
    shape = jax.ShapeDtypeStruct
    rows, per_token = 2**20, shape((tokens,), jnp.int32)
    pages = Pages(shape((64, context // 256), jnp.int32), per_token, page, decode)
    args = shape((tokens, heads, 128), jnp.uint8), shape((rows, 128), jnp.uint8), shape((rows,), jnp.float32)
    args += shape((tokens, heads), jnp.float32), per_token

    def function(pages, *args):
        return select(*args, k, pages=pages, plan=plan_gather(pages, args[4], "auto"), backend=backend)

    return function, pages, *args


@pytest.mark.parametrize("backend", ["xla", pytest.param("gpu", marks=needs_gpu)])
@pytest.mark.parametrize("context", [2**13, 2**17, 2**20])
def test_scratch_memory_has_a_cap(backend, context):
    function, *args = abstract_select(8192, 64, 256, context, 2048, backend)
    assert jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes < 1.5 * 2**30


def test_xla_needs_no_more_memory_for_a_wider_page_table():
    cases = (abstract_select(2048, 8, 256, context, 64, "xla") for context in (2**12, 2**20))
    narrow, wide = (jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes for f, *args in cases)
    assert wide < 1.01 * narrow


@pytest.mark.parametrize(("heads", "page", "k"), [(64, 64, 512), (64, 256, 2048), (32, 256, 2048)])
@pytest.mark.parametrize(("tokens", "decode"), [(8192, False), (64, True)])
def test_lowers_for_cuda(heads, page, k, tokens, decode):
    assert lower_for_cuda(*abstract_select(tokens, heads, page, 2**20, k, "gpu", decode)).count("mosaic_gpu") >= 2
