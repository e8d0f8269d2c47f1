"""Splits the card's time by part of the model, and gives each part's floor."""

import math
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax
from flax import nnx

from benchmarks.kernels import LIMITS
from dsa_jax.config.deepseek_v41 import V41Config
from dsa_jax.config.model import MoeConfig
from dsa_jax.engine.engine import Engine
from dsa_jax.layers.linear import GroupedLinear, Linear
from dsa_jax.layers.matrix import Matrix
from dsa_jax.models import Model

OTHER = "routing, sampling and XLA's fusions"
PARTS = {  # By kernel name. The first that matches counts.
    "experts": "routed_matmul|grouped_|^expert_",
    "hyper-connections": "hyper_connection",
    "dense matmuls": "matmul|gemm|nvjet|cutlass|xmma",
    "attention": "sparse_attention|unpack_entries",
    "recurrence": "^kda_",
    "indexer logits": "index_logits|gather_pages|two_level_scores|expand_keys",
    "top-k": "top_k|order_blocks",
    "Engram's rows": "host_rows",
    "norms, RoPE, rounding, cache writes": "^rows_",
    OTHER: "",
}


def profiles() -> bool:
    """A TPU is timed only by the wall clock."""
    return jax.default_backend() == "gpu"


class Profile:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def start(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._engine.start_profile(self._folder.name, host_events=False)

    def stop(self, layers: int | None = None) -> dict[str, float]:
        """Milliseconds by part: in all, or for one step of `layers` layers. Kernels that overlap share the time."""
        self._engine.stop_profile()
        with self._folder as folder:
            data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        lines = (line for plane in data.planes if "GPU" in plane.name for line in plane.lines)
        kernels = sorted(
            (event.start_ns, event.end_ns, event.name)
            for line in lines
            if line.name.startswith("Stream")
            for event in line.events
            if not event.name.startswith(("MemcpyH2D", "MemcpyD2H"))
        )
        steps = 1
        if layers:  # Whole steps, counted by their attention kernels, of which each layer has one.
            marks = [i for i, kernel in enumerate(kernels) if "sparse_attention" in kernel[2]]
            steps = (len(marks) - 1) // layers
            kernels = kernels[marks[0] : marks[steps * layers]]
        edges = sorted(
            (time, change, _part(name)) for *span, name in kernels for time, change in zip(span, (1, -1), strict=True)
        )
        parts, running, before = Counter(), Counter(), 0.0
        for time, change, part in edges:
            for name, count in (+running).items():
                parts[name] += (time - before) * count / running.total() / 1e6 / steps
            running[part], before = running[part] + change, time
        return dict(parts.most_common())


def _part(kernel: str) -> str:
    return next(part for part, names in PARTS.items() if re.search(names, kernel))


def limits() -> tuple[float, float, float] | None:
    return next((limits for name, limits in LIMITS.items() if name in jax.devices()[0].device_kind), None)


def chosen_experts(moe: MoeConfig, tokens: int) -> float:
    """Were routing uniform."""
    return moe.experts * (1 - (1 - moe.active / moe.experts) ** tokens)


def matrix_costs(
    model: Model, tokens: int, requests: int, experts: float, layers: int | None = None
) -> tuple[Counter, Counter]:
    """By part: bytes, and seconds of arithmetic. With `layers`, only that many run."""
    config = model.config
    _, bf16, fp8 = limits()
    read, work = Counter(), Counter()
    for path, matrix in nnx.iter_modules(model):
        if layers is not None and path[:1] == ("layers",) and path[1:] and int(path[1]) >= layers:
            continue
        if isinstance(matrix, Matrix):
            size = sum(x.nbytes for x in jax.tree.leaves(nnx.state(matrix)))
            values = matrix.layers * math.prod(matrix.shape)
            rate = fp8 if matrix.rounds_inputs and not isinstance(matrix, GroupedLinear) else bf16
            part, rows = "hyper-connections" if "mix" in path else "dense matmuls", tokens
            if not isinstance(matrix, Linear):
                chosen = chosen_experts(config.dspark.moe, tokens - 1) if path[0] == "draft" else experts
                part, size = "experts", size * chosen / matrix.shape[0]
                rows = tokens * config.moe.active / matrix.shape[0]
            elif path[0] == "head":
                # XLA makes one row's product with the head a fusion.
                part, rows = OTHER if requests == 1 and not hasattr(model, "draft") else part, requests
            read[part] += size
            work[part] += 2 * rows * values / rate
    return read, work


def floors(model: Model, tokens: int, requests: int, context: int, experts: float) -> dict[str, float]:
    """For one step of V4, in milliseconds: the larger of a part's bytes and its arithmetic, at the card's limits."""
    config = model.config
    if isinstance(config, V41Config):
        return v41_floors(model, tokens, requests, context, experts, config.num_layers)
    bandwidth, bf16, fp8 = limits()
    read, work = matrix_costs(model, tokens, requests, experts)
    for ratio in config.ratios:
        rows = config.window + (min(config.indexer.top_k, context // 4) if ratio == 4 else ratio and context // ratio)
        read["attention"] += requests * rows * 584 + 4 * tokens * config.heads * config.head_dim
        work["attention"] += 4 * tokens * config.heads * rows * config.head_dim / bf16
        read["hyper-connections"] += 2 * 2 * tokens * config.streams * config.hidden_size
        if ratio == 4:
            read["indexer logits"] += requests * context // 4 * 132
            work["indexer logits"] += 2 * tokens * config.indexer.heads * config.indexer.dim * context / 4 / fp8
            read["top-k"] += tokens * context
    return {part: 1e3 * max(read[part] / bandwidth, work[part]) for part in read}


def v41_floors(model: Model, tokens: int, requests: int, context: int, experts: float, layers: int) -> dict[str, float]:
    """For one step of V4.1's first `layers`."""
    config = model.config
    indexer = config.indexer
    bandwidth, bf16, fp8 = limits()
    read, work = matrix_costs(model, tokens, requests, experts, layers)
    for layer, ratio in enumerate(config.ratios[:layers]):
        entries = ratio and context // ratio
        selected = min(indexer.top_k, entries)
        read["attention"] += requests * (config.window * 528 + selected * 288)
        read["attention"] += 4 * tokens * config.heads * config.head_dim
        work["attention"] += 4 * tokens * config.heads * (config.window + selected) * config.head_dim / bf16
        read["hyper-connections"] += 2 * 2 * tokens * config.streams * config.hidden_size
        if not ratio or config.shared_indexers[layer]:
            continue
        if config.blocks_at(layer) and layer != config.candidate_layer:
            entries = min(entries, config.blocks.size * config.blocks.kept)
        read["indexer logits"] += requests * entries * 68
        work["indexer logits"] += 2 * tokens * indexer.heads * indexer.dim * entries / fp8
        read["top-k"] += 4 * tokens * entries
    return {part: 1e3 * max(read[part] / bandwidth, work[part]) for part in read}
