"""Context-parallel prefill: a rank's devices each select and attend for a share of its tokens, with all heads."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dsa_jax.attention.paged import PagedAttention
from dsa_jax.distributed import collectives
from dsa_jax.distributed.mesh import ContextMode
from dsa_jax.kv_cache.specs import Cache, Paged
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.stacks import read
from pallas_kernels.rows import Rotate, Rows
from pallas_kernels.sparse_attention import Source


def shares(tokens: int, devices: int, mode: ContextMode) -> np.ndarray:
    """Each device's tokens, in order. Numbers from `tokens` on are padding."""
    numbers = np.arange(round_up(tokens, 2 * devices))
    if mode == "round-robin-split":
        return numbers.reshape(-1, devices).T
    early, late = numbers.reshape(2, devices, -1)  # Later tokens see more, so the first block is paired with the last.
    return np.concatenate([early, late[::-1]], axis=1)


class ContextParallelAttention(PagedAttention):
    """Every device computes and stores all new rows, as with plain TP."""

    def __init__(self, mode: ContextMode, *arguments: Any) -> None:
        super().__init__(*arguments)
        batch = self.batch
        count = len(batch.tokens)
        sharded = shares(count, collectives.parts("heads"), mode)
        self._unshard = np.argsort(sharded.ravel())[:count]
        sharded = np.minimum(sharded, count - 1)  # Padding repeats the last token, and its results are dropped.
        self._shard = sharded.ravel()
        self._own_tokens = jnp.asarray(sharded)[collectives.index("heads")]
        self.queries = replace(
            batch,
            tokens=self._own(batch.tokens),
            positions=self._own(batch.positions),
            requests=self._own(batch.requests),
        )

    def select(self, cache: Cache[Paged], q: Rows, weights: Array, k: int) -> Array:
        own = super().select(cache, Rows(self._own(q.array()), self.backend), self._own(weights), k)
        return collectives.all_gather(own, "heads")[self._unshard]

    def select_two_level(self, cache: Cache[Paged], q: Rows, weights: Array, *rest: Any) -> tuple[Array, Array | None]:
        """Candidates stay with the device that selects for their tokens."""
        q = Rows(self._own(q.array()), self.backend)
        own, candidates = super().select_two_level(cache, q, self._own(weights), *rest)
        return collectives.all_gather(own, "heads")[self._unshard], candidates

    def _attend(self, q: Rows, sources: list[Source], out_rope: Rotate | None, sink: Any, **options: Any) -> Rows:
        own = collectives.all_to_all(q.array()[self._shard], "heads", split=0, join=1)
        if sink is not None:
            sink = collectives.all_gather(read(sink), "heads")
        mixed = super()._attend(Rows(own, self.backend), sources, None, sink, **options).array()
        mixed = collectives.all_to_all(mixed, "heads", split=1, join=0)[self._unshard]
        return Rows(mixed, self.backend).then(out_rope)

    def _own(self, per_token: Array) -> Array:
        return per_token[self._own_tokens]
