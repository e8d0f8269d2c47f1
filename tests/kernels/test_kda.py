"""Kimi delta attention over ragged steps, against its definition in NumPy, for each request on its own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from pallas_kernels.checks import kda as cases
from pallas_kernels.checks.case import in_stacks
from pallas_kernels.kda import HeadState, Pool, Projections, kda, plan_step, whole_sequence
from tests.kernels.backends import f64, needs_gpu, relative_error
from tests.support.marks import slow

HEADS = 3
LENGTH = 120
TOKENS = 96
SLOTS = 4
FIRST_ROW = SLOTS * HEADS  # Another layer's rows come first.


def definition(x, weights):
    q, k, v, decay, beta = map(f64, x)
    tokens, heads, dim = q.shape

    def convolved(signal, kernel):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(signal, [(3, 0), (0, 0), (0, 0)]), 4, axis=0)
        mixed = (windows * f64(kernel).reshape(heads, dim, 4)).sum(-1)
        return mixed * expit(mixed)

    q, k, v = map(convolved, (q, k, v), weights.convolutions)
    q, k = (part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
    logits = np.exp(f64(weights.log_rate))[:, None] * (decay + f64(weights.decay_bias).reshape(heads, dim))
    state, out = np.zeros((heads, dim, dim)), np.zeros(q.shape)
    for t in range(tokens):
        state *= np.exp(-5 * expit(logits[t]))[..., None]
        error = v[t] - np.einsum("hkv,hk->hv", state, k[t])
        state += np.einsum("h,hk,hv->hkv", expit(beta[t]), k[t], error)
        out[t] = np.einsum("hkv,hk->hv", state, q[t]) * dim**-0.5
    return out


class Session:
    """Two texts, whose pieces are run in slots. Everything unused holds NaN."""

    def __init__(self, backend, width):
        dim, dtype, self.tolerance = (128, jnp.bfloat16, 1e-2) if backend == "gpu" else (8, jnp.float32, 1e-5)
        self.weights = cases.weights(HEADS, dim)
        both = jax.device_get(cases.projections(2 * LENGTH, HEADS, dim, dtype))
        self.texts = [Projections(*(part[first : first + LENGTH] for part in both)) for first in (0, LENGTH)]
        self.wanted = [definition(text, self.weights) for text in self.texts]
        parts = HeadState(dim, jnp.dtype(dtype), 4).with_drafts(width - 1).parts
        self.pool = self.snapshots = tuple(
            np.full((2 * FIRST_ROW, *part.shape), 77 if part.dtype == np.int32 else np.nan, part.dtype)
            for part in parts
        )

        @partial(jax.jit, static_argnums=0)
        def step(decode, x, weights, spans, marks, *pools):
            plan = plan_step(*spans, tokens=TOKENS, width=width, decode=decode, marks=marks)
            return kda(x, weights, plan, *(Pool(arrays, jnp.int32(FIRST_ROW)) for arrays in pools), backend=backend)

        self.step = step

    def run(self, *pieces, decode=False, marks=()):
        """A piece is a slot, a text, a start, an end, how far to commit, and how many of its last tokens are wrong."""
        x = Projections(*(np.full((TOKENS, *part.shape[1:]), np.nan, part.dtype) for part in self.texts[0]))
        spans = np.zeros((4, SLOTS), np.int32)
        first, right = 0, []
        for row, (slot, text, start, end, commit, wrong) in enumerate(pieces):
            spans[:, row] = slot, start, end, commit
            count = end - start - wrong
            for part, source in zip(x, self.texts[text], strict=True):
                part[first : first + count] = source[start : start + count]
            right.append((first, self.wanted[text][start : start + count]))
            first += end - start
        marks = np.array([*marks, (0, 0), (0, 0)][:2], np.int32)
        arguments = x, in_stacks(self.weights), spans, marks, self.pool, self.snapshots
        out, self.pool, self.snapshots = jax.device_get(self.step(decode, *arguments))
        for first, wanted in right:
            assert relative_error(out[first : first + len(wanted)], wanted) < self.tolerance
        assert np.isnan(self.pool[0][:FIRST_ROW]).all() and np.isnan(self.snapshots[0][:FIRST_ROW]).all()

    def restore(self, source, number, slot):
        rows = [slice(FIRST_ROW + block * HEADS, FIRST_ROW + (block + 1) * HEADS) for block in (number, slot)]
        self.pool = tuple(map(np.array, self.pool))
        for part, saved in zip(self.pool, source, strict=True):
            part[rows[1]] = saved[rows[0]]


def certain(slot, text, start, end):
    return slot, text, start, end, end, 0


GPU = pytest.param("gpu", marks=needs_gpu)


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.ci), slow("reference"), GPU])
def test_chunks_single_tokens_and_snapshots(backend):
    session = Session(backend, width=1)
    session.run(certain(2, 0, 0, 1), certain(1, 1, 0, 31))
    session.run(certain(2, 0, 1, 3), certain(1, 1, 31, 100), marks=[(2, 3), (2 + 32, 1)])
    session.run(certain(1, 1, 100, 101), certain(2, 0, 3, 90))
    for position in range(90, 96):
        session.run(certain(2, 0, position, position + 1), certain(1, 1, position + 11, position + 12), decode=True)
    for snapshot, start in (3, 32), (1, 64):
        session.restore(session.snapshots, snapshot, slot=3)
        session.run(certain(3, 1, start, start + 20))
    # As on a decode server, the last token runs again.
    session.run(certain(3, 1, 83, 84), decode=True)
    session.run(certain(3, 1, 84, 85), certain(2, 1, 0, 16))


@pytest.mark.parametrize("backend", [slow("xla"), GPU])
def test_rejected_drafts_leave_no_trace(backend):
    session = Session(backend, width=3)
    session.run(certain(1, 0, 0, 9), (2, 1, 0, 2, 0, 0))
    start = 9
    for step, wrong in enumerate([0, 2, 1, 0, 0, 2, 2, 0, 1, 0]):
        held_back = 2 * (step % 2)
        session.run((1, 0, start, start + 3, start - held_back, wrong), decode=step % 3 > 0)
        start += 3 - wrong
    # A copy of a slot that was held back goes on from any position between its state and its last right token.
    session.restore(session.pool, 1, slot=3)
    session.run(certain(3, 0, start - 5, 80), certain(1, 0, start, 50), (2, 1, 2, 5, 2, 1))
    # A short piece with a snapshot inside it.
    session.run(certain(2, 1, 4, 15))
    session.run((2, 1, 15, 18, 15, 0), marks=[(0, 2)])
    session.restore(session.snapshots, 2, slot=1)
    session.run((1, 1, 16, 19, 16, 0), (2, 1, 18, 21, 18, 0), decode=True)


@pytest.mark.ci
def test_equal_keys_and_the_fastest_decay_keep_their_precision():
    x, weights = jax.device_get(cases.projections(40, HEADS, 8, jnp.float32)), cases.weights(HEADS, 8)
    for decay in -50, 50:
        extreme = x._replace(k=np.ones_like(x.k), decay=np.full_like(x.decay, decay), beta=np.full_like(x.beta, 20))
        assert relative_error(jax.jit(whole_sequence)(extreme, weights), definition(extreme, weights)) < 1e-5
