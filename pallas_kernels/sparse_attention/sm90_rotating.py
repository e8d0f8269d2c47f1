"""Chooses between Hopper's two kernels for rows of 512. Both can norm and rotate the queries, and rotate the result."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from pallas_kernels.common.stacks import Weight
from pallas_kernels.rows import Merge, Norm, Rotate, Rows
from pallas_kernels.sparse_attention import sm90, sm90_pipelined, sm90_spread
from pallas_kernels.sparse_attention.sm90_pipelined.ring import DIM
from pallas_kernels.sparse_attention.source import Source


def suits(q: Any, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int) -> bool:
    """They take each head's largest score before scaling it."""
    fits = q.shape[2] == value_dim == DIM and scale > 0
    return fits and sm90.unsupported_reason(q, sources, sink, scale, value_dim) is None


def _is_last_column(step: Any) -> bool:
    return isinstance(step, Rotate) and step.interleaved and not step.first and step.cos.shape[1] == 32


def suits_rotated(q: Rows, out_rope: Rotate | None, *others: Any) -> bool:
    match q.steps:
        case [rope] | [Norm(weight=None), rope] if not callable(q.start):
            return _is_last_column(rope) and _is_last_column(out_rope) and suits(q.start, *others)
    return False


def _kernel_for(q: Any, sources: Sequence[Source]) -> Callable[..., Array | Merge]:
    return sm90_spread.launch_kernel if sm90_spread.is_faster(q, sources) else sm90_pipelined.launch_kernel


def attend(q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, _: int) -> Array | Merge:
    return _kernel_for(q, sources)(q, sources, sink, scale)


def attend_rotated(
    q: Rows, out_rope: Rotate, sources: Sequence[Source], sink: Weight | None, scale: float, _: int
) -> Array | Merge:
    norm_eps = q.steps[0].eps if isinstance(q.steps[0], Norm) else None
    return _kernel_for(q.start, sources)(q.start, sources, sink, scale, norm_eps, q.steps[-1], out_rope)
