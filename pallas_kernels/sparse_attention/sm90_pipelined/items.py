"""An item is up to 64 heads of one token, over all its rows or a share of them. Blocks take items in rounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.sparse_attention.sm90 import HEADS
from pallas_kernels.sparse_attention.sm90_pipelined.ring import Ring

MOST_SPLITS = 32


class Item(NamedTuple):
    token: Array
    first_head: Array
    split: Array


@dataclass(frozen=True)
class Items:
    tokens: int
    heads: int
    splits: int  # Shares of a token's rows, when there are too few tokens to fill the GPU.
    blocks: int

    @staticmethod
    def of(tokens: int, heads: int, steps: int, multiprocessors: int) -> "Items":
        """A token has at most `steps`."""
        whole = tokens * pl.cdiv(heads, HEADS)
        splits = max(1, min(multiprocessors // whole, steps, MOST_SPLITS))
        return Items(tokens, heads, splits, min(whole * splits, multiprocessors))

    @property
    def head_blocks(self) -> int:
        return pl.cdiv(self.heads, HEADS)

    def __len__(self) -> int:
        return self.tokens * self.head_blocks * self.splits

    def __getitem__(self, index: Array) -> Item:
        rest = lax.div(index, self.head_blocks)
        return Item(lax.div(rest, self.splits), lax.rem(index, self.head_blocks) * HEADS, lax.rem(rest, self.splits))

    def each(self, work: Callable[[Array, Ring], Ring], ring: Ring) -> None:
        def one(state: tuple[Array, Ring]) -> tuple[Array, Ring]:
            return state[0] + self.blocks, work(*state)

        lax.while_loop(lambda state: state[0] < len(self), one, (lax.axis_index("block"), ring))
