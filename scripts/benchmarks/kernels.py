"""Times the kernel cases beside their peers."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import jax

from benchmarks import cases, peers, shapes
from dsa_jax.doctor.timing import kernel_times
from pallas_kernels.checks.case import Case

RUNS = 9
CASES = json.loads(Path(__file__).with_name("peer_times.json").read_text())
CASES |= {name: {"shape": shape} for name, shape in shapes.UNTUNED.items()}
# Other formats of weights, which have no peer.
CASES |= {
    f"experts/{weights}/{tokens}-tokens": {
        "shape": {"tokens": tokens, "active": 8, "experts": 256, "n": 4096, "k": 4096}
    }
    for weights in ("int8", "awq", "w4a16", "nvfp4")
    for tokens in (64, 8192)
}
CASES |= {f"matmul/fp8_32/{m}x5120x8192": {"shape": {"m": m, "n": 5120, "k": 8192}} for m in (64, 8192)}
# Measured: a large copy in bytes/s, and large bfloat16 and FP8 matmuls in FLOP/s.
LIMITS = {"H100": (3.03e12, 790e12, 1508e12), "H200": (4.27e12, 814e12, 1554e12)}
HEADER = f"{'case':36}{'us':>10}{'peer us':>10}{'ratio':>7}{'target':>7}{'peer':>9}{'of limit':>9}{'error':>9}"


def run(specs: dict[str, Any], backend: str) -> Iterator[tuple[str, dict[str, Any]]]:
    card = next((card for card in LIMITS if card in jax.devices()[0].device_kind), None)

    def prepare(name: str) -> tuple[Case, Any, float]:
        case = cases.build(name, specs[name]["shape"])
        call = partial(jax.jit(partial(case.function, backend=backend)), *case.args)
        return case, call, case.error(call())

    for some in batched(specs, 14 if jax.default_backend() == "gpu" else 1):  # A TPU may have only 16 GB.
        with ThreadPoolExecutor(len(some)) as pool:  # Compiling takes far longer than timing.
            prepared = list(pool.map(prepare, some))
        for name, (case, call, error) in zip(some, prepared, strict=True):
            kernels = kernel_times(call, RUNS)
            result: dict[str, Any] = {"us": sum(us for _, us in kernels), "error": error, "kernels": kernels[:8]}
            if card:
                result["floor_us"] = 1e6 * case.floor_seconds(*LIMITS[card])
            if "peer_us" in specs[name]:
                live, recorded = peers.live(name, specs[name]["shape"]), specs[name]["peer_us"].get(card)
                peer_us = sum(us for _, us in kernel_times(live, RUNS)) if live else recorded
                result |= {"peer_us": peer_us, "peer": "live" if live else "recorded", "target": specs[name]["must"]}
            yield name, result


def describe(name: str, result: dict[str, Any]) -> str:
    us, peer, floor = result["us"], result.get("peer_us"), result.get("floor_us")
    beside = f"{peer:10.1f}{us / peer:7.2f}{result['target']:7.2f}{result['peer']:>9}" if peer else " " * 33
    return f"{name:36}{us:10.1f}{beside}{f'{floor / us:.0%}' if floor else '':>9}{result['error']:9.1e}"
