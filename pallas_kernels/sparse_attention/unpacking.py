"""A long chunk reads each quantised entry many times, so its requests' entries are first widened into a buffer."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import Plain
from pallas_kernels.indexer.gather import plan_gather
from pallas_kernels.sparse_attention import sm90_unpack, sm90_widen
from pallas_kernels.sparse_attention.source import Source

MOST_ROWS = 2**16  # With more, wide rows would miss the L2 cache more often than narrow ones.

UNPACK = FusedOp("sparse_attention", Implementation("sm90", sm90_unpack.unpack, when=sm90_widen.can_widen))


class Unpacking(NamedTuple):
    """It depends only on the step."""

    pages: Int[Array, " buffer_pages"]  # Those of the pool that fill the buffer,
    used: Int[Array, " 1"]  # and how many.
    table: Int[Array, "requests pages"]  # Into the buffer.
    served: Bool[Array, " tokens"]

    @staticmethod
    def of(pages: Pages, visible: Int[Array, " tokens"]) -> "Unpacking | None":
        """For the requests whose index keys are gathered, as far as the buffer goes."""
        if (plan := plan_gather(pages, visible, "auto")) is None:
            return None
        listed = plan.pages[: MOST_ROWS // pages.size]
        firsts = plan.starts // pages.size
        ends = firsts[pages.requests] - (-visible // pages.size)
        served = (firsts[pages.requests] >= 0) & (ends <= len(listed))
        table = (firsts[:, None] + jnp.arange(pages.table.shape[1])).clip(0, len(listed) - 1)
        return Unpacking(listed, jnp.where(served, ends, 0).max(keepdims=True), table, served)

    def split(self, source: Source, buffer: Array) -> list[Source]:
        """Each token reads all its rows from one of the two."""
        assert source.pages
        wide = Source(
            buffer,
            Plain(source.format.dim, buffer.dtype),
            source.indices,
            jnp.where(self.served, source.lengths, 0),
            replace(source.pages, table=self.table),
        )
        return [replace(source, lengths=jnp.where(self.served, 0, source.lengths)), wide]
