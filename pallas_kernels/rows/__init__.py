"""The work between matmuls, described first and done when its result is asked for, so that it can be one kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.common.stacks import StackSlice, read
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Format, IndexKeys, QuantisedActivations, Stored, put
from pallas_kernels.rows import sm80
from pallas_kernels.rows.reference import Gated, Merge, Norm, Pool, Rotate, Rounding, Start, Step, SwiGlu, Target

__all__ = ["Gated", "Merge", "Norm", "Pool", "Rotate", "Rows", "SwiGlu"]

CHAIN = FusedOp("rows", Implementation("sm80", sm80.run, sm80.unsupported_reason))
ROPE = FusedOp("rows", Implementation("sm80", sm80.apply_rope, sm80.unsupported_reason, when=sm80.rope_is_in_place))


def _begin(start: Start) -> Array:
    return start() if callable(start) else start


@dataclass(frozen=True, eq=False)
class Rows:
    """Vectors [tokens, dim] or [tokens, heads, dim]: `start`, after each of `steps`."""

    start: Start
    backend: Backend
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step | None) -> "Rows":
        return Rows(self.start, self.backend, self.steps + tuple(step for step in steps if step))

    @cached_property
    def spec(self) -> jax.ShapeDtypeStruct:
        spec = jax.eval_shape(_begin, self.start) if callable(self.start) else self.start
        return jax.ShapeDtypeStruct(spec.shape, spec.dtype)

    def array(self) -> Array:
        if callable(self.start) or any(isinstance(step, Norm) for step in self.steps):
            fused = self._fused(None)
            return fused[0] if fused else self._unfused()
        if kernel := ROPE.kernel(self.start, self.steps, self.spec, None, backend=self.backend):
            return kernel(self.start, *self.steps)
        return self._unfused()

    def rounded(self, ue8m0: bool) -> QuantisedActivations:
        if fused := self._fused(Rounding(ue8m0)):
            return QuantisedActivations(*fused)
        return QuantisedActivations.of(self._unfused(), ue8m0)

    def encode(self, format: Format, after: int = 0) -> Stored:
        """`after` that many rows, which hold anything."""
        if fused := self._fused(format, after=after):
            return fused
        stored = jax.lax.optimization_barrier(format.encode(self._unfused()))  # Or a GPU's `decode` undoes rounding.
        return tuple(jnp.pad(part, [(after, 0)] + [(0, 0)] * (part.ndim - 1)) for part in stored) if after else stored

    def index_queries(self, format: IndexKeys, weights: Float[Array, "tokens heads"]) -> Stored:
        """`encode`, with each head's scale times its weight. A scale is positive, so it can leave the ReLU."""
        if fused := self._fused(format, weights=weights):
            return fused
        codes, scales = format.encode(self._unfused())
        return codes, scales * weights

    def put(self, format: Format, stored: Stored, rows: Int[Array, " tokens"] | StackSlice) -> Stored:
        """`formats.put` of the encoded vectors, where row 0 is the spare one."""
        return self._fused(format, into=(stored, rows)) or put(stored, read(rows), format.encode(self._unfused()))

    def _fused(self, target: Target, **options: Any) -> Stored | None:
        chain = self.start, self.steps, self.spec, target
        kernel = CHAIN.kernel(*chain, backend=self.backend)
        return kernel(*chain, **options) if kernel else None

    def _unfused(self) -> Array:
        x = _begin(self.start)
        for step in self.steps:
            x = step(x)
        return x
