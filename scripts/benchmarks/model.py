"""One rank's share of V4-Flash on four cards: all 43 layers, 64 experts, and dummy weights in the real formats."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import parts, runs
from dsa_jax import LLM
from dsa_jax.layers.moe import Router

LONG, SHORT, REQUESTS, CHUNK, STEPS = 2**17, 2**15, 64, 8192, 128
CASES = {"prefill/128k": (1, LONG), "decode/b1-128k": (1, LONG), "decode/b64-32k": (REQUESTS, SHORT)}
HEADER = "Each case, then the card's milliseconds by part, beside the part's floor"


def start(**options: Any) -> LLM:
    sizes = {"context_length": LONG + 1024, "max_total_tokens": REQUESTS * (SHORT + 512)}
    return runs.start("DeepSeek-V4-Flash", **sizes | options, max_running_requests=REQUESTS, chunked_prefill_size=CHUNK)


def network(llm: LLM) -> Any:
    device = llm._engine.driver.runner.device
    return device.catalogue.weights.rebuild(device.arrays["weights"])


def prefill(llm: LLM, length: int) -> dict[str, Any]:
    seconds, profile = runs.token_times(llm, [runs.random_prompt(length)], 1).item(), parts.Profile()
    profile.start()
    runs.token_times(llm, [runs.random_prompt(length)], 1)
    times, chunks = profile.stop(whole=True), length // CHUNK
    floors = parts.floors(network(llm), CHUNK, 1, length // 2, runs.EXPERTS)
    by_part = {part: ms / chunks for part, ms in times.items()}
    return {
        "tokens_per_s": length / seconds,
        "idle": 1 - sum(times.values()) / 1e3 / seconds,
        **_split(by_part, floors),
    }


def decode(llm: LLM, requests: int, length: int) -> dict[str, Any]:
    """The timed steps come first, and the profiled ones after them. The profiler slows the host, but not the card."""
    device, profile = llm._engine.driver.runner.device, parts.Profile()
    full = next(key for key in device.catalogue.decodes if key.requests >= requests)
    launches, found = [], {}

    def on_token(prompt: int, count: int) -> None:
        if prompt == requests - 1 and count == STEPS + 8:
            profile.start()
        elif prompt == requests - 1 and count == STEPS + 16:
            found.update(profile.stop(), launch=next(x for x in reversed(launches) if x.key == full))

    # The first request decodes all the while that the others prefill.
    count = (requests - 1) * (length // CHUNK) + requests // 8 + STEPS + 32
    prompts = [runs.random_prompt(length, seed) for seed in range(requests)]
    with ThreadPoolExecutor(1) as thread, mock.patch.object(device, "announce", launches.append):
        watched = thread.submit(_with_choices, device.catalogue, full) if requests > 1 else None
        times = runs.token_times(llm, prompts, count, on_token)
    launch, ms, experts = found.pop("launch"), runs.step_ms(times, STEPS), llm._engine.config.moe.active
    if watched:
        *_, chosen = device.run(launch._replace(key=watched.result()))
        experts = float(np.mean([len(np.unique(ids)) for layer, ids in chosen.items() if layer < 0]))
    floors = parts.floors(network(llm), requests, requests, length, experts)
    return {"ms": ms, "idle": 1 - sum(found.values()) / ms, "distinct_experts": experts, **_split(found, floors)}


def _with_choices(catalogue: Any, layout: Any) -> Any:
    """Compiles the step that also returns its selections, with the routers' choices among them."""
    route, key = Router.__call__, replace(layout, selections=True)

    def noting(router: Router, x: Any, state: Any) -> Any:
        chosen, weights = route(router, x, state)
        state.selections[-1 - len(state.selections)] = chosen
        return chosen, weights

    with mock.patch.object(Router, "__call__", noting):
        catalogue.compiled(key)
    return key


def _split(times: dict[str, float], floors: dict[str, float]) -> dict[str, Any]:
    return {"parts": {part: {"ms": ms, "floor_ms": floors.get(part)} for part, ms in times.items()}}


def run(specs: dict[str, tuple[int, int]], backend: str) -> Iterator[tuple[str, dict[str, Any]]]:
    llm = start(kernel_backend=backend)
    # A program's first launch builds its CUDA graph.
    runs.token_times(llm, [runs.random_prompt(CHUNK)], 4)
    runs.token_times(llm, [runs.random_prompt(16, seed) for seed in range(REQUESTS)], 4)
    for name, (requests, length) in specs.items():
        result = prefill(llm, length) if name.startswith("prefill") else decode(llm, requests, length)
        yield name, result | {"peak_bytes": jax.devices()[0].memory_stats()["peak_bytes_in_use"]}


def describe(name: str, result: dict[str, Any]) -> str:
    if "ms" in result:
        lines = [f"{name}: {result['ms']:.2f} ms a step, {result['distinct_experts']:.1f} experts a layer"]
    else:
        lines = [f"{name}: {result['tokens_per_s']:,.0f} tokens/s; parts are for the mean chunk"]
    lines[0] += f"; the card is idle {result['idle']:.1%} of the time"
    for part, times in result["parts"].items():
        lines.append(f"  {part:38}{times['ms']:9.2f}" + (f"{times['floor_ms']:9.2f}" if times["floor_ms"] else ""))
    return "\n".join(lines)
