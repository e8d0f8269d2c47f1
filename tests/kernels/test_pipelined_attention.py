from itertools import product

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import Fp8Rows, Plain
from pallas_kernels.rows import Norm, Rotate, Rows
from pallas_kernels.scaled_rows import Fp4Rows, MxFp8Rows
from pallas_kernels.sparse_attention import Source, attend
from pallas_kernels.sparse_attention.sm90_pipelined.items import Items
from tests.kernels.backends import GPU, f64, needs_gpu
from tests.kernels.test_sparse_attention import BF16, assert_close, attention_of, check_indexed, check_two_sources


@pytest.mark.parametrize(
    ("tokens", "heads", "whole", "shares"),
    [(20, 64, 0, 6), (64, 64, 0, 2), (100, 64, 100, 1), (200, 128, 198, 2), (50, 130, 44, 2), (8192, 64, 8192, 1)],
)
def test_items_cover_every_share_once(tokens, heads, whole, shares):
    """Tokens after the first `whole` have `shares`. A pair's items are neighbours, like a cluster's blocks."""
    items = Items.of(tokens, heads, steps=10, multiprocessors=132)
    index = np.arange(len(items), dtype=np.int32)
    token, first_head, split = map(np.asarray, items[index])
    heads_of_tokens = product(range(tokens), range(0, heads, 64))
    expected = [(t, head, share) for t, head in heads_of_tokens for share in range(1 if t < whole else shares)]
    assert sorted(zip(token, first_head, split, strict=True)) == expected
    if shares == 2:
        assert (items.is_paired(index) == (token >= whole)).all()
        assert (split == np.where(token >= whole, index % 2, 0)).all()


@needs_gpu
@pytest.mark.parametrize(
    "layout", [Plain(512, BF16), Fp8Rows(512, 64, 64), Fp8Rows(512, 0, 128), MxFp8Rows(512), Fp4Rows(512)], ids=str
)
def test_few_tokens_in_every_row_format(layout):
    check_two_sources(GPU, layout, 3, selected=True)


@needs_gpu
def test_few_tokens_with_more_rows_than_a_step():
    check_indexed(GPU, 3, 8, 512, 2000, with_sink=False)


def turned(x, angles):
    pairs = f64(x)[..., -64:].copy().view(np.complex128) * np.exp(1j * angles)
    return np.concatenate([f64(x)[..., :-64], pairs.view(np.float64)], axis=-1)


@needs_gpu
@pytest.mark.parametrize(
    ("tokens", "heads", "normed"),
    [(1, 64, True), (2, 20, True), (3, 16, False), (20, 64, True), (50, 64, True), (70, 72, True), (100, 64, False)],
)
def test_the_queries_norm_and_both_rotations(tokens, heads, normed):
    """Heads differ in size, and RoPE's channels are large enough to matter."""
    rng = np.random.default_rng(0)
    layout = Fp8Rows(512, 64, 64)
    sizes = np.repeat([1, 3], [448, 64])
    q = rng.normal(size=(tokens, heads, 512)) * sizes
    q = (q * 2.0 ** rng.uniform(-8, 8, (tokens, heads, 1)) if normed else q / 2).astype(BF16)
    (pool,) = layout.encode(jnp.asarray(rng.normal(size=(400, 512)) * sizes / 2))
    table = rng.permutation(100)[None]
    lengths = rng.integers(0, 401, tokens)
    sink = rng.normal(size=heads).astype(np.float32)
    angles = rng.uniform(0, 7, (tokens, 32))

    rope, inverse = (Rotate(jnp.cos(x), jnp.sin(x), interleaved=True, first=False) for x in (angles, -angles))
    queries = Rows(jnp.asarray(q), "gpu").then(Norm(None, 1e-6) if normed else None, rope)
    source = Source(pool, layout, None, jnp.asarray(lengths), Pages(jnp.asarray(table), jnp.zeros(tokens, int), 4))
    with dispatch.record() as choices:
        found = attend(queries, [source], scale=0.04, value_dim=512, sink=sink, out_rope=inverse, backend="gpu")
    assert {choice.backend for choice in choices} == {"gpu"}

    rows = f64(layout.decode((pool,))).reshape(100, 4, 512)[table[0]].reshape(400, 512)
    normal = f64(q) / np.sqrt(np.square(f64(q)).mean(2, keepdims=True) + 1e-6) if normed else q
    mixed = (attention_of(turned(normal[t], angles[t]), rows[: lengths[t]], 0.04, 512, sink) for t in range(tokens))
    assert_close(found, [turned(x, -angle) for x, angle in zip(mixed, angles, strict=True)])
