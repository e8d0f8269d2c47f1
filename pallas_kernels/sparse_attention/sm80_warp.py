"""What one of a group's four warps does with a tile of 32 rows, for the group's 16 or 32 heads.

A row is lines of 128 bytes, whose 16-byte chunks are XORed by the row's number. Each warp has a quarter of every line.
Heads come in octets, and lane l has head `l // 4` of each. A warp takes the softmax of one octet, and counts the
octets from that one, by XOR. So its octet i is the one whose softmax is taken by its peer i, the warp `self ^ i`.

Peers talk through shared memory, where each has a box in every slot. Their scores fill the slots. A warp that has read
its boxes posts its weights and factors in them.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import lanes, mma, simt
from pallas_kernels.common.lanes import WARP, Values

ROWS = 32
PEERS = 4
BOX = 8 * WARP
SLOT = PEERS * BOX
MAILBOXES_BYTES = 4 * (PEERS - 1) * SLOT  # Of a group. Each peer sends a lane four pairs of scores.
DECAY_SLOT = 2  # The first two have the weights.
LAST_FACTOR_SLOT = 3
# A head's peak may trail its largest score by this many powers of two, so that its sums are seldom rescaled.
SLACK = 6.0
_IN_TURN = "bar.warp.sync -1; "  # After each line. Or ptxas makes all the loads first, and spills registers.


class Softmax(NamedTuple):
    """In base 2. A head's total is spread over its four lanes."""

    peak: Array
    total: Array


class Warp(NamedTuple):
    octets: int
    row_bytes: int
    lane: Array
    box: Array  # The address of its own in the first slot.
    barrier: Array  # The group's.

    def _boxes(self, lane_bytes: int, count: int) -> list[Array]:
        """This lane's address in its own box, and in its peers'."""
        return [(self.box + lane_bytes * self.lane) ^ (BOX * peer) for peer in range(count)]

    def load_queries(self, addresses: Sequence[Array]) -> list[Array]:
        """From this lane's address in each 16 heads. The words of a line come together."""
        lines = self.row_bytes // 128
        text = ""
        for line in range(lines):
            for i in range(len(addresses)):
                text += mma.load_matrices(mma.names("$out", 4, 4 * (line * len(addresses) + i)), f"$at{i}", 128 * line)
        return list(simt.named_ptx(text, (jnp.int32,) * (2 * lines * self.octets), at=list(addresses)))

    def score(self, queries: Sequence[Array], keys: Array) -> Values:
        """Of this warp's octet, over all channels. `keys` is this lane's address for `ldmatrix`."""
        text = ".reg .b32 b<4>; .reg .f32 s<16>; "
        for pair in range(4):
            if pair % 2 == 0:
                text += self._score_half(8 * pair)
            text += "".join(f"mov.b32 $out{2 * pair + i}, {score}; " for i, score in enumerate(_scores_of(0, pair)))
            for peer in range(1, PEERS):
                theirs = mma.vector(_scores_of(peer % self.octets, pair))
                text += f"st.shared.v2.b32 [$box{peer}+{_slot_for(peer, pair)}], {theirs}; "
        text += f"bar.sync $barrier, {PEERS * WARP}; "
        for peer in range(1, PEERS):
            for pair in range(4):
                text += f"ld.shared.v2.b32 {{s0, s1}}, [$box0+{_slot_for(peer, pair)}]; "
                text += "".join(f"add.f32 $out{2 * pair + i}, $out{2 * pair + i}, s{i}; " for i in range(2))
        operands = {"q": list(queries), "keys": keys, "box": self._boxes(8, PEERS), "barrier": self.barrier}
        return list(simt.named_ptx(text, (jnp.float32,) * 8, **operands))

    def _score_half(self, first_row: int) -> str:
        """Of 16 rows, over this warp's channels. All 32 at once would not leave enough registers."""
        b = mma.names("b", 4)
        text = ""
        for line in range(self.row_bytes // 128):
            text += mma.load_matrices(b, "$keys", first_row * self.row_bytes + 128 * line)
            for octet in range(0, self.octets, 2):
                a = mma.names("$q", 4, 2 * (line * self.octets + octet))
                for i in (0, 2):
                    text += mma.multiply(mma.names("s", 4, 4 * octet + 2 * i), a, b[i : i + 2], None if line else ())
            text += _IN_TURN
        return text

    def mix(self, sums: Values, decay: Array, weights: Sequence[Array], values: Array) -> Values:
        """`sums * decay + weights @ values` for every octet, from what each warp gives for its own.

        `values` is this lane's address for `ldmatrix`.
        """
        text = f".reg .b32 b<4>, a<{2 * self.octets}>; .reg .pred moved; "
        text += "".join(f"mov.b32 $out{i}, $sums{i}; " for i in range(len(sums)))
        text += "".join(f"st.shared.b32 [$box0+{i // 2 * SLOT + i % 2 * 128}], $weights{i}; " for i in range(4))
        text += f"st.shared.b32 [$box0+{DECAY_SLOT * SLOT}], $factor; setp.neu.f32 moved, $factor, 1.0; "
        text += f"bar.red.or.pred moved, $barrier, {PEERS * WARP}, moved; "
        text += f"@!moved bra.uni scaled; {self._scale(len(sums), DECAY_SLOT)} scaled: "
        text += "".join(self._mix_half(len(sums), half) for half in range(2))

        head, chunk = mma.a_place(self.lane)
        posted = (self.box ^ BOX * (head >> 3)) + 128 * chunk + 16 * (head & 7)
        operands = {
            "posted": [posted ^ BOX * octet for octet in range(0, self.octets, 2)],
            "box": self._boxes(4, self.octets),
            "barrier": self.barrier,
        }
        results = (jnp.float32,) * len(sums)
        return list(simt.named_ptx(text, results, sums=sums, factor=decay, weights=weights, values=values, **operands))

    def _mix_half(self, count: int, half: int) -> str:
        """Of 16 rows, into `count` sums."""
        b = mma.names("b", 4)
        weights = [mma.names("a", 4, 4 * i) for i in range(self.octets // 2)]
        text = "".join(mma.load_matrices(a, f"$posted{i}", half * SLOT) for i, a in enumerate(weights))
        for line in range(count // (4 * self.octets)):
            text += mma.load_matrices(b, "$values", 16 * half * self.row_bytes + 128 * line, transpose=True)
            for i, a in enumerate(weights):
                for chunk in range(2):
                    sums = mma.names("$out", 4, 4 * (line * self.octets + 2 * i + chunk))
                    text += mma.multiply(sums, a, b[2 * chunk : 2 * chunk + 2])
            text += _IN_TURN
        return text

    def _scale(self, count: int, slot: int) -> str:
        """Multiply the outputs by the factors that their octets' warps have posted."""
        text = f".reg .f32 f<{self.octets}>; mov.b32 f0, $factor; "
        text += "".join(f"ld.shared.b32 f{i}, [$box{i}+{slot * SLOT}]; " for i in range(1, self.octets))
        return text + "".join(f"mul.f32 $out{i}, $out{i}, f{self._place(i)[0]}; " for i in range(count))

    def _place(self, index: int) -> tuple[int, int, int]:
        """The octet of one of a lane's sums, its line, and which of the warp's two chunks there."""
        line, rest = divmod(index, 4 * self.octets)
        return rest // 8 * 2 + rest // 2 % 2, line, rest // 4 % 2

    def store_output(self, sums: Values, factor: Array, addresses: Sequence[Array]) -> None:
        """`sums * factor` as bfloat16, from this lane's address in each octet. It begins with the block's barrier."""
        text = "".join(f"mov.b32 $out{i}, $sums{i}; " for i in range(len(sums)))
        text += f"st.shared.b32 [$box0+{LAST_FACTOR_SLOT * SLOT}], $factor; barrier.sync 0; "
        text += self._scale(len(sums), LAST_FACTOR_SLOT)
        results = (jnp.float32,) * len(sums)
        scaled = simt.named_ptx(text, results, sums=sums, factor=factor, box=self._boxes(4, self.octets))
        text = ""
        for i in range(len(sums) // 2):
            octet, line, chunk = self._place(2 * i)
            text += f"st.shared.b32 [$at{2 * octet + chunk}+{128 * line}], $pairs{i}; "
        chunks = [address ^ byte for address in addresses for byte in (0, 16)]
        simt.named_ptx(text, at=chunks, pairs=lanes.pack(list(scaled)))


def _slot_for(peer: int, pair: int) -> int:
    return (4 * (peer - 1) + pair) * SLOT


def _scores_of(octet: int, pair: int) -> list[str]:
    """Among those of `Warp._score_half`. A lane has a pair of every 8 rows."""
    return mma.names("s", 2, octet // 2 * 8 + pair % 2 * 4 + octet % 2 * 2)


def scale_and_mask(scores: Values, scale: float, numbers: Array) -> Values:
    """`numbers` is the address of the number of this lane's first row, which is negative for padding."""
    rows = [row for byte in range(0, 4 * ROWS, 32) for row in simt.load_shared(numbers + byte, jnp.int32, jnp.int32)]
    return [jnp.where(row >= 0, score * scale, -jnp.inf) for score, row in zip(scores, rows, strict=True)]


def _exp2(x: Array) -> Array:
    return simt.ptx("ex2.approx.ftz.f32 $0, $1;", x, out=(jnp.float32,), pure=True)[0]


def weigh(scores: Values, before: Softmax) -> tuple[list[Array], Array, Softmax]:
    """The rows' weights in bfloat16 pairs, and what the earlier sums are to be multiplied by."""
    largest = lanes.across(lax.max, reduce(lax.max, scores), 4)
    peak = jnp.where(largest > before.peak + SLACK, largest, before.peak)
    decay = _exp2(before.peak - peak)
    weights = [_exp2(score - peak) for score in scores]
    return lanes.pack(weights), decay, Softmax(peak, before.total * decay + reduce(lax.add, weights))
