"""FP8 indexer logits for every GPU from Ampere on, in prefill and in decode.

A warp holds one token's queries in registers, and streams a share of its keys through a ring of its own in shared
memory, so it waits for no other. In prefill a block's warps have neighbouring tokens, and share keys in the L1 cache.
Keys are the rows of `mma.sync` and heads are its columns. With no FP8 tensor cores, both are widened to float16.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import dispatch
from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.launch import launch
from pallas_kernels.common.paging import Pages
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import FP8
from pallas_kernels.indexer.gpu import DIM, in_whole_steps, share
from pallas_kernels.indexer.sm80_sums import TILE, dots_text, fold_text, sum_over_heads

TILES = 4  # In the ring. They make a step, which lies within a page.
STEP = TILES * TILE
MOST_HEADS = STEP  # At once: they pass through the ring, and fill half of the registers.
WARPS = 4  # Of a block.
WARPS_EACH = 32  # For a multiprocessor, which holds 8 to 16 at once.
LEAST_SPLITS = 4  # Beside a chunk, one token may have far more keys than the others.
LEAST_STEPS = 16
SHRINK = 2.0**-8  # What widening multiplies a value by.


def _widened(word: str, pairs: Sequence[str]) -> str:
    """Four E4M3 values as two pairs of float16, exactly. `prmt` fills a byte with each sign."""
    return "".join(
        f"prmt.b32 {pair}, {word}, 0, {choice}; shl.b32 {pair}, {pair}, 7; and.b32 {pair}, {pair}, 0xBF80BF80; "
        for pair, choice in zip(pairs, (0xA280, 0xB391), strict=True)
    )


def _widen(words: Sequence[Array]) -> list[Array]:
    count = 2 * len(words)
    text = "".join(_widened(f"${count + i}", [f"${2 * i}", f"${2 * i + 1}"]) for i in range(len(words)))
    return list(simt.ptx(text, *words, out=(jnp.int32,) * count, pure=True))


def _tile_text(head_tiles: int, widens: bool) -> str:
    """Two outputs; the 16 words of `_Ring.read`; two weights for each head tile; then each one's query words."""
    first_query = 18 + 2 * head_tiles
    steps = 8 if widens else 4
    text = ".reg .b32 a<4>; "
    for step in range(steps):
        queries = [mma.names("$", 2, first_query + 2 * (steps * tile + step)) for tile in range(head_tiles)]
        if widens:
            text += _widened(f"${2 + 2 * step}", ["a0", "a2"]) + _widened(f"${3 + 2 * step}", ["a1", "a3"])
            text += dots_text(mma.names("a", 4), queries, jnp.float16, is_first=step == 0)
        else:
            text += dots_text(mma.names("$", 4, 2 + 4 * step), queries, FP8, is_first=step == 0)
    return text + fold_text(mma.names("$", 2 * head_tiles, 18))


class _Ring:
    """A warp's tiles in shared memory, whose 16-byte chunks are XORed by row."""

    def __init__(self, smem: Ref) -> None:
        lane = simt.thread_id() & 31
        start = simt.shared_address(smem) + (simt.thread_id() >> 5) * STEP * DIM
        self.source = 16 * lane
        self.targets = [start + (simt.swizzled_offset(lane >> 3, lane & 7, DIM) ^ flip) for flip in (0, 64)]
        row, chunk = mma.a_place(lane)
        self.rows = [start + simt.swizzled_offset(row, chunk + 2 * i, DIM) for i in range(4)]

    def fetch(self, rows: Ref, tile: int, where: Array | bool = True) -> None:
        """Starts copying one tile of `rows`."""
        text = simt.address(0) + "bar.warp.sync -1; "
        for i in range(4):
            offset = (TILE * tile + 4 * i) * DIM
            text += f"@$2 cp.async.ca.shared.global [${3 + i % 2}+{offset}], [at+{offset}], 16; "
        simt.ptx(text + mma.COMMIT, rows, self.source, where, *self.targets)

    def read(self, tile: int, pending: int) -> tuple[Array, ...]:
        """Once only `pending` later fetches are under way. Even words are of a row, and odd ones of the row 8 on."""
        text = mma.wait(pending) + "bar.warp.sync -1; "
        for i in range(4):
            text += mma.load_matrices(mma.names("$", 4, 4 * i), f"${16 + i}", tile * TILE * DIM)
        return simt.ptx(text, *self.rows, out=(jnp.int32,) * 16)


@jax.jit
def index_logits(
    q: Array, keys: Array, key_scales: Array, weights: Array, lengths: Array, pages: Pages | None = None
) -> Array:
    entries = pages.capacity if pages else len(keys)
    keys, key_scales, width = in_whole_steps(keys, key_scales, pages, STEP)
    heads = round_up(q.shape[1], TILE)
    q = pad_to(q, heads, axis=1)
    weights = pad_to(weights.astype(jnp.float32), heads, axis=1)
    return _logits(q, keys, key_scales, weights, lengths, pages, width)[:, :entries]


def _logits(
    q: Array, keys: Array, key_scales: Array, weights: Array, lengths: Array, pages: Pages | None, width: int
) -> Array:
    tokens, heads, _ = q.shape
    widens = not dispatch.gpu().multiplies_fp8
    shared = tokens >= WARPS and not (pages and pages.decode)
    together = WARPS if shared else 1  # Tokens of a block.
    wanted = min(WARPS_EACH, 8 * tokens) * dispatch.multiprocessors() // tokens
    splits = min(max(wanted, LEAST_SPLITS), width // STEP)
    least = LEAST_STEPS if wanted < LEAST_SPLITS else 1
    groups = pl.cdiv(tokens, together)

    def index_logits_portable(
        q: Ref, keys: Ref, key_scales: Ref, weights: Ref, lengths: Ref, pages: Pages | None, out: Ref, smem: Ref
    ) -> None:
        lane = simt.thread_id() & 31
        warp = WARPS * lax.axis_index("block") + (simt.thread_id() >> 5)
        # Later tokens see more keys, so they start first.
        place = tokens - 1 - lax.div(warp, together * splits) * together - lax.rem(warp, together)
        token = jnp.maximum(place, 0)
        request = pages.requests[token] if pages else 0
        split = lax.rem(lax.div(warp, together), splits)
        first, steps = share(jnp.where(place < 0, 0, lengths[token]), STEP, split, splits, least)
        ring = _Ring(smem)
        key = TILE * (lane & 3) + (lane >> 2)  # Of a step. This lane finishes it, and the one 8 on.

        def first_row(step: Array | int) -> Array:
            column = (first + jnp.minimum(step, steps - 1)) * STEP
            if not pages:
                return column
            return pages.table[request, lax.div(column, pages.size)] * pages.size + lax.rem(column, pages.size)

        def sweep(head: int, count: int) -> None:
            """Adds up `count` heads from `head` on."""
            for tile in range(count // TILE):
                ring.fetch(q.at[token, head], tile)
            rows = first_row(0), first_row(1)
            head_weights = [
                x for i in range(head, head + count, 8) for x in lanes.load(weights.at[token], i + 2 * (lane & 3), 2)
            ]
            halves = [ring.read(tile, pending=0) for tile in range(count // TILE)]
            queries = [word for words in halves for word in (*words[::2], *words[1::2])]
            for tile in range(TILES):
                ring.fetch(keys.at[rows[0]], tile)
            if widens:
                queries = _widen(queries)
            multiply = partial(simt.ptx, _tile_text(count // 8, widens), out=(jnp.float32,) * 2)

            def step(i: Array, rows: tuple[Array, Array]) -> tuple[Array, Array]:
                row, next_row = rows
                later_row = first_row(i + 2)
                scales = [simt.read(key_scales.at[pl.ds(row + key, 1)], 0, 1, plus=plus)[0] for plus in (0, 32)]
                sums = []
                for tile in range(TILES):
                    words = ring.read(tile, pending=TILES - 1)
                    ring.fetch(keys.at[next_row], tile, where=i + 1 < steps)
                    sums.append(multiply(*words, *head_weights, *queries))
                target = out.at[token, pl.ds((first + i) * STEP + key, 1)]
                for offset, total, scale in zip((0, 32), sum_over_heads(sums, lane), scales, strict=True):
                    logit = (total / SHRINK**2 if widens else total) * lanes.as_float(scale)
                    simt.ptx(f"{'red.global.add' if head else 'st.global'}.f32 [$0+{offset}], $1;", target, logit)
                return next_row, later_row

            lax.fori_loop(0, steps, step, rows)

        @pl.when(steps > 0)
        def _() -> None:
            for head in range(0, heads, MOST_HEADS):
                sweep(head, min(MOST_HEADS, heads - head))

    return launch(
        index_logits_portable,
        q,
        keys,
        key_scales,
        weights,
        lengths,
        pages,
        out_type=jax.ShapeDtypeStruct((tokens, width), jnp.float32),
        blocks=pl.cdiv(groups * together * splits, WARPS),
        scratch_types=[plgpu.SMEM((WARPS * STEP * DIM,), jnp.uint8)],
    )
