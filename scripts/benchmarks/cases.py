"""From a benchmark's name and shape to its kernel case."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_kernels as pk
from benchmarks.forward import forward_scores
from dsa_jax.kv_cache.specs import PAGE_SIZE
from pallas_kernels import indexer
from pallas_kernels.checks import attention, matmuls
from pallas_kernels.checks.attention import Entries, Queries
from pallas_kernels.checks.case import Case, normal, relative_error
from pallas_kernels.dispatch import Backend, gpu, on_tpu, tpu_generation
from pallas_kernels.formats import Fp8Rows, IndexKeys, Plain, for_tpu
from pallas_kernels.indexer.gather import gather_xla
from pallas_kernels.weight_only import Int4

BF16 = jnp.dtype(jnp.bfloat16)
INT4 = {"awq": Int4(128, "float16", zero_points=True), "w4a16": Int4(32)}
PATHS = {"logits": "contiguous", "paged-logits": "paged", "select": "auto"}


def _queries(shape: dict[str, Any], context: int) -> Queries:
    decode = "requests" in shape
    return Queries(shape["requests" if decode else "queries"], context, decode)


def _logits(*args: Any, backend: Backend) -> Array:
    q, keys, scales, weights, lengths, pages, plan = args
    if backend == "xla" or (tpu_generation() and plan):
        return pk.index_logits(q, *gather_xla(keys, scales, plan, pages.size)[:2], weights, lengths, backend=backend)
    if tpu_generation():
        # As top-k reads them. XLA would copy the scores to return them in rows.
        return indexer.tpu.index_logits(q, keys, scales, weights, lengths, pages).reshape(len(q), -1, 128)
    if not gpu().is_hopper:
        return indexer.sm80.index_logits(q, keys, scales, weights, lengths, pages)
    gathered = indexer.sm90.gather(keys, scales, plan, pages)
    return indexer.sm90.index_logits(q, keys, scales, weights, lengths, pages, gathered)


def indexer_case(kind: str, shape: dict[str, Any]) -> Case:
    ratio = shape["ratio"]
    queries = _queries(shape, shape["context"])
    cache = Entries(IndexKeys(128, fp8=True), ratio, PAGE_SIZE // ratio)
    table_width = shape.get("table", 0) // PAGE_SIZE
    case = attention.selection_case(queries, cache, shape["heads"], shape["k"], PATHS[kind], table_width)
    if kind == "select":
        return case

    entries = queries.context // ratio
    lengths = queries.lengths(ratio)
    visible = np.arange(entries) < lengths[case.sample, None]

    def distance(found: Array, expected: Array) -> float:
        found = np.asarray(found).reshape(len(visible), -1)[:, :entries]
        return relative_error(found[visible], np.asarray(expected)[visible])

    reference = partial(attention.reference_logits, case.sample, entries)
    moved = case.bytes + 4 * (lengths.sum(dtype=np.float64) - queries.tokens * shape["k"])  # Scores, not indices.
    return replace(case, function=_logits, reference=reference, distance=distance, bytes=moved)


def top_k_case(shape: dict[str, Any]) -> Case:
    queries = _queries(shape, shape["context"])
    scores = None
    if "model" in shape:
        scores = forward_scores(shape["model"], queries.context, queries.tokens)
    elif shape.get("tied"):
        scores = normal(0, (queries.tokens, queries.context // shape["ratio"]), jnp.float32)
        scores = jnp.maximum(scores - 2.75, 0)  # About 100 in 32,768 stay positive.
    return attention.top_k_case(queries, shape["ratio"], shape["k"], scores)


def attention_case(shape: dict[str, Any]) -> Case:
    dim = shape["dim"]
    is_v4 = dim == 512
    queries = _queries(shape, shape.get("rows") or shape["rows_per_request"])
    layout = Fp8Rows(dim, 64, 64 if is_v4 else 128) if queries.decode else Plain(dim, BF16)
    cache = Entries(for_tpu(layout) if on_tpu() else layout, 1, PAGE_SIZE // (4 if is_v4 else 1))
    source = attention.paged_source(queries, cache, shape["k"])
    return attention.attention_case([source], shape["heads"], 512, BF16, has_sink=True)


def build(name: str, shape: dict[str, Any]) -> Case:
    kind = name.split("/")[0]
    storage: Any = INT4.get(name.split("/")[1], name.split("/")[1])
    if kind == "matmul":
        return matmuls.matmul_case(storage, BF16, shape["m"], (shape["n"], shape["k"]))
    if kind == "experts":
        matrices = shape["experts"], shape["n"], shape["k"]
        return matmuls.grouped_matmul_case(storage, BF16, shape["tokens"], shape["active"], matrices)
    if kind == "attention":
        return attention_case(shape)
    if kind == "topk":
        return top_k_case(shape)
    return indexer_case(kind, shape)
