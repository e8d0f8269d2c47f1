"""Sparse attention's tables: the forward pass, the same with its log-sum-exp, and the backward pass."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.implementations import FusedOp, Implementation, Op
from pallas_kernels.rows import Rows
from pallas_kernels.sparse_attention import reference, sm80, sm90, sm90_backward, sm90_rotating, tpu, xla
from pallas_kernels.sparse_attention.source import Source


def _on_sm90(q: Array, sources: Sequence[Source], *args: Any, interpret: bool) -> tuple[Array, Array]:
    heads = q.shape[1]
    padded = pad_to(q, round_up(heads, 8 if heads < sm90.HEADS else sm90.HEADS), axis=1)
    merge = sm90.launch_kernel(padded, sources, *args, interpret, unmerged=True)
    out = merge.parts[0] if len(merge.parts) == 1 else Rows(merge, "xla" if interpret else "gpu").array()
    return out[:, :heads], jax.nn.logsumexp(merge.log_totals[..., :heads], axis=0)


def _on_sm80(*args: Any) -> tuple[Array, Array]:
    merge = sm80.launch_unmerged(*args)
    out = merge.parts[0] if len(merge.parts) == 1 else Rows(merge, "gpu").array()
    return out, jax.nn.logsumexp(merge.log_totals, axis=0)


def _portable_is_faster(*args: Any) -> bool:
    return sm90.unsupported_reason(*args) is None and sm80.beats_hoppers(*args)


def _on_tpu(*args: Any, interpret: bool) -> tuple[Array, Array]:
    """The kernel keeps no log-sum-exp, so XLA scores the rows again, and mixes a single channel."""
    return tpu.attend(*args, interpret=interpret), xla.attend_with_lse(*args[:-1], 1)[1]


ATTEND = Op(
    "sparse_attention",
    Implementation("sm90", sm90_rotating.attend, when=sm90_rotating.suits),
    Implementation("sm80", sm80.attend, when=_portable_is_faster),
    Implementation("sm90", sm90.attend, sm90.unsupported_reason, interpretable=True),
    Implementation("sm80", sm80.attend, sm90.unsupported_reason),
    Implementation("tpu", tpu.attend, tpu.unsupported_reason, interpretable=True),
    Implementation("xla", xla.attend),
    Implementation("reference", reference.attend),
)
# With the queries' norm and RoPE, and the result's RoPE.
ATTEND_ROTATED = FusedOp(
    "sparse_attention", Implementation("sm90", sm90_rotating.attend_rotated, when=sm90_rotating.suits_rotated)
)
ATTEND_WITH_LSE = Op(
    "sparse_attention",
    Implementation("sm90", _on_sm90, sm90.unsupported_reason, interpretable=True),
    Implementation("sm80", _on_sm80, sm90.unsupported_reason),
    Implementation("tpu", _on_tpu, tpu.unsupported_reason, interpretable=True),
    Implementation("xla", xla.attend_with_lse),
    Implementation("reference", reference.attend_with_lse),
)
# JAX differentiates the reference itself.
BACKWARD = Op(
    "sparse_attention_backward",
    Implementation("sm90", sm90_backward.backward, sm90_backward.unsupported_reason, interpretable=True),
    Implementation("xla", xla.backward),
)
