"""Runs the first layers of real models through `LLM`, with dummy bfloat16 weights and 64 experts, by the wall clock."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dsa_jax import LLM, SamplingParams
from dsa_jax.presets import PRESETS


class Slice(NamedTuple):
    model: str
    layers: int
    prompt: int


NEW_TOKENS = 128
CASES = {
    "v4-flash/128k": Slice("DeepSeek-V4-Flash", 8, 2**17),
    "v32/32k": Slice("DeepSeek-V3.2", 4, 2**15),
    "glm/32k": Slice("GLM-5", 4, 2**15),
    "v4-flash/1m": Slice("DeepSeek-V4-Flash", 8, 2**20 - NEW_TOKENS - 1),
}
HEADER = f"{'case':16}{'prefill s':>10}{'tokens/s':>10}{'decode ms':>11}{'tokens/s':>10}{'peak GiB':>10}"


def start(case: Slice, **options: Any) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[case.model]))
        overrides = {"num_hidden_layers": case.layers, "n_routed_experts": 64}
        options = {"max_running_requests": 1, "context_length": case.prompt + NEW_TOKENS + 1} | options
        return LLM(folder, load_format="dummy", dtype="bfloat16", hf_overrides=overrides, warmup=False, **options)


def random_prompt(length: int) -> list[int]:
    return np.random.default_rng(length).integers(0, 100_000, length).tolist()


def token_times(llm: LLM, prompt: list[int], count: int) -> np.ndarray:
    """Seconds from the call of `generate` to each new token."""
    engine, times = llm._engine, []

    def noting_times(prompts: Any, params: Any, emit: Any) -> Any:
        return type(engine).generations(engine, prompts, params, lambda d: (times.append(time.perf_counter()), emit(d)))

    engine.generations = noting_times
    began = time.perf_counter()
    llm.generate([prompt], SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
    del engine.generations
    return np.array(times) - began


def measure(llm: LLM, case: Slice) -> dict[str, float]:
    token_times(llm, random_prompt(8192), 4)  # Compiles a full chunk and a decode step.
    times = token_times(llm, random_prompt(case.prompt), NEW_TOKENS + 1)
    return {
        "prefill_s": times[0],
        "tokens_per_s": case.prompt / times[0],
        "ms": 1e3 * (times[-1] - times[0]) / NEW_TOKENS,
        "peak_bytes": jax.devices()[0].memory_stats()["peak_bytes_in_use"],
    }


def run(specs: dict[str, Slice], backend: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The peak is that of the process so far."""
    for name, case in specs.items():
        yield name, measure(start(case, kernel_backend=backend), case)


def describe(name: str, result: dict[str, Any]) -> str:
    seconds, rate, ms, peak = result.values()
    return f"{name:16}{seconds:10.2f}{rate:10.0f}{ms:11.2f}{1e3 / ms:10.0f}{peak / 2**30:10.1f}"
