"""The tiles of `sm90_fp4_streamed`, and the PTX of its inner loop and of what follows it.

A thread has one output in each of the weights' two parts. Its i-th sum is of part
`i // 2 % 2`, and of row `8 * (i // 4) + i % 2` from its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul import sm90_fp4
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_endings import swiglu_text
from pallas_kernels.matmul.sm90_ring import wait_text

STEP = 2 * BLOCK  # Inputs of a line of weights.
SLOTS = 8  # Steps whose exponents have room.


class Shape(NamedTuple):
    warpgroups: int  # That multiply.
    widths: range  # Of the products, in rows. A tile takes the least that holds its own.
    weight_stages: int
    row_stages: int

    @property
    def rows(self) -> int:
        return self.widths[-1]

    @property
    def part(self) -> int:
        """Its outputs."""
        return 32 * self.warpgroups


def _names(letter: str, first: int, count: int) -> str:
    return "{" + ", ".join(f"{letter}{first + i}" for i in range(count)) + "}"


def _advance(ring: str, by: str, stages: int) -> str:
    text = f"add.s32 {ring}_stage, {ring}_stage, {by}; setp.eq.s32 p, {ring}_stage, {stages}; "
    return text + f"@p mov.b32 {ring}_stage, 0; @p xor.b32 {ring}_phase, {ring}_phase, 1; "


def _wait(ring: str) -> str:
    return f"mad.lo.s32 t, {ring}_stage, 8, ${ring}_full; " + wait_text("t", f"{ring}_phase")


def _release(ring: str, where: str) -> str:
    text = f"mad.lo.s32 t, {ring}_stage, 8, ${ring}_free; " + "add.s32 t, t, loaded; " * (ring == "row")
    return text + f"@{where} mbarrier.arrive.shared::cta.b64 _, [t]; "


@dataclass
class Loop:
    """A turn takes 128 inputs, which are a stage of the rows and half of one of the weights."""

    shape: Shape
    steps: int
    span: int  # Steps whose exponents lie together.

    def text(self) -> str:
        shape = self.shape
        text = ".reg .f32 x<4>; .reg .b64 b; .reg .pred p, second, more; .reg .b32 count, end, odd, t, u, v; "
        text += ".reg .b32 w<8>, a<16>, table<4>, codes, shifted, signs, loaded; "
        for name in "weight_stage", "weight_phase", "row_stage", "row_phase":
            text += f".reg .b32 {name}; mov.b32 {name}, ${name}; "
        text += f"shl.b32 count, $done, 1; add.s32 end, count, {2 * self.steps}; "
        text += "".join(f"mov.b32 $out{i}, 0; " for i in range(shape.rows // 2))
        for width in shape.widths:
            text += f"{{ .reg .f32 d<{width // 2}>; setp.gt.s32 p, $rows, {width}; @p bra.uni wider; "
            text += f'turn: .pragma "nounroll"; {self._turn(width)} @more bra.uni turn; bra.uni over; wider: }} '
        return text + "over: "

    def _turn(self, width: int) -> str:
        text = self._fetch() + _wait("row") + self._multiply(width) + self._add(width)
        text += "and.pred p, second, $leads; " + _release("weight", "p") + _release("row", "$leads")
        text += _advance("weight", "odd", self.shape.weight_stages) + _advance("row", "1", self.shape.row_stages)
        return text + "add.s32 count, count, 1; setp.lt.s32 more, count, end; "

    def _fetch(self) -> str:
        """For each part, the thread's 32 weights, and the row of the table that their exponent picks."""
        outputs = self.shape.part
        text = "and.b32 odd, count, 1; setp.eq.s32 second, odd, 1; "
        text += f"{{ @second bra.uni there; {_wait('weight')} there: }} "
        text += f"and.b32 t, count, {2 * (SLOTS - self.span)}; and.b32 u, count, {2 * self.span - 1}; "
        text += f"mad.lo.s32 t, t, {2 * outputs}, u; mad.lo.s32 v, t, 4, $exponents; "
        text += f"mad.lo.s32 u, weight_stage, {2 * outputs * BLOCK}, $weights; shl.b32 t, odd, 6; xor.b32 u, u, t; "
        for part in range(2):
            text += f"ld.shared.u8 t, [v+{8 * self.span * outputs * part}]; "
            text += f"ld.shared.v4.b32 {_names('w', 4 * part, 4)}, [u+{outputs * BLOCK * part}]; "
            text += f"mad.lo.s32 t, t, -8, $tables{part}; ld.shared.v2.b32 {_names('table', 2 * part, 2)}, [t]; "
        return text

    def _multiply(self, width: int) -> str:
        """`simt.start_product` explains the descriptor."""
        text = ""
        for part in range(2):
            table = f"table{2 * part}, table{2 * part + 1}"
            for j in range(4):
                text += sm90_fp4.look_up(f"w{4 * part + j}", table, f"a{4 * j + part}", f"a{4 * j + 2 + part}")
        text += f"mad.lo.s32 u, row_stage, {self.shape.rows * BLOCK // 16}, $lines; wgmma.fence.sync.aligned; "
        for j in range(4):
            text += f"add.s32 t, u, {2 * j}; mov.b64 b, {{t, {2**30 + BLOCK // 2}}}; "
            operands = f"{_names('d', 0, width // 2)}, {_names('a', 4 * j, 4)}, b"
            text += f"wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {operands}, {min(j, 1)}, 1, 1; "
        return text + "wgmma.commit_group.sync.aligned; "

    def _add(self, width: int) -> str:
        """`loaded` is zero, but only once the scales have come."""
        text = f"mad.lo.s32 v, row_stage, {4 * self.shape.rows}, $scales; mov.b32 loaded, $zero; "
        for i in range(width // 2):
            if i % 8 == 0:
                text += f"ld.shared.v4.f32 {_names('x', 0, 4)}, [v+{8 * i}]; and.b32 loaded, loaded, x0; "
            text += "wgmma.wait_group.sync.aligned 0; " * (i == 0)
            text += f"fma.rn.f32 $out{i}, d{i}, x{i // 4 % 2 * 2 + i % 2}, $out{i}; "
        return text


def ending(shape: Shape, row_bytes: int, gate: Gate | None) -> str:
    """PTX that scales the sums, and stores them transposed in bfloat16, after SwiGLU if there is a gate."""
    text = ".reg .f32 f<2>; .reg .b32 y<4>; .reg .pred p; "
    for first in range(0, shape.rows // 2, 8):
        text += f"setp.le.s32 p, $rows, {2 * first}; @p bra.uni over; "
        for j in range(4):
            text += "".join(f"mul.rn.f32 f{e}, $sums{first + 2 * j + e}, $factors{j % 2}; " for e in range(2))
            text += f"cvt.rn.bf16x2.f32 y{j}, f1, f0; "
        if gate:
            text += swiglu_text("y0", "y0", "y1", gate) + swiglu_text("y2", "y2", "y3", gate)
        for part in range(1 if gate else 2):
            place = 2 * first * row_bytes + 2 * part * shape.part
            text += f"stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [$target+{place}], {{y{part}, y{part + 2}}}; "
    return text + "over: "
