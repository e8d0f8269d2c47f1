"""The choice of a back end, and what a caller is told about bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import dispatch

Q, KV, INDICES = np.ones((2, 8, 512), jnp.bfloat16), np.ones((5, 512), jnp.bfloat16), np.zeros((2, 3), int)


def attention(q=Q, kv=KV, indices=INDICES, **options):
    return pk.sparse_attention(q, kv, indices, **{"scale": 1.0, "value_dim": 512} | options)


@pytest.mark.parametrize(
    ("device", "q", "backend", "reason"),
    [
        (None, Q, "gpu", "Hopper"),
        (None, Q[:, :5], "xla", "5 heads"),
        (None, Q.astype(np.float32), "xla", "float32"),
        ("the device is old", Q, "xla", "the device is old"),
    ],
)
def test_auto_says_why(monkeypatch, device, q, backend, reason):
    monkeypatch.setattr(dispatch, "device_obstacle", lambda: device)
    with dispatch.record() as choices:
        jax.eval_shape(lambda: attention(q))
    (choice,) = choices
    assert choice[:2] == ("sparse_attention", backend) and reason in choice.reason


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(q=Q[:, :5], backend="gpu"), "5 heads.*use 'xla'"),
        (lambda: attention(backend="cuda"), "'cuda' is unknown"),
        (lambda: attention(backend="tpu"), "no Pallas TPU kernels"),
        (lambda: attention(q=Q[0]), r"q must be \[tokens, heads, dim\]"),
        (lambda: attention(kv=KV[:, :64]), "kv has dim=64"),
        (lambda: attention(kv=KV[:0]), "kv has no rows"),
        (lambda: attention(indices=INDICES * 1.0), "indices must hold integers"),
        (lambda: attention(value_dim=513), "value_dim must be from 1 to dim=512"),
        (lambda: attention(sink=np.zeros(3)), "sink has heads=3"),
        (lambda: pk.top_k(KV, np.ones(5, int), 0), "k must be at least 1"),
        (lambda: pk.top_k(KV, np.ones(5, int), 4096, backend="gpu"), "k=4096 is over 2048"),
        (lambda: pk.top_k(KV, np.ones(4, int), 1), "lengths has tokens=4"),
        (lambda: pk.index_logits(Q, KV, np.ones(5), np.ones((2, 7)), np.ones(2, int)), "weights has heads=7"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_kernel_that_cannot_be_interpreted_says_so():
    with pytest.raises(NotImplementedError, match="cannot interpret"):
        pk.top_k(KV, np.ones(5, int), 2, backend="gpu", interpret=True)
