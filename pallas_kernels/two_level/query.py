"""The arguments of a two-level selection, and how a list of blocks numbers its entries."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import Format, Stored

type Candidates = Int[Array, "tokens kept"]  # Each token's blocks, in rising order; -1 pads.


class Blocks(NamedTuple):
    """The first level keeps the `kept` best blocks of `size` entries, the newest among them."""

    size: int
    kept: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Query:
    """A token's columns are its request's first `lengths[t]` entries, or with `candidates` those in its blocks."""

    q: Float[Array, "tokens heads dim"]
    weights: Float[Array, "tokens heads"]
    lengths: Int[Array, " tokens"]
    keys: Stored
    pages: Pages
    candidates: Candidates | None
    format: Format = field(metadata={"static": True})
    k: int = field(metadata={"static": True})
    blocks: Blocks | None = field(metadata={"static": True})

    @property
    def finds_blocks(self) -> bool:
        return self.blocks is not None and self.candidates is None

    @property
    def width(self) -> int:
        """The most columns that a token has."""
        if self.blocks is None or self.candidates is None:
            return self.pages.capacity
        return min(self.pages.capacity, self.blocks.size * self.blocks.kept)

    def per_token(self) -> tuple:
        return self.q, self.weights, self.lengths, self.pages.requests, self.candidates

    def of_tokens(self, per_token: tuple) -> "Query":
        """For a tile of `per_token()`."""
        q, weights, lengths, requests, candidates = per_token
        pages = replace(self.pages, requests=requests)
        return replace(self, q=q, weights=weights, lengths=lengths, pages=pages, candidates=candidates)

    def block_counts(self) -> Int[Array, " tokens"]:
        assert self.blocks
        return -(-self.lengths // self.blocks.size)

    def column_counts(self) -> Int[Array, " tokens"]:
        if self.blocks is None or self.candidates is None:
            return self.lengths
        # Only the newest block can be short, and it is the last of the list.
        return self.lengths - self.blocks.size * jnp.maximum(self.block_counts() - self.blocks.kept, 0)

    def entries(self, columns: Int[Array, "#tokens n"]) -> Int[Array, "#tokens n"]:
        """-1 stays -1."""
        if self.blocks is None or self.candidates is None:
            return columns
        size = self.blocks.size
        blocks = jnp.take_along_axis(self.candidates, columns // size, axis=1, mode="clip")
        return jnp.where(columns < 0, -1, blocks * size + columns % size)


def in_rising_order(blocks: Int[Array, "tokens kept"]) -> Candidates:
    """So that the lowest column, which wins a tie, is also the lowest entry. As unsigned, -1 sorts last."""
    return jnp.sort(blocks.view(jnp.uint32), axis=1, stable=False).view(jnp.int32)
