"""How every GPU kernel here is launched."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import dispatch
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.stacks import StackSlice, map_weights
from pallas_kernels.gpus import KIB, MOSAIC_BYTES


def _select_layer(operand: Any) -> Any:
    """Mosaic computes a ref's address in 64 bits, so a stack may be larger than `simt`'s offsets reach."""
    if isinstance(operand, StackSlice):
        stack: Any = operand.stack
        return stack.at[operand.layer[...]]
    return operand


def _narrow(operand: Array) -> Array:
    """In JAX's 64-bit mode indices are int64, but kernels read them as words."""
    return jnp.int32(operand) if jnp.result_type(operand) == jnp.int64 else operand


def _check_shared_memory(name: str, scratch_types: Any) -> None:
    """Mosaic's own check knows neither an assumed GPU nor a forced one."""
    scratch = jax.tree.leaves(scratch_types)
    refs = [ref for ref in scratch if getattr(ref, "memory_space", None) == plgpu.SMEM]
    sizes = (math.prod(ref.shape) * jax.dtypes.itemsize_bits(ref.dtype) // 8 for ref in refs)
    needed = MOSAIC_BYTES + sum(round_up(size, KIB) for size in sizes)  # Pallas gives each array whole KiB.
    needed += sum(8 * int(np.prod(one.num_barriers)) for one in scratch if isinstance(one, plgpu.Barrier))
    allowed = dispatch.gpu().shared_bytes
    if needed > allowed:
        raise ValueError(f"{name} needs {needed} bytes of shared memory, and this GPU allows a block {allowed}")


def launch(
    body: Callable[..., None],
    *operands: Any,
    out_type: Any,
    blocks: int,
    warpgroups: int = 1,
    cluster: int = 1,
    scratch_types: Any = (),
    in_place: Sequence[Array] = (),
    name: str | None = None,
    approx_math: bool = False,
    interpret: bool = False,
) -> Any:
    """Run `body(*operands, *outputs, *scratch)` on refs, over the axes "block" and "warpgroup".

    The body places its own barriers, and may use `simt`. Profiles show its name, or `name`.
    A `StackSlice` among the operands reaches the body as a ref to its layer.
    The arrays `in_place` are outputs too, ahead of any others. The kernel changes only what it writes of them.
    With a `cluster`, each of `blocks` is that many, which can reach each other's shared memory.
    """
    _check_shared_memory(name or body.__name__, scratch_types)
    # Without barriers, XLA joins a slice or an update of a slice to the kernel, as a pointer into the whole array.
    # Mosaic refuses a pointer that is not aligned, and an array in place no longer shares its result's memory.
    updated = [jax.new_ref(array) for array in lax.optimization_barrier(in_place)]

    @wraps(body)
    def in_32_bits(*refs: Any) -> None:
        with jax.enable_x64(False):
            inputs = map_weights(_select_layer, refs[: len(operands)])
            body(*inputs, *updated, *refs[len(operands) :])

    kernel = plgpu.kernel(
        in_32_bits,
        out_type=out_type,
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=("member",) if cluster > 1 else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        scratch_types=scratch_types,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            approx_math=approx_math,
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
    results = kernel(*lax.optimization_barrier(jax.tree.map(_narrow, operands)))
    if not updated:
        return results
    return (*lax.optimization_barrier([jax.freeze(ref) for ref in updated]), *(results or ()))
