"""Kernel cases with no peer: other lengths and batch sizes, and scores from a forward pass."""

from benchmarks.kernels import HEADER, describe, run
from benchmarks.shapes import GLM, V4, V32

__all__ = ["CASES", "HEADER", "describe", "run"]

_SHAPES = {
    # Time against context length.
    **{
        f"select/context/{name}-{context}k": model | {"queries": 8192, "context": 1024 * context}
        for name, model in [("v4", V4), ("v32", V32), ("glm", GLM)]
        for context in (16, 64, 256, 1024)
    },
    # Where the contiguous path starts to pay.
    **{
        f"{kind}/tokens/{name}-{queries}": model | {"queries": queries, "context": context}
        for name, model, context in [("v4", V4, 2**17), ("v32", V32, 2**15)]
        for queries in (256, 1024, 2048)
        for kind in ("logits", "paged-logits")
    },
    **{
        f"experts/{weights}/decode-b{tokens}": {"tokens": tokens, "active": 6, "experts": 64, "n": 4096, "k": 4096}
        for weights in ("fp8", "fp4")
        for tokens in (1, 64)
    },
    "select/wide-table/v4-32k": V4 | {"queries": 8192, "context": 2**15, "table": 2**20},
    "select/wide-table/glm-32k": GLM | {"queries": 4096, "context": 2**15, "table": 2**20},
    "select/wide-table/v32-128k": V32 | {"queries": 4096, "context": 2**17, "table": 2**20},
    **{
        f"select/{name}-table/v4-32k-b{requests}": V4 | {"requests": requests, "context": 2**15, "table": table}
        for requests in (1, 64)
        for name, table in [("narrow", 2**15), ("wide", 2**20)]
    },
    "topk/tied/v4-128k": V4 | {"queries": 8192, "context": 2**17, "tied": True},
    "topk/forward/v4-128k": V4 | {"queries": 8192, "context": 2**17, "model": "DeepSeek-V4-Flash"},
    "topk/forward/v32-32k": V32 | {"queries": 4096, "context": 2**15, "model": "DeepSeek-V3.2"},
}
CASES = {name: {"shape": shape} for name, shape in _SHAPES.items()}
