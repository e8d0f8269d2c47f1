"""Stages of shared memory that some warps fill and others read, and the copy engine's instructions that fill them.

Pallas's barriers count every thread of a warpgroup, and its copies are a warpgroup's. These are a warp's.

An arrival can overtake the warp's own loads from the stage, and then so can the copy that fills it again. So a warp
frees a stage only once it has used those values, or at an address that depends on them.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref, TensorMap
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.formats import Quantised

ELECT = ".reg .pred leader; elect.sync _|leader, -1; "
EVICT_FIRST = 0x12F0000000000000  # The L2 cache's policy for what is read once, which then displaces nothing else.
BURST = 256  # Bytes of a row. V4's experts take 6% longer if memory is asked for only half of that at a time.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrices:
    """Weights [groups, outputs, inputs]. The copy engine needs a whole array, so a layer is found by its first row."""

    values: Any  # [layers * groups * outputs, bytes]
    scales: Any
    layer: Any
    outputs: int = field(metadata={"static": True})

    @staticmethod
    def of(weights: Quantised) -> "Matrices":
        values = weights.values
        stack, layer = (values.stack, values.layer) if isinstance(values, StackSlice) else (values, None)
        return Matrices(stack.reshape(-1, stack.shape[-1]), weights.scales, layer, weights.shape[1])

    def first_row(self, group: Array) -> Array:
        layer = 0 if self.layer is None else self.layer[...]
        return (layer * self.scales.shape[0] + group) * self.outputs


def start_barriers(first: Array, arrivals: dict[int, int]) -> None:
    """One warp gives each barrier, by its index from `first`, the arrivals that end a phase."""
    text = "".join(f"@leader mbarrier.init.shared::cta.b64 [$0+{8 * i}], {count}; " for i, count in arrivals.items())
    simt.ptx(ELECT + text + "fence.mbarrier_init.release.cluster;", first)


def wait_text(barrier: str, phase: str) -> str:
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 over, [{barrier}], {phase}"
    return f"{{ .reg .pred over; again: {attempt}; @!over bra again; }} "


class Turn(NamedTuple):
    """One use of a stage. Its barriers are shared addresses."""

    stage: Array
    phase: Array
    full: Array
    free: Array

    def wait_until_full(self) -> None:
        simt.ptx(wait_text("$0", "$1"), self.full, self.phase)

    def wait_until_free(self) -> None:
        simt.ptx(wait_text("$0", "$1"), self.free, self.phase ^ 1)


class Ring(NamedTuple):
    full: Array  # The first stage's barriers.
    free: Array
    stages: int

    def turn(self, count: Array) -> Turn:
        laps = lax.div(count, self.stages)
        stage = count - laps * self.stages
        return Turn(stage, laps & 1, self.full + 8 * stage, self.free + 8 * stage)


def arrive(*barriers: Array) -> None:
    """For the whole warp."""
    each = "".join(f"@leader mbarrier.arrive.shared::cta.b64 _, [${i}]; " for i in range(len(barriers)))
    simt.ptx("bar.warp.sync -1; " + ELECT + each, *barriers)


def expect(barrier: Array, size: Array | int) -> None:
    """Arrive for the warp, and hold the barrier until copies have brought `size` bytes."""
    text = "@leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    simt.ptx("bar.warp.sync -1; " + ELECT + text, barrier, size)


def copy_box(
    source: TensorMap, row: Array, column: Array, target: Array, barrier: Array, blocks: int = 1, once: bool = False
) -> None:
    """Start a warp's copy, to the same place in `blocks` of its cluster. What lies outside `source` is zero."""
    text = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[$3], [$0, {$2, $1}], [$4]"
    if blocks > 1:
        text += ".multicast::cluster"
        operands += f", {2**blocks - 1}"
    if once:
        text += ".L2::cache_hint"
        operands += f", {EVICT_FIRST}"
    simt.ptx(f"{ELECT} @leader {text} {operands};", source, row, column, target, barrier)


def prefetch_burst(source: TensorMap, row: Array, column: Array) -> None:
    """Before a `copy_box` of bytes that are read once: if it begins a burst, the L2 cache fetches all of that."""
    if source.ref.shape[1] % BURST:  # Bursts would straddle memory's own, and one past a row's end is slow.
        return

    @pl.when(column & (BURST - 1) == 0)
    def _() -> None:
        text = f"cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [$0, {{$2, $1}}], {EVICT_FIRST};"
        simt.ptx(f"{ELECT} @leader {text}", TensorMap(source.ref, (source.box[0], BURST)), row, column)


def copy_bytes(source: Ref, size: Array, target: Array, barrier: Array) -> None:
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$0], $1, [$3];"
    simt.ptx(f"{ELECT} @leader {text}", source, size, target, barrier)


def sync_cluster() -> None:
    simt.ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
