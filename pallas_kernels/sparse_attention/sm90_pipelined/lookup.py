"""Finds the rows of a token's steps, through all its sources. A row number takes two loads, which nothing waits for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.sparse_attention.sm90_gather import ROWS
from pallas_kernels.sparse_attention.source import Source


def _load(row: Ref, column: Array, where: Array, otherwise: int) -> Array:
    text = simt.address(1) + f"mov.b32 $0, {otherwise}; @$3 ld.global.nc.b32 $0, [at];"
    return simt.ptx(text, row, 4 * column, where, out=(jnp.int32,))[0]


class Lookup:
    """For one thread, which has place `own` in each step. Steps are counted through the sources, which hold refs."""

    def __init__(self, sources: Sequence[Source], token: Array, own: Array) -> None:
        self.sources = sources
        self.token = token
        self.own = own
        self.lengths = [jnp.clip(source.lengths[token], 0, source.slots) for source in sources]
        self.requests = [source.pages and source.pages.requests[token] for source in sources]
        *ends, self.steps = accumulate(lax.div(length + ROWS - 1, ROWS) for length in self.lengths)
        self.starts: list[Array | int] = [0, *ends]

    def source_at(self, step: Array) -> Array:
        """Steps past the end are the last source's, and all padding."""
        return sum((jnp.int32(step >= start) for start in self.starts[1:]), jnp.int32(0))

    def in_source(self, step: Array, work: Callable[[int], Any]) -> Any:
        return lax.switch(self.source_at(step), [partial(work, n) for n in range(len(self.sources))])

    def entry(self, step: Array) -> Array:
        def load(n: int) -> Array:
            slot = (step - self.starts[n]) * ROWS + self.own
            indices: Ref = self.sources[n].indices
            if indices is None:
                return jnp.where(slot < self.lengths[n], slot, -1)
            return _load(indices.at[self.token], slot, slot < self.lengths[n], -1)

        return self.in_source(step, load)

    def start_row(self, step: Array, entry: Array) -> Callable[[], Array]:
        """The function returned gives the entry's row, or -1."""

        def load(n: int) -> tuple[Array, Array]:
            source = self.sources[n]
            real = (entry >= 0) & (entry < source.entries)
            if source.pages is None:
                return jnp.int32(0), jnp.where(real, entry, -1)
            table: Ref = source.pages.table
            column, offset = (op(entry.astype(jnp.uint32), jnp.uint32(source.pages.size)) for op in (lax.div, lax.rem))
            page = _load(table.at[self.requests[n]], jnp.int32(column), real, 0)
            return page, jnp.where(real, jnp.int32(offset), -1)

        page, offset = self.in_source(step, load)
        sizes = [source.pages.size if source.pages else 0 for source in self.sources]
        size = sum(jnp.where(self.source_at(step) == n, size, 0) for n, size in enumerate(sizes) if size)
        return lambda: page * size + offset
