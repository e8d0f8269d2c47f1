"""How far selections move when index keys and queries are FP8, as here, or FP4, as in V4's official code.

    python -m scripts.measure_index_overlap

Queries, keys and head weights are seeded normal draws at V4's sizes: 64 heads of 128. With outliers, four channels of
queries and keys are eight times as large. A figure is the mean share of a query's top-k that two methods both choose.
"""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from pallas_kernels.formats import IndexKeys, as_values, hadamard

QUERIES, HEADS, DIM = 128, 64, 128
CASES = [(2**15, 512), (2**17, 512), (2**17, 1024), (2**20, 512)]  # Tokens of context, and k.


def fp8(x: np.ndarray) -> np.ndarray:
    values, scales = IndexKeys(DIM, fp8=True).encode(jnp.asarray(x))
    return np.asarray(as_values(values), np.float32) * np.asarray(scales)[..., None]


def fp4(x: np.ndarray) -> np.ndarray:
    """The Hadamard rotation, then E2M1 with a power-of-two scale for each 32 channels."""
    blocks = np.asarray(hadamard(jnp.asarray(x))).reshape(-1, 32)
    scales = 2 ** np.ceil(np.log2(np.maximum(np.abs(blocks).max(1, keepdims=True) / 6, 2.0**-126)))
    return ((blocks / scales).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales).reshape(x.shape)


def select(queries: np.ndarray, keys: np.ndarray, weights: np.ndarray, k: int) -> list[np.ndarray]:
    return [np.argpartition(np.maximum(keys @ q.T, 0) @ w, -k)[-k:] for q, w in zip(queries, weights, strict=True)]


def overlap(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return float(np.mean([np.isin(a, b).mean() for a, b in zip(first, second, strict=True)]))


def main() -> None:
    print(f"{'context':>8}{'k':>6}{'outliers':>10}{'FP8, exact':>12}{'FP4, exact':>12}{'FP8, FP4':>12}")
    for context, k in CASES:
        for outliers in False, True:
            rng, gains = np.random.default_rng(0), np.where(outliers & (np.arange(DIM) % 32 == 5), 8, 1)
            queries = (rng.normal(size=(QUERIES, HEADS, DIM)) * gains).astype(ml_dtypes.bfloat16)
            keys = (rng.normal(size=(context // 4, DIM)) * gains).astype(ml_dtypes.bfloat16)
            weights = rng.normal(size=(QUERIES, HEADS)).astype(np.float32)
            exact, ours, official = (select(way(queries), way(keys), weights, k) for way in (np.float32, fp8, fp4))
            shares = overlap(ours, exact), overlap(official, exact), overlap(ours, official)
            print(f"{context:8}{k:6}{'yes' if outliers else 'no':>10}" + "".join(f"{share:12.1%}" for share in shares))


if __name__ == "__main__":
    main()
