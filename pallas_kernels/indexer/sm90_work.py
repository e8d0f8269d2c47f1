"""Which steps of which group of tokens' keys a block of the prefill kernel scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.indexer.gpu import share

type Part = Callable[[Array], tuple[Array, Array]]  # From a length, a block's first step and its number of steps.

FEW_GROUPS = 128
WAVES = 15  # With more groups: enough that the last wave of blocks is a small part.
RESIDENT = 2  # Blocks on a multiprocessor.


@dataclass(frozen=True)
class Work:
    tokens: int
    group_tokens: int
    step: int  # Keys.

    @property
    def groups(self) -> int:
        return pl.cdiv(self.tokens, self.group_tokens)

    @property
    def blocks(self) -> int:
        wave = RESIDENT * multiprocessors()
        return wave if self.groups <= FEW_GROUPS else pl.cdiv(WAVES * wave, self.groups) * self.groups

    def each(self, lengths: Ref, score: Callable[[Array, Part], None]) -> None:
        """Calls `score(first token, part)` for each group that this block has a part of."""
        if self.groups <= FEW_GROUPS:
            return self._in_one_wave(lengths, score)
        splits = self.blocks // self.groups
        least = max(4, 32 // splits)  # Steps. Where the groups alone fill the GPU, short keys are not worth splitting.
        index = self.blocks - 1 - lax.axis_index("block")  # Later tokens see more keys, so they start first.
        split = lax.rem(index, splits)
        score(lax.div(index, splits) * self.group_tokens, lambda n: share(n, self.step, split, splits, least))

    def _in_one_wave(self, lengths: Ref, score: Callable[[Array, Part], None]) -> None:
        """All groups' steps are laid end to end, and blocks take equal stretches, however the lengths differ."""
        total = simt.shuffle(self._ends(lengths)[-1], 31)
        each = lax.div(total + self.blocks - 1, self.blocks)
        start = each * lax.axis_index("block")
        stop = jnp.minimum(start + each, total)

        def score_group(at: Array) -> Array:
            ends = self._ends(lengths)  # Again, since the products leave no registers to keep them in.
            group = simt.warp_reduce("add", reduce(lax.add, [jnp.int32(end <= at) for end in ends]))
            begin = simt.warp_reduce("max", reduce(lax.max, [jnp.where(end <= at, end, 0) for end in ends]))
            until = simt.warp_reduce("min", reduce(lax.min, [jnp.where(end <= at, stop, end) for end in ends]))
            until = jnp.minimum(until, stop)
            first = at - begin
            score(group * self.group_tokens, lambda n: (first, jnp.minimum(self._steps(n) - first, until - at)))
            return until

        lax.while_loop(lambda at: at < stop, score_group, start)

    def _steps(self, length: Array) -> Array:
        return lax.div(length + self.step - 1, self.step)

    def _ends(self, lengths: Ref) -> list[Array]:
        """Of a lane's few neighbouring groups: the steps of each, with those of all before it."""
        count = pl.cdiv(self.groups, 32)
        steps = []
        for i in range(count):
            first = ((simt.thread_id() & 31) * count + i) * self.group_tokens
            own = [lengths[jnp.minimum(first + t, self.tokens - 1)] for t in range(self.group_tokens)]
            steps.append(jnp.where(first < self.tokens, self._steps(reduce(lax.max, own)), 0))
        ends = list(accumulate(steps))
        before = simt.warp_cumsum(ends[-1]) - ends[-1]
        return [before + end for end in ends]
