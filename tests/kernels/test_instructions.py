"""Each stand-in for a newer instruction gives NumPy's bits, as the instruction does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.common import instructions, simt
from pallas_kernels.common.launch import launch
from pallas_kernels.formats import FP8
from tests.kernels.backends import needs_gpu

pytestmark = needs_gpu

BF16 = jnp.dtype("bfloat16")
EVERY_HALF = np.arange(2**16, dtype=np.uint32)


@pytest.fixture(autouse=True, params=["this GPU", "a100"])
def instruction_set(request):
    if request.param == "a100":
        with dispatch.assume("a100"):
            yield
    else:
        yield


def run(text, *arrays):
    """`text` sets `$0` from a word of each array."""
    words = [array.view(np.int32) for array in arrays]

    def each_word(*refs):
        *inputs, out = refs
        offset = 4 * (lax.axis_index("block") * simt.WARPGROUP + simt.thread_id())
        values = [simt.read(ref, offset, 1)[0] for ref in inputs]
        simt.write(out, offset, simt.ptx(text, *values, out=(jnp.int32,)), True)

    out_type = jax.ShapeDtypeStruct(words[0].shape, jnp.int32)
    return np.asarray(launch(each_word, *words, out_type=out_type, blocks=len(words[0]) // simt.WARPGROUP))


def assert_same_bits(found, expected):
    """Any NaN will do for a NaN."""
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), is_nan)
    np.testing.assert_array_equal(found[~is_nan].view(np.uint8), expected[~is_nan].view(np.uint8))


def test_rounding_to_e4m3():
    """Every bfloat16, among which are all the ties, and the float32 on each side of it."""
    bits = EVERY_HALF << 16
    low = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    high = low[::-1].copy()
    text = ".reg .b16 pair; " + instructions.to_e4m3x2("pair", "$1", "$2") + "cvt.u32.u16 $0, pair;"
    found = run(text, high, low).astype(np.uint16).view(FP8)
    with np.errstate(invalid="ignore"):
        assert_same_bits(found, np.stack([low, high], 1).ravel().clip(-448, 448).astype(FP8))


def test_widening_e4m3():
    codes = EVERY_HALF.astype(np.uint16).view(np.uint8)
    codes = np.where(codes & 0x7F == 0x7F, 0, codes)  # It takes no NaN.
    text = ".reg .b16 pair; cvt.u16.u32 pair, $1; " + instructions.e4m3x2_to_f16x2("$0", "pair")
    found = run(text, codes.view(np.uint16).astype(np.uint32)).view(np.float16)
    assert_same_bits(found, codes.view(FP8).astype(np.float16))


@pytest.mark.parametrize(
    ("instruction", "exact"), [(instructions.mul_bf16x2, np.multiply), (instructions.sub_bf16x2, np.subtract)]
)
def test_bfloat16_arithmetic(instruction, exact):
    """Every value meets itself, a random one, 0, -0, and the 2^120 that widens FP8."""
    every = EVERY_HALF.astype(np.uint16)
    others = [
        every,
        np.random.default_rng(0).permutation(every),
        *(np.full_like(every, x) for x in (0, 0x8000, 0x7B80)),
    ]
    a = np.tile(every, len(others)).view(BF16)
    b = np.concatenate(others).view(BF16)
    with np.errstate(all="ignore"):
        expected = exact(a.astype(np.float64), b.astype(np.float64)).astype(BF16)
    assert_same_bits(run(instruction("$0", "$1", "$2"), a, b).view(BF16), expected)
