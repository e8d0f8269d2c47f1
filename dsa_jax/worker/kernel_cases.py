"""Cases for the kernels that a model can use, in its own widths and formats."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx

from dsa_jax.config.deepseek_v41 import V41Config
from dsa_jax.kv_cache.specs import PAGE_SIZE, Paged, Recurrent, SlidingWindow
from dsa_jax.layers.linear import Linear
from dsa_jax.layers.matrix import Matrix
from dsa_jax.model_loader import engram
from dsa_jax.models import Model
from pallas_kernels import dispatch
from pallas_kernels.checks import fused, scaled_rows
from pallas_kernels.checks.attention import (
    Entries,
    Queries,
    attention_case,
    paged_source,
    rotated_attention_case,
    selection_case,
    slide_case,
    top_k_case,
    unpack_case,
    window_source,
)
from pallas_kernels.checks.case import Case
from pallas_kernels.checks.gradients import attention_backward_case
from pallas_kernels.checks.kda import kda_case
from pallas_kernels.checks.matmuls import Storage, grouped_matmul_case, matmul_case, rounds_inputs
from pallas_kernels.checks.two_level import two_level_case
from pallas_kernels.common.arrays import LANES, round_up
from pallas_kernels.formats import BLOCK, Fp8Rows, IndexKeys
from pallas_kernels.routing import Rule
from pallas_kernels.scaled_rows import Fp4Keys, Fp4Rows, MxFp8Rows, unwrapped
from pallas_kernels.sparse_attention import sm90_widen

FEW_ROWS = 8
MORE_ROWS = 256  # Past the kernel for few rows, and within the one for unrounded rows.
BYTE_WIDE: tuple[Literal["fp8_32", "fp8_channel", "int8"], ...] = "fp8_32", "fp8_channel", "int8"  # Beside "fp8".


class Scale(NamedTuple):
    """How large the cases are."""

    requests: int  # In decode.
    chunk: int  # Tokens in prefill.
    context: int  # At least. It grows until the indexer has twice as many entries as it selects.
    experts: int  # At most.
    outputs: int  # Of a matrix, at most.
    uneven: bool  # Whether lengths differ, and a token is padding.


class NamedCase(NamedTuple):
    op: str  # As `dispatch.Choice` names it.
    about: str
    build: Callable[[], Case]  # Its arrays are made only when they are needed.


def kernel_cases(model: Model, scale: Scale) -> Iterator[NamedCase]:
    """`model` may be abstract."""
    config = model.config
    selected = config.indexer.top_k * config.index_ratio if config.indexer else 0
    context = round_up(max(scale.context, 2 * selected), PAGE_SIZE)
    for phase, tokens in ("decode", scale.requests), ("prefill", scale.chunk):
        queries = Queries(tokens, context, phase == "decode", scale.uneven)
        for op, about, build in (*_indexer(model, queries), *_attention(model, queries), *_recurrence(model, queries)):
            yield NamedCase(op, f"{phase}, {about}", build)
    if "sm90" in dispatch.gpu_targets():  # Hopper has a kernel of its own for this.
        for op, about, build in _attention(model, Queries(1, context, decode=True)):
            yield NamedCase(op, f"one token, {about}", build)
    yield from _matmuls(model, scale)
    if dispatch.gpu_targets() and model.precision.dtype == jnp.bfloat16:
        yield from _fused(model, scale)
        if config.latent_attention and selected and config.query_dim >= LANES:
            dim = config.query_dim
            sizes = scale.chunk, config.heads, dim, dim // LANES * LANES, selected, context
            yield NamedCase(
                "sparse_attention_backward", f"{config.heads} heads", partial(attention_backward_case, *sizes)
            )


def _entries(kind: Paged) -> Entries:
    return Entries(kind.format, kind.ratio, kind.block_rows)


def _paged(model: Model) -> list[Paged]:
    return list(dict.fromkeys(cache.kind for cache in model.caches() if isinstance(cache.kind, Paged)))


def _indexer(model: Model, queries: Queries) -> Iterator[NamedCase]:
    if isinstance(model.config, V41Config):
        yield from _two_level(model, model.config, queries)
        return
    indexer = model.config.indexer
    for kind in _paged(model):
        if not (indexer and isinstance(kind.format, IndexKeys)):
            continue
        k = indexer.top_k
        yield NamedCase("topk", f"k={k}", partial(top_k_case, queries, kind.ratio, k))
        build = partial(selection_case, queries, _entries(kind), indexer.heads, k)
        yield NamedCase("indexer", f"{indexer.heads} heads, paged", partial(build, "paged"))
        if "sm90" in dispatch.gpu_targets() and not queries.decode:
            yield NamedCase("indexer", f"{indexer.heads} heads, contiguous", partial(build, "contiguous"))


def _two_level(model: Model, config: V41Config, queries: Queries) -> Iterator[NamedCase]:
    k = config.indexer.top_k
    size = config.blocks.size
    # So few that even a short context has blocks to drop.
    blocks = config.blocks._replace(kept=min(config.blocks.kept, max(queries.context // (2 * size), k // size + 2)))
    for kind in _paged(model):
        if not isinstance(unwrapped(kind.format), IndexKeys | Fp4Keys):
            continue
        yield NamedCase("topk", f"k={k}", partial(top_k_case, queries, kind.ratio, k))
        build = partial(two_level_case, queries, _entries(kind), config.indexer.heads, k)
        if config.candidate_layer is None or kind.ratio != config.ratios[config.candidate_layer]:
            yield NamedCase("two_level_indexer", f"ratio {kind.ratio}", build)
            continue
        yield NamedCase("two_level_indexer", "finding candidates", partial(build, blocks))
        yield NamedCase("two_level_indexer", "within candidates", partial(build, blocks, within=True))


def _recurrence(model: Model, queries: Queries) -> Iterator[NamedCase]:
    for kind in dict.fromkeys(cache.kind for cache in model.caches() if isinstance(cache.kind, Recurrent)):
        build = partial(kda_case, queries, kind.block_rows, kind.format)
        yield NamedCase("kda_step" if queries.decode else "kda_chunks", f"{kind.block_rows} heads", build)


def _attention(model: Model, queries: Queries) -> Iterator[NamedCase]:
    config = model.config
    heads = config.heads
    if queries.decode or not model.parallel.context:
        heads //= model.parallel.size("heads")
    window = next((cache.kind for cache in model.caches() if cache.name.endswith(".window")), None)

    def build(kind: Paged | None, k: int | None) -> Case:
        sources = []
        if isinstance(window, SlidingWindow):
            sources.append(window_source(queries, window.format, window.lookback))
        if kind:
            sources.append(paged_source(queries, _entries(kind), k))
        if window:
            normed = not isinstance(config, V41Config)
            return rotated_attention_case(sources, heads, model.precision.dtype, normed=normed)
        dim = sources[0].format.dim
        value_dim = dim // LANES * LANES or dim  # A latent's RoPE channels are not values.
        return attention_case(sources, heads, value_dim, model.precision.dtype, has_sink=False)

    kinds = [kind for kind in _paged(model) if not isinstance(unwrapped(kind.format), IndexKeys | Fp4Keys)]
    for kind in kinds:
        selects = kind.ratio * kind.pool == config.index_ratio or isinstance(config, V41Config)
        k = config.indexer.top_k * kind.pool if config.indexer and selects else None
        about = f"{heads} heads, " + (f"k={k}" if k else "every entry")
        yield NamedCase("sparse_attention", about, partial(build, kind, k))
        if not queries.decode and "sm90" in dispatch.gpu_targets() and sm90_widen.can_widen(kind.format):
            yield NamedCase("sparse_attention", f"unpacking 1 in {kind.ratio}", partial(unpack_case, _entries(kind)))
    if not kinds:
        yield NamedCase("sparse_attention", f"{heads} heads, window", partial(build, None, None))


def _shapes(model: Model, scale: Scale, dense: bool) -> list[tuple[Storage, tuple[int, ...]]]:
    """The distinct shares that a device has of the dense matrices, or of the experts', cut down to `scale`."""
    found = []
    for _, matrix in nnx.iter_modules(model):
        if not isinstance(matrix, Matrix) or isinstance(matrix, Linear) != dense:
            continue
        shape = [size // model.parallel.size(axis) for size, axis in zip(matrix.shape, matrix.axes, strict=True)]
        if matrix.straddle:
            shape[matrix.straddle.dim] = matrix.straddle.width
        shape[-2] = min(shape[-2], scale.outputs + shape[-2] % BLOCK)  # A short last block stays.
        if not dense:
            shape[0] = min(shape[0], scale.experts)
        found.append((matrix.method.storage if matrix.method else None, tuple(shape)))
    return list(dict.fromkeys(found))


def _matmuls(model: Model, scale: Scale) -> Iterator[NamedCase]:
    dtype = model.precision.dtype
    for phase, tokens in ("decode", scale.requests), ("prefill", scale.chunk):
        for storage, shape in _shapes(model, scale, dense=True):
            if storage:  # XLA multiplies by the plain ones.
                build = partial(matmul_case, storage, dtype, tokens, shape, stacked=True)
                yield NamedCase("matmul", f"{phase}, {storage} {list(shape)}", build)
        for storage, shape in _shapes(model, scale, dense=False):
            active = max(1, shape[0] // 4)
            build = partial(grouped_matmul_case, storage, dtype, tokens, active, shape, stacked=True)
            yield NamedCase("grouped_matmul", f"{phase}, {storage or jnp.dtype(dtype)} {list(shape)}", build)


def _fused(model: Model, scale: Scale) -> Iterator[NamedCase]:
    chunk = scale.chunk
    yield NamedCase("rows", "norm", partial(fused.norm_case, chunk))
    yield NamedCase("rows", "SwiGLU, quantised", partial(fused.swiglu_case, chunk))
    yield NamedCase("rows", "RoPE", partial(fused.rope_case, chunk))
    yield NamedCase("rows", "merge of attention", partial(fused.merge_case, scale.requests))
    yield NamedCase("rows", "compressor's gates", partial(fused.gated_case, chunk))
    yield NamedCase("rows", "cache write", partial(fused.cache_write_case, chunk, Fp8Rows(fused.HEAD_DIM, 64, 64)))
    yield NamedCase("rows", "sliding window", partial(slide_case, chunk, Fp8Rows(fused.HEAD_DIM, 64, 64), jnp.bfloat16))
    yield NamedCase("rows", "index key write", partial(fused.cache_write_case, chunk, IndexKeys(128, fp8=True)))
    yield NamedCase("rows", "index queries", partial(fused.index_queries_case, chunk))
    yield NamedCase("few_rows_matmul", "three types", partial(fused.projections_case, FEW_ROWS, 1024))
    yield NamedCase("few_rows_matmul", "groups", partial(fused.grouped_projection_case, FEW_ROWS, 8))
    yield NamedCase("few_rows_matmul", "norm, rounding and parts", partial(fused.projection_chain_case, 3))
    unrounded = "few_rows_matmul" if dispatch.gpu().is_hopper else "unrounded_matmul"
    yield NamedCase(unrounded, "narrow", partial(fused.projections_case, MORE_ROWS, 256))
    yield NamedCase(unrounded, "groups, more rows", partial(fused.grouped_projection_case, MORE_ROWS, 8))
    late = isinstance(model.config, V41Config)
    if late:
        for layout in MxFp8Rows(fused.HEAD_DIM), Fp4Rows(fused.HEAD_DIM), Fp4Keys(128):
            yield NamedCase("rows", f"write of {layout}", partial(scaled_rows.encoding_case, chunk, layout))
        yield NamedCase("rows", "norm of 1,280", partial(scaled_rows.ragged_norm_case, chunk, rounded=True))
        lock = partial(engram.page_lock, ordinal=0)
        yield NamedCase("host_rows", "Engram", partial(scaled_rows.host_rows_case, chunk, lock))
    dense = {storage for storage, _ in _shapes(model, scale, dense=True)}
    for byte_wide in (one for one in BYTE_WIDE if one in dense):
        yield NamedCase("few_rows_matmul", byte_wide, partial(fused.projections_case, FEW_ROWS, 1024, byte_wide))
    if "fp8_32" in dense:
        yield NamedCase(unrounded, "groups in fp8_32", partial(fused.grouped_projection_case, MORE_ROWS, 8, "fp8_32"))
    if dispatch.gpu().is_hopper:
        for storage in sorted(filter(rounds_inputs, dense), key=str):
            yield NamedCase("matmul", f"{storage} with SwiGLU", partial(fused.gated_matmul_case, storage, MORE_ROWS))
    moe = model.config.moe
    if model.config.streams > 1:
        for about, tokens in ("one token", 1), ("decode", max(scale.requests, 2 * FEW_ROWS)), ("prefill", chunk):
            build = partial(fused.hyper_connections_case, tokens, late)
            yield NamedCase("hyper_connections", about, build)
            if moe:
                yield NamedCase("hyper_connections", f"{about} after experts", partial(build, active=moe.active))
    if moe is None:
        return
    rule = Rule(moe.active, moe.scoring, moe.normalise, moe.scale, moe.groups, moe.kept_groups)
    yield NamedCase("routing", f"{moe.experts} experts", partial(fused.routing_case, scale.requests, moe.experts, rule))
    for storage in dict.fromkeys(storage for storage, _ in _shapes(model, scale, dense=False)):
        name = str(storage or "bfloat16")
        yield NamedCase("expert_sort", name, partial(fused.sort_case, storage, chunk, moe.active, moe.experts))
        if rounds_inputs(storage) and dispatch.gpu().is_hopper:
            build = partial(fused.routed_case, storage, MORE_ROWS, 2, 2)
            yield NamedCase("grouped_matmul", f"{name} with SwiGLU", build)
        # With a dozen rows each, FP4 experts take another kernel.
        for tokens in (1, 6 * scale.experts) if storage == "fp4" else (1,):
            build = partial(fused.routed_case, storage, tokens, 2, scale.experts)
            yield NamedCase("routed_matmul", f"{name}, {2 * tokens} rows", build)
