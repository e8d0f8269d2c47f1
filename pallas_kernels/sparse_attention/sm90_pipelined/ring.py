"""The three tiles of shared memory through which queries, rows and results pass, and their barriers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt

DIM = 512
# In bytes. Eight rows of 64 channels make a swizzled column, and a tile has 64 rows.
COLUMN = 1024
EIGHT_ROWS = DIM // 64 * COLUMN
TILE = 8 * EIGHT_ROWS
# A half-width tile follows the ring: the queries' channels for which registers have no room, and the probabilities.
SPARE = 3 * TILE
SPARE_EIGHT_ROWS = EIGHT_ROWS // 2
SPARE_COLUMNS = 3
PROBS = SPARE + SPARE_COLUMNS * COLUMN

# Each tile's notes.
NOTES = SPARE + TILE // 2
DECAY = 0  # By head, what its output is multiplied by before this step,
FINAL = 256  # and after the item's last.
MASK = 512  # A bit for each real row.
IS_LAST = 520
FILLED = 528
FREE = 536
NOTES_BYTES = 544

PROBS_FILLED = NOTES + 3 * NOTES_BYTES
PROBS_FREE = PROBS_FILLED + 8
PROBS_PHASE = 3
# For the other block of a pair: the logarithms of the heads' totals, and the tile that stages the result.
LOG_TOTALS = PROBS_FREE + 8
LAST_TILE = LOG_TOTALS + 256


def scratch() -> Any:
    """It must fit 226 KiB, since Mosaic's own byte takes the last."""
    return plgpu.SMEM((LAST_TILE // 4 + 4,), jnp.int32)


def lane() -> Array:
    return simt.thread_id() & 31


def warp() -> Array:
    return simt.thread_id() >> 5 & 3


def init_barriers(base: Array) -> None:
    """Warps arrive, and at `FILLED` so do the threads that copy."""
    arrivals = {PROBS_FILLED: 4, PROBS_FREE: 8}
    for notes in range(NOTES, PROBS_FILLED, NOTES_BYTES):
        arrivals |= {notes + FILLED: 4 + simt.WARPGROUP, notes + FREE: 8}
    text = "".join(f"@$1 mbarrier.init.shared.b64 [$0+{at}], {count}; " for at, count in arrivals.items())
    simt.ptx(text, base, simt.thread_id() == 0)
    simt.sync_block()


def arrive(barrier: Array, where: Array | bool = True, count: int = 1) -> None:
    """Once for the warp."""
    simt.ptx(f"bar.warp.sync -1; @$1 mbarrier.arrive.shared.b64 _, [$0], {count};", barrier, (lane() == 0) & where)


def _wait(barrier: Array, phase: Array) -> None:
    text = ".reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra again;"
    simt.ptx(text, barrier, phase)


class Ring(NamedTuple):
    """Where a warpgroup is in the order of tiles, which all of them follow."""

    base: Array
    slot: Array
    stride: Array  # 1 or 2.
    phases: Array  # Of the barriers on which this warpgroup waits: a bit for each tile, and one for the probabilities.

    @staticmethod
    def start(base: Array, phases: int = 0) -> "Ring":
        return Ring(base, jnp.int32(0), jnp.int32(1), jnp.int32(phases))

    @property
    def tile(self) -> Array:
        return self.base + self.slot * TILE

    def note(self, at: int) -> Array:
        return self.base + self.slot * NOTES_BYTES + (NOTES + at)

    def by_head(self, at: int) -> Array:
        """The note of the thread's two heads."""
        return self.note(at) + 8 * (simt.thread_id() >> 2 & 31)

    @property
    def log_totals(self) -> Array:
        """Of the thread's two heads."""
        return self.base + LOG_TOTALS + 8 * (simt.thread_id() >> 2 & 31)

    def wait(self, barrier: int) -> None:
        _wait(self.note(barrier), self.phases >> self.slot & 1)

    def wait_for_probs(self, barrier: int) -> None:
        _wait(self.base + barrier, self.phases >> PROBS_PHASE & 1)

    def after_probs(self) -> "Ring":
        return self._replace(phases=self.phases ^ 1 << PROBS_PHASE)

    def has_passed(self, barrier: int) -> Array:
        text = "mbarrier.test_wait.parity.shared.b64 $0, [$1], $2;"
        return simt.ptx(text, self.note(barrier), self.phases >> self.slot & 1, out=(jnp.bool_,))[0]

    def next(self) -> "Ring":
        slot = self.slot + self.stride
        return Ring(self.base, lax.select(slot >= 3, slot - 3, slot), self.stride, self.phases ^ 1 << self.slot)

    def after_queries(self) -> "Ring":
        """Their tile is free sooner than the one before it, which stages a result. So the order turns round."""
        return self.next()._replace(stride=3 - self.stride)


class Loop(NamedTuple):
    goes_on: Array
    last_slot: Array  # -1 before the item's first step.
    ring: Ring


def each_step(step: Callable[[Loop], Loop], ring: Ring) -> tuple[Ring, Ring]:
    """From an item's queries. Returns the ring at its last step, and after it."""
    first = Loop(jnp.bool_(True), jnp.int32(-1), ring.after_queries())
    done = lax.while_loop(lambda state: state.goes_on, step, first)
    return done.ring._replace(slot=done.last_slot), done.ring
