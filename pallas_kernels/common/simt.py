"""Code for single CUDA threads, inside a Pallas kernel.

Pallas thinks in warpgroups of 128 threads. Under lane semantics, though, a Pallas scalar is one register in each
thread. So a scalar derived from `thread_id()` differs from thread to thread, and ordinary `jax.numpy`, `pl.when` and
loops on it are ordinary CUDA code. This file adds the instructions that Pallas has no name for. None of it can be
interpreted, and kernels that use it must place their own barriers.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm, vector

type Ref = Any

WARPGROUP = 128

_SCALAR = plgpu.Layout.WG_SPLAT(())
_BEFORE_JAX_0_12 = jax.__version_info__ < (0, 12)


def swizzled(dtype: DTypeLike) -> tuple[Any, ...]:
    """The layout that the tensor cores read: tiles of 8 rows by 128 bytes, whose 16-byte chunks are XORed by row."""
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


def swizzled_offset(row: Array, chunk: Array | int, row_bytes: int) -> Array:
    """Where a chunk of a row's first 128 bytes lies. Each further 128 bytes lie 1,024 bytes on."""
    return (row >> 3) * (8 * row_bytes) + (row & 7) * 128 + (chunk ^ (row & 7)) * 16


def _wrap(value: ir.Value, dtype: DTypeLike) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))


def _typed(dtype: DTypeLike) -> Any:
    return plgpu.ShapeDtypeStruct((), jnp.dtype(dtype), layout=_SCALAR)


def _operand_type(operand: Any, writes: bool) -> Any:
    if isinstance(operand, Array) and not isinstance(operand, jax.Ref):
        return _SCALAR
    # A kernel must not claim to write its inputs.
    effects: dict[str, Any] = {} if _BEFORE_JAX_0_12 else {"write": writes}
    return plgpu.RefType(**effects)


def store_unswizzled(ref: Ref, value: Array) -> None:
    """`ref[...] = value` in shared memory, bank conflicts and all."""
    if _BEFORE_JAX_0_12:
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined, unused-ignore]


class TensorMap(NamedTuple):
    """A whole operand of a kernel, as Hopper's copy engine moves boxes of it. Its coordinates go last axis first."""

    ref: Ref
    box: tuple[int, ...]
    swizzle: int | None = None
    order: tuple[int, ...] = ()  # Of its axes, if it is to be seen transposed.

    def descriptor(self, context: Any, ref: ir.Value) -> ir.Value:
        transforms = (mgpu.TransposeTransform(self.order),) if self.order else ()
        return context._get_tma_desc(ref, transforms, None, self.box, self.swizzle, None)


def ptx(text: str, *args: Any, out: tuple[DTypeLike, ...] = (), pure: bool = False) -> tuple[Array, ...]:
    """Run PTX in each thread. `$0`, `$1`, ... are the outputs, then the arguments.

    A ref or a `TensorMap` becomes its address.
    """
    maps = {i: arg._replace(ref=None) for i, arg in enumerate(args) if isinstance(arg, TensorMap)}
    args = tuple(arg.ref if i in maps else arg for i, arg in enumerate(args))
    args = tuple(jnp.asarray(arg) if isinstance(arg, int | float) else arg for arg in args)
    writes = bool(re.search(r"\b(st|red|\dd)\.global", text))
    types = tuple(_operand_type(arg, writes) for arg in args)

    @plgpu.inline_mgpu(arg_types=types, return_type=tuple(map(_typed, out)))
    def run(context: Any, *values: Any) -> tuple[mgpu.FragmentedArray, ...]:
        def operand(i: int, value: Any) -> ir.Value:
            if isinstance(value, mgpu.FragmentedArray):
                return value.registers.item()
            pointer = maps[i].descriptor(context, value) if i in maps else utils.memref_ptr(value)
            return llvm.ptrtoint(ir.IntegerType.get_signless(64), pointer)

        operands = [operand(i, value) for i, value in enumerate(values)]
        returns: dict[str, Any] = {"result_types": [utils.dtype_to_ir_type(dtype) for dtype in out]} if out else {}
        results: Any = utils.inline_ptx(
            f"{{ {text} }}",
            *operands,
            **returns,
            has_side_effects=not pure,
            convergent=not pure,
        )
        return tuple(_wrap(result, dtype) for result, dtype in zip(results or (), out, strict=True))

    return run(*args)


def named_ptx(text: str, out: tuple[DTypeLike, ...] = (), **args: Any) -> tuple[Array, ...]:
    """`ptx`, where `$name` is that argument, `$name3` is one of a list, and `$out3` is an output."""
    flat: list[Any] = []
    firsts = {"out": 0}
    for name, arg in args.items():
        firsts[name] = len(out) + len(flat)
        flat += arg if type(arg) in (list, tuple) else [arg]
    return ptx(re.sub(r"\$([a-z_]+)(\d*)", lambda m: f"${firsts[m[1]] + int(m[2] or 0)}", text), *flat, out=out)


def registers(first: int, count: int) -> str:
    """A PTX vector of operands."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def shared_address(ref: Ref, transforms: tuple[Any, ...] = ()) -> Array:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms),), return_type=_typed(jnp.int32))
    def address(_: Any, ref: ir.Value) -> mgpu.FragmentedArray:
        return _wrap(llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(ref)), jnp.int32)

    return address(ref)


def thread_id() -> Array:
    return ptx("mov.u32 $0, %tid.x;", out=(jnp.int32,), pure=True)[0]


def load_shared(address: Array, *dtypes: DTypeLike) -> tuple[Array, ...]:
    """One, two or four consecutive 32-bit values."""
    count = len(dtypes)
    return ptx(f"ld.shared{_vector(count)}.b32 {registers(0, count)}, [${count}];", address, out=dtypes)


def store_shared(address: Array, *values: Array, where: Array | bool = True) -> None:
    ptx(f"@$0 st.shared{_vector(len(values))}.b32 [$1], {registers(2, len(values))};", where, address, *values)


def store_global(ref: Ref, value: Array, *, offset: int = 0, where: Array | bool = True) -> None:
    """Write a 32-bit value, `offset` values after the start of `ref`."""
    ptx(f"@$0 st.global.b32 [$1+{4 * offset}], $2;", where, ref, value)


def read(ref: Ref, offset: Array | int, words: int, *, plus: int = 0, once: bool = False) -> list[Array]:
    """32-bit words from `offset + plus` bytes into `ref`, aligned to their size or to 16. `once` skips the L1 cache."""
    count = min(words, 4)
    load = "ld.global.nc" + ".L1::no_allocate.L2::128B" * once
    text = address(words)
    for i in range(0, words, count):
        text += f"{load}{_vector(count)}.b32 {registers(i, count)}, [at+{plus + 4 * i}]; "
    return list(ptx(text, ref, offset, out=(jnp.int32,) * words))


def issue_reads() -> None:
    """Keeps earlier reads ahead of later arithmetic. ptxas would put some off, and each would cost a trip to memory.

    It moves nothing across a loop, and this one all but never repeats.
    """
    ptx(".reg .b32 now; .reg .pred p; AGAIN: mov.u32 now, %clock; setp.eq.u32 p, now, 0; @p bra.uni AGAIN;")


def write(ref: Ref, offset: Array | int, words: Sequence[Array], where: Array | bool, most: int = 4) -> None:
    """The reverse of `read`, `most` words at a time."""
    count = min(len(words), most)
    text = address(0)
    for i in range(0, len(words), count):
        text += f"@$2 st.global{_vector(count)}.b32 [at+{4 * i}], {registers(3 + i, count)}; "
    ptx(text, ref, offset, where, *words)


def write_byte(ref: Ref, offset: Array, value: Array, where: Array) -> None:
    ptx(address(0) + "@$2 st.global.u8 [at], $3;", ref, offset, where, value)


def prefetch(ref: Ref, offset: Array, where: Array) -> None:
    """Start bringing a line of 128 bytes into the L2 cache."""
    ptx(address(0) + "@$2 prefetch.global.L2 [at];", ref, offset, where)


def address(first: int) -> str:
    """PTX that sets `at` to the ref in operand `first`, plus the bytes in the next."""
    return f".reg .b64 at; cvt.u64.u32 at, ${first + 1}; add.s64 at, at, ${first}; "


def shuffle(value: Array, lane: Array | int, mode: str = "idx") -> Array:
    """`value` as another lane of the warp has it. With "bfly", that is this lane's number XOR `lane`."""
    return ptx(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", value, lane, out=(value.dtype,))[0]


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def warp_reduce(op: str, value: Array) -> Array:
    """The "add", "min" or "max" of an int32 over the warp."""
    return ptx(f"redux.sync.{op}.s32 $0, $1, -1;", value, out=(jnp.int32,))[0]


def warp_cumsum(value: Array) -> Array:
    steps = "".join(f"shfl.sync.up.b32 below|p, $0, {1 << i}, 0, -1; @p add.s32 $0, $0, below; " for i in range(5))
    return ptx(f".reg .b32 below; .reg .pred p; mov.b32 $0, $1; {steps}", value, out=(jnp.int32,))[0]


def sync_block() -> None:
    ptx("barrier.sync 0;")


def sync_warpgroup() -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def finish_copies() -> None:
    """Wait for this thread's `cp.async` copies, and show its writes to the tensor cores."""
    ptx("cp.async.wait_all; fence.proxy.async.shared::cta;")


def start_product(a: Array, b: Array, columns: int, depth: int, dtype: DTypeLike, unused: int = 0) -> tuple[Array, ...]:
    """Start `a @ b[:, :depth].T` on swizzled tiles of [64, depth] and [columns, depth + unused], by their addresses.

    Returns this thread's share, which is ready after a `wgmma.wait_group`. Pallas's own `wgmma` zeroes its result
    first, and holds a 64-bit descriptor in registers for every 32 bytes of depth.
    """
    count = columns // 2
    row_bytes = depth * jnp.dtype(dtype).itemsize
    shape, flags = ("k16.f32.bf16.bf16", "1, 1, 0, 0") if dtype == jnp.bfloat16 else ("k32.f32.e4m3.e4m3", "1, 1")
    # A descriptor holds the address and the stride between 8 rows, both in units of 16 bytes, and the swizzle's code.
    strides = row_bytes // 2, (depth + unused) * jnp.dtype(dtype).itemsize // 2
    text = ".reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned; "
    for byte in range(0, row_bytes, 32):
        offset = (byte // 128 * 1024 + byte % 128) // 16
        for name, operand, stride in zip("ab", (count, count + 1), strides, strict=True):
            text += f"add.s32 low, ${operand}, {offset}; mov.b64 {name}, {{low, {(1 << 30) + stride}}}; "
        text += (
            f"wgmma.mma_async.sync.aligned.m64n{columns}{shape} {registers(0, count)}, a, b, {min(byte, 1)}, {flags}; "
        )
    return ptx(text + "wgmma.commit_group.sync.aligned;", a >> 4, b >> 4, out=(jnp.float32,) * count)


def product(a: Ref, b: Ref) -> Array:
    """`a @ b.T` as a Pallas array, by `start_product`. Channels of `b` that `a` lacks are left out."""
    columns = b.shape[0]
    depth = a.shape[1]
    layout = plgpu.Layout.WGMMA
    left, right = (shared_address(x, swizzled(x.dtype)) for x in (a, b))
    values = start_product(left, right, columns, depth, a.dtype, b.shape[1] - depth)
    result = plgpu.ShapeDtypeStruct((64, columns), jnp.dtype(jnp.float32), layout=layout)

    @plgpu.inline_mgpu(arg_types=(_SCALAR,) * len(values), return_type=result)
    def finish(_: Any, *values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        nvvm.wgmma_wait_group_sync_aligned(0)
        scalars = [value.registers.item() for value in values]
        pair = ir.VectorType.get((2,), scalars[0].type)
        pairs = np.empty(len(scalars) // 2, object)
        pairs[:] = [vector.from_elements(pair, scalars[i : i + 2]) for i in range(0, len(scalars), 2)]
        shape = mgpu.WGMMA_LAYOUT.registers_shape((64, columns))
        array = mgpu.FragmentedArray(_registers=pairs.reshape(shape), _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
        return mgpu.optimization_barrier(array)  # Or its uses could move above the wait.

    return finish(*values)


def scalars(tile: Array) -> tuple[Array, ...]:
    """This thread's share of a product of 64 rows, in the order of `start_product`."""
    count = tile.shape[1] // 2

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=(_typed(tile.dtype),) * count)
    def split(_: Any, array: mgpu.FragmentedArray) -> tuple[mgpu.FragmentedArray, ...]:
        return tuple(_wrap(vector.extract(pair, [], [i]), tile.dtype) for pair in array.registers.flat for i in (0, 1))

    return split(tile)
