"""The second of prefill's two kernels takes a state through a request's chunks, from their records.

A warp holds 16 value channels of one head's state, transposed, so each product's result is the next one's left side.
"""

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.kda import sm80_tiles as tiles
from pallas_kernels.kda.inputs import CHUNK, Projections, Weights
from pallas_kernels.kda.plan import Chunks
from pallas_kernels.kda.pool import Pool
from pallas_kernels.kda.sm80_records import make_records
from pallas_kernels.kda.sm80_step import DIM
from pallas_kernels.kda.sm80_tiles import DECAY, KEYS, LAST_KEYS, QUERIES, RECORD, SCORES, SOLUTION, VALUES

STAGES = 4  # Records in shared memory.
RESIDENT = 3  # Blocks on a multiprocessor.
HELD = DIM // 2  # Of the state's values, by each thread.
# From the first of those, in bytes: tile by tile along the key channels.
PLACES = [4 * ((8 * (i >> 2) + (i & 1)) * DIM + 8 * (i >> 1 & 1)) for i in range(HELD)]


def _load_state(state: Ref, offset: Array, where: Array) -> Values:
    text = simt.address(HELD)
    for i, place in enumerate(PLACES):
        text += f"mov.b32 ${i}, 0; @${HELD + 2} ld.global.f32 ${i}, [at+{place}]; "
    return list(simt.ptx(text, state, offset, where, out=(jnp.float32,) * HELD))


def _store_state(state: Ref, offset: Array, values: Values) -> None:
    stores = "".join(f"st.global.f32 [at+{place}], ${2 + i}; " for i, place in enumerate(PLACES))
    simt.ptx(simt.address(0) + stores, state, offset, *values)


def _advance(state: Values, record: Array, lane: Array, first_value: Array) -> tuple[Values, Values]:
    """`xla.one_chunk`, transposed."""
    across = record + tiles.across_first(lane)
    recalled = out = tiles.zeros()
    for tile in range(DIM // 16):
        rounded = lanes.pack(state[8 * tile : 8 * tile + 8])
        recalled = tiles.multiply(rounded, tiles.load(across, KEYS + 32 * tile), recalled)
        out = tiles.multiply(rounded, tiles.load(across, QUERIES + 32 * tile), out)
    values = tiles.unpack(tiles.load(across + 2 * first_value, VALUES, transpose=True))
    errors = lanes.pack(list(map(lax.sub, values, recalled)))
    solution = tiles.load(record + tiles.down_first(lane, 2 * CHUNK), SOLUTION, transpose=True)
    updates = lanes.pack(tiles.multiply(errors, solution, tiles.zeros()))
    out = tiles.multiply(updates, simt.load_shared(record + SCORES + 16 * lane, *[jnp.int32] * 4), out)

    down = record + tiles.down_first(lane)
    decays = record + DECAY + 8 * (lane & 3)
    new = []
    for tile in range(DIM // 16):
        left, right = (simt.load_shared(decays + 64 * tile + half, jnp.float32, jnp.float32) for half in (0, 32))
        decayed = list(map(lax.mul, state[8 * tile : 8 * tile + 8], 2 * left + 2 * right))
        new += tiles.multiply(updates, tiles.load(down, LAST_KEYS + 32 * tile, transpose=True), decayed)
    return new, out


@jax.jit
def run_chunks(
    x: Projections, weights: Weights, plan: Chunks, pool: Pool, snapshots: Pool | None
) -> tuple[Array, Array, Array | None]:
    heads = x.q.shape[1]
    requests = len(plan.requests.slots)
    teams = min(requests, max(1, RESIDENT * multiprocessors() // (2 * heads)))  # Each takes requests in turn.
    records = make_records(x, weights, plan, pool)

    def kda_chunks(records: Ref, plan: Chunks, first_row: Ref, first_saved: Ref, *refs: Ref) -> None:
        states, *saved, out, scratch = refs
        block = lax.axis_index("block")
        team = lax.div(block >> 1, heads)
        head = lax.rem(block >> 1, heads)
        thread = simt.thread_id()
        lane = thread & 31
        first_value = (block & 1) * (DIM // 2) + (thread >> 5) * 16
        offset = 4 * (2 * (lane & 3) * DIM + first_value + (lane >> 2))

        def stage(chunk: Array) -> Array:
            return simt.shared_address(scratch) + lax.rem(chunk, STAGES) * RECORD

        def fetch(chunk: Array, stop: Array) -> None:
            text = simt.address(0)
            for turn in range(0, RECORD, 16 * WARPGROUP):
                text += f"@$2 cp.async.cg.shared.global [$3+{turn}], [at+{turn}], 16; "
            source = records.at[jnp.minimum(chunk, stop - 1), head]
            simt.ptx(text + "cp.async.commit_group;", source, 16 * thread, chunk < stop, stage(chunk) + 16 * thread)

        def run(request: Array, first_chunk: Array, stop: Array) -> None:
            slot, first, start, end = (field[request] for field in plan.requests)
            own = states.at[first_row[...] + slot * heads + head]
            simt.sync_block()  # The request before may still be reading its records.
            for ahead in range(STAGES - 1):
                fetch(first_chunk + ahead, stop)

            def one_chunk(chunk: Array, state: Values) -> Values:
                snapshot = plan.snapshots[chunk]
                simt.ptx(f"cp.async.wait_group {STAGES - 2};")
                simt.sync_block()
                fetch(chunk + STAGES - 1, stop)
                state, result = _advance(state, stage(chunk), lane, first_value)

                aligned = (lax.div(start, CHUNK) + chunk - first_chunk) * CHUNK
                words = list(map(tiles.transposed, lanes.pack(result)))
                for half in range(2):
                    position = jnp.maximum(aligned, start) + (lane >> 2) + 8 * half
                    real = position < jnp.minimum(aligned + CHUNK, end)
                    target = out.at[first + position - start, head]
                    for side in range(2):
                        place = 2 * (first_value + 2 * (lane & 3) + 8 * side)
                        simt.write(target, place, [words[2 * half + side]], real)
                if saved:
                    copy = saved[0].at[first_saved[...] + snapshot * heads + head]
                    pl.when(snapshot != 0)(lambda: _store_state(copy, offset, state))
                return state

            _store_state(own, offset, lax.fori_loop(first_chunk, stop, one_chunk, _load_state(own, offset, start > 0)))

        @pl.loop(0, lax.div(requests - team + teams - 1, teams))
        def _(turn: Array) -> None:
            request = team + turn * teams
            first_chunk = plan.first_chunks[request]
            stop = plan.first_chunks[request + 1]
            pl.when(first_chunk < stop)(lambda: run(request, first_chunk, stop))

    states, *saved, out = launch(
        kda_chunks,
        records,
        plan,
        pool.first_row,
        snapshots and snapshots.first_row,
        in_place=[pool.states, snapshots.states] if snapshots else [pool.states],
        out_type=[ShapeDtypeStruct(x.q.shape, x.q.dtype)],
        blocks=teams * heads * 2,
        scratch_types=[plgpu.SMEM((STAGES * RECORD // 4,), jnp.int32)],
    )
    return out, states, saved[0] if saved else None
