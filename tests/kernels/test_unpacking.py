import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import Plain
from pallas_kernels.indexer.gather import LEAST_TOKENS
from pallas_kernels.sparse_attention import Source, unpacking

PAGE = 4


def test_each_token_finds_its_entries_in_one_source(monkeypatch):
    """The first request has too few tokens, and the last outgrows the buffer partway through its chunk."""
    monkeypatch.setattr(unpacking, "MOST_ROWS", 9 * PAGE)
    requests = np.repeat([0, 1, 2], [3, LEAST_TOKENS, LEAST_TOKENS])
    visible = np.concatenate([[30, 31, 32], np.linspace(1, 14, LEAST_TOKENS), np.linspace(9, 32, LEAST_TOKENS)])
    visible = visible.astype(np.int32)
    table = np.random.default_rng(0).permutation(24).reshape(3, 8)
    pages = Pages(jnp.asarray(table), jnp.asarray(requests), PAGE)
    pool = 1 + jnp.arange(24.0 * PAGE)[:, None]

    plan = unpacking.Unpacking.of(pages, visible)
    buffer = pool.reshape(-1, PAGE, 1)[plan.pages].at[plan.used[0] :].set(jnp.nan).reshape(-1, 1)
    source = Source(pool, Plain(1, pool.dtype), None, jnp.asarray(visible), pages)
    (narrow, _), (wide, in_buffer) = (part.read(jnp.arange(32)) for part in plan.split(source, buffer))

    entries = np.arange(32)
    expected = np.where(entries < visible[:, None], 1 + table[requests][:, entries // PAGE] * PAGE + entries % PAGE, 0)
    np.testing.assert_array_equal((narrow + wide)[..., 0], expected)
    np.testing.assert_array_equal(in_buffer.any(1), (requests == 1) | ((requests == 2) & (visible <= 5 * PAGE)))
