"""The non-paged indexer path: who is served, where their keys go, and that selections do not change."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.paging import Pages
from pallas_kernels.indexer import gather, select, sm90
from pallas_kernels.indexer.gather import LEAST_TOKENS, plan_gather
from tests.kernels.backends import GPU, compiled_backends
from tests.kernels.test_indexer import hoppers_kernel, paged_case


def plan_for(counts, entries, path, width=8, decode=False):
    """Request r has `counts[r]` tokens, the last of which sees `entries[r]`, on pages 100 r + 1 onward."""
    requests = np.repeat(np.arange(len(counts)), counts)
    lengths = np.concatenate([np.linspace(end, 1, n).astype(int)[::-1] for n, end in zip(counts, entries, strict=True)])
    table = 100 * np.arange(len(counts))[:, None] + 1 + np.arange(width)
    # Padding belongs to request 0 and sees nothing.
    return plan_gather(Pages(jnp.asarray(table), jnp.pad(requests, (0, 5)), 64, decode), jnp.pad(lengths, (0, 5)), path)


def test_only_long_chunks_are_served_by_default():
    plan = plan_for([LEAST_TOKENS - 1, LEAST_TOKENS, 1, LEAST_TOKENS + 7], [500, 129, 300, 64], "auto")
    assert plan.starts.tolist() == [-1, 0, -1, 192]
    assert plan.pages[: plan.used[0]].tolist() == [101, 102, 103, 301]


def test_steps_that_could_serve_no_one_have_no_plan():
    assert plan_for([LEAST_TOKENS], [100], "paged") is None
    assert plan_for([LEAST_TOKENS // 2], [100], "auto") is None
    assert plan_for([1] * LEAST_TOKENS, [9] * LEAST_TOKENS, "auto", decode=True) is None


def test_the_contiguous_path_can_be_forced():
    plan = plan_for([1, 1], [65, 1], "contiguous", decode=True)
    assert plan.starts.tolist() == [0, 128] and plan.pages[: plan.used[0]].tolist() == [1, 2, 101]


def test_requests_that_do_not_fit_the_buffer_stay_paged():
    half = gather.MOST_ROWS // 2
    plan = plan_for([2] * 4, [gather.MOST_ROWS + 1, half, half - 64, 65], "contiguous", width=2**15)
    assert len(plan.pages) * 64 == gather.MOST_ROWS
    assert plan.starts.tolist() == [-1, 0, half, -1] and plan.used[0] * 64 == 2 * half - 64


def partial_plan(monkeypatch, args, pages):
    """With room for the first request and some of the others."""
    monkeypatch.setattr(gather, "MOST_ROWS", 2 * pages.capacity)
    plan = plan_gather(pages, args[4], "contiguous")
    assert (plan.starts > 0).any() and (plan.starts < 0).any()
    return plan


@compiled_backends
@pytest.mark.parametrize(
    ("counts", "heads", "page", "decode"),
    [([9, 1, 6, 1, 3], 64, 64, False), ([3, 5, 1, 9, 2], 32, 256, False), ([1] * 6, 64, 64, True)],
)
def test_both_paths_select_the_same_keys(how, counts, heads, page, decode, monkeypatch):
    rng = np.random.default_rng(heads)
    (q, keys, scales, weights, lengths), pages, _ = paged_case(rng, counts, heads, page, 11, decode)
    args = q, keys, scales * rng.uniform(1, 2, len(scales)), weights * rng.uniform(1, 2, weights.shape), lengths
    paged = select(*args, 50, pages=pages, backend=how["backend"])
    for plan in plan_gather(pages, lengths, "contiguous"), partial_plan(monkeypatch, args, pages):
        np.testing.assert_array_equal(select(*args, 50, pages=pages, plan=plan, backend=how["backend"]), paged)


@hoppers_kernel
def test_the_kernel_reads_served_requests_from_the_buffer_alone(monkeypatch):
    args, pages, logits = paged_case(np.random.default_rng(1), [1] * 5, 32, 64, 3, True)
    q, keys, scales, weights, lengths = args
    plan = partial_plan(monkeypatch, args, pages)
    gathered = sm90.gather(keys, scales, plan, pages, GPU["interpret"])
    scales = scales.reshape(-1, 64).at[plan.pages[: plan.used[0]]].set(np.nan).ravel()
    found = sm90.index_logits(q, keys, scales, weights, lengths, pages, gathered, interpret=GPU["interpret"])
    for row, expected in zip(np.asarray(found), logits, strict=True):
        np.testing.assert_array_equal(row[: len(expected)], expected)
