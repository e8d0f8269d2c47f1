"""V4.1's cache rows and its two-level indexer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import IndexKeys
from pallas_kernels.rows import Rows
from pallas_kernels.scaled_rows import Fp4Keys, Fp4Rows, InWords, MxFp8Rows
from pallas_kernels.two_level import Blocks, select_two_level
from tests.support.marks import slow
from tests.support.reference_models import FIXTURES

ROUNDING = dict(np.load(FIXTURES / "v41" / "rounding.npz"))
BLOCKS = Blocks(size=8, kept=5)
K = 24


@pytest.mark.parametrize(
    ("name", "kind", "size"), [("window", MxFp8Rows, 528), ("entries", Fp4Rows, 288), ("keys", Fp4Keys, 68)]
)
def test_rows_are_rounded_as_mlx_vlm_rounds_them(name, kind, size):
    layouts = kind(128), InWords(128, kind(128))
    round_trip = jax.jit(lambda x: [one.decode(Rows(x, "xla").encode(one)) for one in layouts])
    for found in round_trip(ROUNDING["rows"].astype(jnp.bfloat16)):
        np.testing.assert_array_equal(np.asarray(found, np.float32), ROUNDING[name])
    assert kind(128 if name == "keys" else 512).row_bytes == size


def test_queries_are_rounded_as_keys_are():
    found = jax.jit(Fp4Keys(128).rounded)(ROUNDING["rows"])
    np.testing.assert_array_equal(np.asarray(found, np.float32), ROUNDING["keys"])


def by_hand(scores, candidates=None):
    """Stable sorts, so that the lowest entry or block wins a tie."""
    count = -(-len(scores) // BLOCKS.size)
    if candidates is None:
        maxima = np.array([scores[b * BLOCKS.size : (b + 1) * BLOCKS.size].max() for b in range(count - 1)])
        candidates = sorted([*np.argsort(-maxima, stable=True)[: BLOCKS.kept - 1], count - 1]) if count else []
        allowed = np.arange(len(scores))
    else:
        allowed = np.array([e for e in range(len(scores)) if e // BLOCKS.size in candidates], int)
    return sorted(allowed[np.argsort(-scores[allowed], stable=True)[:K]]), candidates


@pytest.mark.parametrize("backend", ["xla", slow("reference")])
def test_both_levels_with_ties_short_blocks_and_padding(backend):
    rng = np.random.default_rng(0)
    lengths = np.array([0, 1, 8, 9, 40, 41, 47, 513, 700, 768], np.int32)
    table = 1 + rng.permutation(24).reshape(2, 12)
    pages = Pages(jnp.asarray(table), jnp.arange(len(lengths)) % 2, 64)
    keys = rng.integers(-2, 3, (25 * 64, 4)).astype(np.float32)  # Small integers tie often, and sum exactly.
    keys[:64] = np.nan
    q = rng.integers(-2, 3, (2, len(lengths), 3, 4)).astype(np.float32)
    weights = rng.integers(-1, 3, (2, len(lengths), 3)).astype(np.float32)

    @jax.jit
    def both():
        layout = IndexKeys(4, fp8=False)
        pool = layout.encode(jnp.asarray(keys))
        options = {"pages": pages, "blocks": BLOCKS, "backend": backend}
        first, found = select_two_level(q[0], pool, layout, weights[0], lengths, K, **options)
        return (
            first,
            found,
            select_two_level(q[1], pool, layout, weights[1], lengths, K, candidates=found, **options)[0],
        )

    for token, (first, found, second) in enumerate(zip(*jax.device_get(both()), strict=True)):
        own = keys.reshape(25, 64, 4)[table[token % 2]].reshape(-1, 4)[: lengths[token]]
        scores = [weights[i, token] @ np.maximum(q[i, token] @ own.T, 0) for i in range(2)]
        chosen, candidates = by_hand(scores[0])
        assert sorted(first[first >= 0]) == chosen
        assert found.tolist() == [*candidates, *[-1] * (BLOCKS.kept - len(candidates))]
        assert sorted(second[second >= 0]) == by_hand(scores[1], candidates)[0]
