"""Kernels for sparse attention: arrays in, arrays out."""

from pallas_kernels.indexer import index_logits
from pallas_kernels.sparse_attention import sparse_attention
from pallas_kernels.topk import top_k

__all__ = ["index_logits", "sparse_attention", "top_k"]
