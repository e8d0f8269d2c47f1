"""One block's share of a matmul on any GPU from Ampere on: some rows, wherever they lie, times some outputs.

Both operands pass through a ring of stages in shared memory, the weights as they are stored. They are the tensor
cores' first operand, and a decoder expands them in registers. In the widening form they become bfloat16, scales and
all, and meet bfloat16 rows. In the FP8 form both stay E4M3, and the scales go into the sums.

Scales have no alignment that `cp.async` could count on. So threads load them two steps ahead, and a step later put
their factors in shared memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul.sm80_few import ROWS
from pallas_kernels.matmul.sm80_step import Step
from pallas_kernels.matmul.sm80_tiling import CHUNK, OWN_OUTPUTS, WARP_OUTPUTS, Panels, Tiling

type Scales = list[list[Array]]  # As stored, for each of a thread's outputs.


class _Copy(NamedTuple):
    """A thread's chunk of each panel of one row."""

    source: Ref
    offset: Array
    target: Array  # Within a stage.
    wanted: Array
    panels: Panels

    def start(self, stage: Array, step: Array, wanted: Array) -> None:
        panels = self.panels
        text = simt.address(0)
        for byte in range(0, panels.row_bytes, panels.width):
            text += f"@$2 cp.async.cg.shared.global.L2::128B [$3+{byte * panels.rows}], [at+{byte}], {CHUNK}; "
        simt.ptx(text, self.source, self.offset + step * panels.row_bytes, self.wanted & wanted, stage + self.target)


@dataclass
class Block:
    """`tiling.shape.outputs` outputs from `first_output`, for `count` rows."""

    tiling: Tiling
    x: Any  # Refs: bfloat16 rows, or in the FP8 form a `QuantisedActivations`.
    matrix: Any
    out: Ref
    scratch: Ref
    first_output: Array
    count: Array
    first_row: Array | int = 0
    place: Callable[[Array], tuple[Array, Array]] = lambda row: (row, row)  # From there: in x, and in out.
    first_input: Array | int = 0  # Where the matrix's inputs begin in a row of x.

    def run(self) -> None:
        shape = self.shape = self.tiling.shape
        self.thread = simt.thread_id()
        self.lane = self.thread & (WARP - 1)
        warp = self.thread >> 5
        self.output_warp = lax.rem(warp, shape.output_warps)
        self.split = lax.div(warp, shape.output_warps)
        self.output = WARP_OUTPUTS * self.output_warp + OWN_OUTPUTS * (self.lane >> 2)  # The first of this thread's.
        self.last_output = self.out.shape[1] - 1
        self.base = simt.shared_address(self.scratch)
        self.steps = self.matrix.shape[1] // shape.depth
        self.copies = self._weight_copies() + self._row_copies()
        self._finish(self._sum())

    def _spread(self, panels: Panels) -> list[tuple[Array, Array, Array]]:
        """This thread's rows in a copy of `panels`, each with its byte in the row and its offset in them."""
        chunks = panels.width // CHUNK
        row = lax.div(self.thread, chunks)
        byte = CHUNK * lax.rem(self.thread, chunks)
        offset = panels.offset(row, byte)
        return [(row + i, byte, offset + i * panels.width) for i in range(0, panels.rows, self.shape.threads // chunks)]

    def _weight_copies(self) -> list[_Copy]:
        """A warp's outputs are dealt out to its tiles, so that each thread ends with neighbours."""
        panels = self.tiling.weights
        values = self.matrix if self.tiling.is_plain else self.matrix.values
        copies = []
        for row, byte, target in self._spread(panels):
            within = row & (WARP_OUTPUTS - 1)
            output = self.first_output + row - within + (within & 7) * OWN_OUTPUTS + (within >> 3)
            wanted = (row < panels.rows) & (output <= self.last_output)
            copies.append(_Copy(values, output * (self.steps * panels.row_bytes) + byte, target, wanted, panels))
        return copies

    def _row_copies(self) -> list[_Copy]:
        """What is not copied spoils only sums that are not written."""
        panels = self.tiling.rows
        values = self.x.values if self.tiling.fp8_form else self.x
        source = values.at[self.first_row]
        copies = []
        for row, byte, target in self._spread(panels):
            offset = (self.place(row)[0] * values.shape[1] + self.first_input) * values.dtype.itemsize + byte
            copies.append(_Copy(source, offset, self.tiling.weights.size + target, row < self.count, panels))
        return copies

    def _for_each_split(self, count: int) -> list[tuple[Array, Array]]:
        """Shares out the pairs of a split and one of `count`. Spare threads repeat the others' work."""
        pairs = self.shape.splits * count
        mine = (lax.rem(self.thread + done, pairs) for done in range(0, pairs, self.shape.threads))
        return [(lax.rem(i, self.shape.splits), lax.div(i, self.shape.splits)) for i in mine]

    def _stage(self, step: Array) -> Array:
        return self.base + lax.rem(step, self.shape.stages) * self.tiling.stage_bytes

    def _row_scales(self, split: Array, row: Array) -> Array:
        return self.tiling.weights.size + self.tiling.rows.size + 4 * (split * self.shape.rows + row)

    def _start_copies(self, step: Array) -> None:
        shape = self.shape
        stage = self._stage(step)
        wanted = step < self.steps
        for copy in self.copies:
            copy.start(stage, step, wanted)
        for split, row in self._for_each_split(shape.rows) if self.tiling.fp8_form else []:
            block = lax.div(step * shape.depth + split * shape.share, BLOCK)
            at = 4 * (block * self.x.scales.shape[1] + self.first_row + self.place(row)[0])
            text = simt.address(0) + "@$2 " + mma.copy("$3", "at", 4)
            simt.ptx(text, self.x.scales, at, wanted & (row < self.count), stage + self._row_scales(split, row))
        simt.ptx(mma.COMMIT)

    def _factors(self, step: Array, split: Array, output: Array) -> Array:
        tiling = self.tiling
        first = self.base + self.shape.stages * tiling.stage_bytes + (step & 1) * tiling.factor_bytes
        return first + 4 * (split * tiling.decoder.factor_words * self.shape.outputs + output)

    def _in_matrix(self, output: Array) -> Array:
        return jnp.minimum(self.first_output + output, self.last_output)

    def _read_scales(self, step: Array) -> Scales:
        first = jnp.minimum(step, self.steps - 1) * self.shape.splits
        mine = self._for_each_split(self.shape.outputs)
        return [self.tiling.decoder.read(self.matrix, self._in_matrix(output), first + split) for split, output in mine]

    def _store_factors(self, step: Array, scales: Scales) -> None:
        for (split, output), stored in zip(self._for_each_split(self.shape.outputs), scales, strict=True):
            for i, word in enumerate(self.tiling.decoder.factors(stored, self._in_matrix(output))):
                simt.store_shared(self._factors(step, split, output) + 4 * i * self.shape.outputs, word)

    def _own_offset(self, panels: Panels, first_row: Array | int) -> Array:
        """Of this thread's inputs in its warp's first unit. `ldmatrix` reads four-bit ones, and takes whole rows."""
        first = self.split * (panels.row_bytes // self.shape.splits)
        if panels.bits == 4:
            return panels.offset(first_row + self.lane, first)
        return panels.offset(first_row + (self.lane >> 2), first + (self.lane & 3) * panels.bits)

    def _sum(self) -> Sequence[Array]:
        shape = self.shape
        tiling = self.tiling
        product = Step(tiling)
        text = product.text()
        weights = self._own_offset(tiling.weights, WARP_OUTPUTS * self.output_warp)
        rows = tiling.weights.size + self._own_offset(tiling.rows, 0)
        row_scales = self._row_scales(self.split, 2 * (self.lane & 3))
        half = 0x1010 + 0x1111 * (self.lane & 2)
        tiles = lax.div(self.count + ROWS - 1, ROWS)

        def one(step: Array, carry: tuple[Sequence[Array], Scales]) -> tuple[Sequence[Array], Scales]:
            totals, scales = carry
            simt.ptx(mma.wait(shape.stages - 2))
            simt.sync_block()
            self._start_copies(step + shape.stages - 1)
            self._store_factors(step + 1, scales)
            scales = self._read_scales(step + 2)
            stage = self._stage(step)
            addresses = stage + weights, stage + rows, stage + row_scales, self._factors(step, self.split, self.output)
            return simt.ptx(text, *totals, *addresses, half, tiles, out=(jnp.float32,) * len(totals)), scales

        first, second = (self._read_scales(jnp.int32(step)) for step in range(2))
        pl.loop(0, shape.stages - 1)(self._start_copies)
        self._store_factors(jnp.int32(0), first)
        return lax.fori_loop(0, self.steps, one, ((jnp.float32(0),) * product.totals, second))[0]

    def _finish(self, totals: Sequence[Array]) -> None:
        shape = self.shape
        scales = [self._output_scale(self.output + j) for j in range(OWN_OUTPUTS)]
        count = 2 * OWN_OUTPUTS  # Totals for a tile of rows.
        if shape.splits == 1:
            for n in range(shape.row_tiles[-1]):
                self._write(n, totals[n * count : (n + 1) * count], scales)
            return

        threads = shape.threads // shape.splits

        def slot(split: Array | int, first: Array | int) -> Array:
            return self.base + 4 * threads * (split * len(totals) + first) + 16 * lax.rem(self.thread, threads)

        simt.sync_block()
        own = slot(self.split, 0)
        for i in range(0, len(totals), 4):
            simt.store_shared(own + 4 * threads * i, *totals[i : i + 4])
        simt.sync_block()

        @pl.loop(0, lax.div(shape.row_tiles[-1] - self.split + shape.splits - 1, shape.splits))
        def _(turn: Array) -> None:
            n = self.split + turn * shape.splits
            sums: list[Array] = []
            for i in range(0, count, 4):
                parts = [simt.load_shared(slot(s, n * count + i), *[jnp.float32] * 4) for s in range(shape.splits)]
                sums += [reduce(lax.add, same) for same in zip(*parts, strict=True)]
            self._write(n, sums, scales)

    def _output_scale(self, output: Array) -> Array:
        if self.tiling.is_plain:
            return jnp.float32(1)
        return jnp.float32(self.tiling.decoder.output_scale(self.matrix, self._in_matrix(output)))

    def _write(self, n: Array | int, sums: Sequence[Array], scales: Sequence[Array]) -> None:
        """`sums` are those of the n-th tile of rows, of which a thread has two."""
        output = self.first_output + self.output
        for i in range(2):
            row = ROWS * n + 2 * (self.lane & 3) + i
            values = list(map(lax.mul, sums[i::2], scales))
            wanted = (row < self.count) & (output <= self.last_output)
            lanes.store(self.out.at[self.first_row], self.place(row)[1] * self.out.shape[1] + output, values, wanted)
