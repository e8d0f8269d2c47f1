"""PTX for instructions that older GPUs lack: the instruction itself where there is one, and else the same result.

Operands are the names of registers, such as "$0" or "t". A result may be one of the sources.
"""

from pallas_kernels import dispatch


def mul_bf16x2(result: str, a: str, b: str) -> str:
    if dispatch.gpu().has_bf16_arithmetic:
        return f"mul.rn.bf16x2 {result}, {a}, {b}; "
    # Adding -0 changes nothing, not even a zero's sign.
    return f"{{ .reg .b32 zero_; mov.b32 zero_, 0x80008000; fma.rn.bf16x2 {result}, {a}, {b}, zero_; }} "


def sub_bf16x2(result: str, a: str, b: str) -> str:
    if dispatch.gpu().has_bf16_arithmetic:
        return f"sub.rn.bf16x2 {result}, {a}, {b}; "
    return f"{{ .reg .b32 minus_; mov.b32 minus_, 0xBF80BF80; fma.rn.bf16x2 {result}, {b}, minus_, {a}; }} "


def to_e4m3x2(result: str, high: str, low: str) -> str:
    """Two float32 values to a 16-bit register: to the nearest, ties to even, and no further than 448."""
    if dispatch.gpu().has_fp8:
        return f"cvt.rn.satfinite.e4m3x2.f32 {result}, {high}, {low}; "
    text = ".reg .b32 size_, magic_, high_, low_; " + _to_e4m3("high_", high) + _to_e4m3("low_", low)
    return f"{{ {text} prmt.b32 low_, low_, high_, 0x0073; cvt.u16.u32 {result}, low_; }} "


def _to_e4m3(result: str, value: str) -> str:
    """Into the top byte. A sum with 2^20 times the value's power of two keeps three bits after the value's first."""
    return (
        f"mov.b32 {result}, {value}; abs.f32 size_, {result}; min.NaN.f32 size_, size_, 0f43E00000; "  # 448
        "and.b32 magic_, size_, 0x7F800000; max.s32 magic_, magic_, 0x3C800000; "  # Below 2^-6, steps stay the same.
        "add.s32 magic_, magic_, 0x0A000000; add.rn.f32 size_, size_, magic_; sub.rn.f32 size_, size_, magic_; "
        "mul.rn.f32 size_, size_, 0f03800000; shl.b32 size_, size_, 4; "  # Times 2^-120, it has E4M3's exponent.
        f"lop3.b32 {result}, {result}, size_, 0x80000000, 0xE4; "
    )


def e4m3x2_to_f16x2(result: str, pair: str) -> str:
    """From a 16-bit register of two finite values."""
    if dispatch.gpu().has_fp8:
        return f"cvt.rn.f16x2.e4m3x2 {result}, {pair}; "
    # Each byte goes to the low end of a float16's exponent, where it is the value over 256.
    return (
        f"{{ .reg .b32 both_, scale_; cvt.u32.u16 both_, {pair}; prmt.b32 both_, both_, 0, 0x9180; "
        "shl.b32 both_, both_, 7; and.b32 both_, both_, 0xBF80BF80; "
        f"mov.b32 scale_, 0x5C005C00; mul.rn.f16x2 {result}, both_, scale_; }} "
    )
