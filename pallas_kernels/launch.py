"""How every GPU kernel here is launched."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

MULTIPROCESSORS = 132  # An H100 SXM's or an H200's. Only speed depends on it.


def launch(
    body: Callable[..., None],
    *operands: Any,
    out_type: Any,
    blocks: int,
    warpgroups: int = 1,
    scratch_types: Any = (),
    approx_math: bool = False,
    interpret: bool = False,
) -> Any:
    """Run `body(*operands, *outputs, *scratch)` on refs, over the axes "block" and "warpgroup".

    The body places its own barriers, and may use `simt`.
    """

    @wraps(body)
    def in_32_bits(*refs: Any) -> None:
        with jax.enable_x64(False):
            body(*refs)

    kernel = plgpu.kernel(
        in_32_bits,
        out_type=out_type,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        scratch_types=scratch_types,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            approx_math=approx_math,
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
    # Without the barrier XLA passes a slice as a pointer into its array, and Mosaic refuses one that is not aligned.
    return kernel(*lax.optimization_barrier(operands))
