"""The warpgroups' large arrays. They are named PTX registers, which outlive each piece of PTX.

In a product of 64 heads, a thread's values 4 j + 2 h and the next are columns 8 j + 2 (lane % 4) and the next, of head
16 warp + lane // 4 + 8 h. In bfloat16 those two make word 2 j + h.
"""

from jax import Array

from pallas_kernels.common import simt
from pallas_kernels.rows import Rotate
from pallas_kernels.sparse_attention.sm90_pipelined.ring import COLUMN, EIGHT_ROWS, lane, warp

WGMMA = "wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16"


def declare() -> None:
    words = ".reg .b32 q<128>, pair<16>;"
    floats = ".reg .f32 score<32>, out<128>, scale<2>, peak<2>, total<2>, cos<8>, sin<8>;"
    simt.ptx(f"}} {words} {floats} {{")  # Outside the braces that would end their scope.


def fragment_offset(eight_rows: int = EIGHT_ROWS) -> Array:
    """The thread's address for `ldmatrix` or `stmatrix` of a tile's first 16 channels. XOR 32 moves it 16 on."""
    return simt.swizzled_offset(16 * warp() + (lane() & 15), lane() >> 4, eight_rows // 8)


def matrix(address: Array) -> Array:
    """As a descriptor has it. In a cluster, an address also has its block's number."""
    return address >> 4 & 0x3FFF


def descriptor(name: str, operand: int, offset: int, eight_rows: int = EIGHT_ROWS) -> str:
    """PTX that describes the matrix `offset` bytes after an operand, which is a `matrix`, to `wgmma`."""
    low = (offset >> 4) + (COLUMN >> 4 << 16)
    high = (1 << 30) + (eight_rows >> 4)
    return f"add.s32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}}; "


def vector(name: str, first: int, count: int) -> str:
    return "{" + ", ".join(f"{name}{first + i}" for i in range(count)) + "}"


def load_angles(rope: Rotate, token: Array) -> None:
    for name, table in ("cos", rope.cos), ("sin", rope.sin):
        loads = "".join(f"ld.global.nc.f32 {name}{j}, [at+{16 * j}]; " for j in range(8))
        simt.ptx(simt.address(0) + loads, table.at[token], 4 * (lane() & 3))


def rotate(a: str, b: str, j: int) -> str:
    text = f"{{ .reg .f32 x, y; mul.f32 x, {b}, sin{j}; neg.f32 x, x; mul.f32 y, {a}, sin{j}; "
    return text + f"fma.rn.f32 {a}, {a}, cos{j}, x; fma.rn.f32 {b}, {b}, cos{j}, y; }} "


def unpack(word: str) -> str:
    return f"shl.b32 a, {word}, 16; and.b32 b, {word}, 0xFFFF0000; "


def to_pairs(values: str, first: int) -> str:
    """PTX that packs a column of a product into the 16 pairs."""
    return "".join(
        f"cvt.rn.bf16x2.f32 pair{i}, {values}{first + 2 * i + 1}, {values}{first + 2 * i}; " for i in range(16)
    )


def move_column(address: Array, offset: int, words: str, first: int = 0, *, store: bool) -> None:
    """Between 16 words and the column `offset` bytes after `address`, which includes the `fragment_offset`."""
    text = ".reg .b32 at; "
    for part in range(4):
        four = vector(words, first + 4 * part, 4)
        text += f"xor.b32 at, $0, {32 * part}; "
        text += f"{'st' if store else 'ld'}matrix.sync.aligned.m8n8.x4.shared.b16 "
        text += f"[at+{offset}], {four}; " if store else f"{four}, [at+{offset}]; "
    simt.ptx(text, address)
