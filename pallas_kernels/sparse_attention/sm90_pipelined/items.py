"""An item is up to 64 heads of one token, over all its rows or a share of them. Blocks take items in rounds.

If the last round would leave half of the blocks idle, pairs of blocks share its rows, and merge their own results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.sparse_attention.sm90 import HEADS
from pallas_kernels.sparse_attention.sm90_pipelined.ring import Ring

MOST_SPLITS = 32
FEW_ROUNDS = 8  # With more, the first's latency and the last's idle blocks matter little.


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
    paired: int = 0  # The last items, which are halves.

    @staticmethod
    def of(tokens: int, heads: int, steps: int, multiprocessors: int) -> "Items":
        """A token has at most `steps`."""
        whole = tokens * pl.cdiv(heads, HEADS)
        splits = max(1, min(multiprocessors // whole, steps, MOST_SPLITS))
        rounds, rest = divmod(whole, multiprocessors)
        fits = 0 < 2 * rest <= multiprocessors and multiprocessors % 2 == 0
        if fits and steps > 1 and splits <= 2 and rounds < FEW_ROUNDS:
            return Items(tokens, heads, 1, min(2 * whole, multiprocessors), 2 * rest)
        return Items(tokens, heads, splits, min(whole * splits, multiprocessors))

    @property
    def head_blocks(self) -> int:
        return pl.cdiv(self.heads, HEADS)

    @property
    def are_few(self) -> bool:
        return len(self) <= FEW_ROUNDS * self.blocks

    @property
    def cluster(self) -> int:
        return 2 if self.paired else 1

    def __len__(self) -> int:
        return self.tokens * self.head_blocks * self.splits + self.paired // 2

    def is_paired(self, index: Array) -> Array | bool:
        return self.paired == len(self) or index >= len(self) - self.paired

    def first(self) -> Array:
        """This block's."""
        return 2 * lax.axis_index("block") + lax.axis_index("member") if self.paired else lax.axis_index("block")

    def __getitem__(self, index: Array) -> Item:
        if self.paired:
            past = jnp.maximum(index - (len(self) - self.paired), 0)
            whole = index - past + (past >> 1)
            return Item(lax.div(whole, self.head_blocks), lax.rem(whole, self.head_blocks) * HEADS, past & 1)
        rest = lax.div(index, self.head_blocks)
        return Item(lax.div(rest, self.splits), lax.rem(index, self.head_blocks) * HEADS, lax.rem(rest, self.splits))

    def each(self, work: Callable[[Array, Ring], Ring], ring: Ring) -> None:
        def one(state: tuple[Array, Ring]) -> tuple[Array, Ring]:
            return state[0] + self.blocks, work(*state)

        lax.while_loop(lambda state: state[0] < len(self), one, (self.first(), ring))
