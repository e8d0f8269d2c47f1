"""Shapes that no kernel was tuned on, which show whether the rules for tiles hold."""

from typing import Any

V4 = {"heads": 64, "ratio": 4, "k": 512}
V32 = {"heads": 64, "ratio": 1, "k": 2048}
GLM = {"heads": 32, "ratio": 1, "k": 2048}

UNTUNED: dict[str, dict[str, Any]] = {
    **{
        f"topk/odd/{rows}x{width}-k{k}": {"requests": rows, "context": width, "ratio": 1, "k": k}
        for rows, width, k in [
            (2, 10**6, 2048),
            (13, 77_001, 700),
            (100, 50_000, 512),
            (777, 9000, 64),
            (3001, 20_000, 1500),
        ]
    },
    **{
        f"{kind}/odd/{name}": shape
        for name, shape in {
            "v4pro": V4 | {"k": 1024, "queries": 3001, "context": 77 * 1024},
            "v32-333": V32 | {"queries": 333, "context": 201 * 1024},
            "glm-1500": GLM | {"queries": 1500, "context": 9 * 1024},
            "glm-b11": GLM | {"requests": 11, "context": 77 * 1024},
            "v4-b150": V4 | {"requests": 150, "context": 19 * 1024},
        }.items()
        for kind in ("paged-logits", "select")
    },
    "attention/odd/3001x64": {"queries": 3001, "heads": 64, "dim": 576, "k": 1500, "rows": 77 * 1024},
    "attention/odd/4096x8": {"queries": 4096, "heads": 8, "dim": 576, "k": 2048, "rows": 32768},
    "attention/odd/b23x16": {"requests": 23, "heads": 16, "dim": 576, "k": 2048, "rows_per_request": 8192},
    "attention/odd/5000x64-k333": {"queries": 5000, "heads": 64, "dim": 512, "k": 333, "rows": 9 * 1024},
    "attention/odd/777x40": {"queries": 777, "heads": 40, "dim": 512, "k": 1700, "rows": 100 * 1024},
    "attention/odd/2500x96": {"queries": 2500, "heads": 96, "dim": 576, "k": 900, "rows": 5 * 1024},
    "attention/odd/b7x128": {"requests": 7, "heads": 128, "dim": 512, "k": 1000, "rows_per_request": 20 * 1024},
    "attention/odd/b150x32": {"requests": 150, "heads": 32, "dim": 512, "k": 450, "rows_per_request": 3 * 1024},
    "matmul/fp8/1x32768x1024": {"m": 1, "n": 32768, "k": 1024},
    "matmul/fp8/3001x576x7168": {"m": 3001, "n": 576, "k": 7168},
    **{
        f"matmul/{weights}/{m}x{n}x{k}": {"m": m, "n": n, "k": k}
        for weights, m, n, k in [
            ("fp8", 96, 24576, 1536),
            ("fp8", 384, 7168, 18432),
            ("fp8", 1700, 2112, 7168),
            ("fp8", 6000, 12288, 6144),
            ("fp8_32", 2500, 1280, 5120),
        ]
    },
    **{
        f"experts/{weights}/{tokens}-of-{n}x{k}": {"tokens": tokens, "active": 8, "experts": experts, "n": n, "k": k}
        for weights, tokens, experts, n, k in [
            ("fp8", 300, 32, 4096, 7168),
            ("fp8", 3001, 32, 7168, 2048),
            ("fp8", 5000, 160, 1024, 6144),
            ("fp4", 777, 48, 7168, 3072),
            ("fp4", 6000, 96, 5120, 2304),
        ]
    },
}
