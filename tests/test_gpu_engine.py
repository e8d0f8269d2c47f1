"""Checkpoints written by transformers with the real head sizes, on the Pallas kernels. Needs Hopper and torch."""

import logging
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from dsa_jax import LLM, SamplingParams
from pallas_kernels.dispatch import device_obstacle

pytestmark = pytest.mark.skipif(bool(device_obstacle()) or not find_spec("torch"), reason="needs Hopper and torch")
families = pytest.mark.parametrize("family", ["v32", "glm", "v4"])
OPTIONS = {"warmup": False, "max_running_requests": 2, "context_length": 1024, "chunked_prefill_size": 250}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("real-heads"), Path(__file__).parents[1] / "scripts" / "make_fixtures.py"
    subprocess.run([sys.executable, script, "--real-heads", folder], check=True)
    return folder


def errors(found, expected):
    """For each token."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@families
def test_float32_matches_transformers(checkpoints, family):
    expected = np.load(checkpoints / family / "expected.npz")
    llm = LLM(checkpoints / family, dtype="float32", **OPTIONS)
    error = errors(llm.logits(expected["prompt"].tolist()), expected["logits"]).max()
    print(f"{family}: largest float32 error {error:.1e}")
    assert error < 1e-4


@families
@pytest.mark.parametrize("cache", ["bfloat16", "fp8_e4m3"])
def test_kernels_give_the_xla_results_within_rounding(checkpoints, family, cache, caplog):
    """Every key is selected here, since one changed selection would swamp rounding in a random model."""
    prompt = np.load(checkpoints / family / "expected.npz")["prompt"].tolist()
    options = OPTIONS | {"hf_overrides": {"index_topk": 768}}
    exact = LLM(checkpoints / family, dtype="float32", **options).logits(prompt)
    options |= {"dtype": "bfloat16", "kv_cache_dtype": cache}
    xla = LLM(checkpoints / family, kernel_backend="xla", **options).logits(prompt)
    caplog.clear()
    with caplog.at_level(logging.INFO, "dsa_jax"):
        llm = LLM(checkpoints / family, **options)
    assert caplog.text.count("uses the gpu back end") == 4 + (family == "v4") and "xla back end" not in caplog.text
    gpu = llm.logits(prompt)

    rounding, apart, off = (np.median(errors(*pair)) for pair in [(xla, exact), (gpu, xla), (gpu, exact)])
    print(f"{family}, {cache}: XLA to float32 {rounding:.1e}, Pallas to float32 {off:.1e}, Pallas to XLA {apart:.1e}")
    assert apart < 1.5 * rounding and off < 1.25 * rounding

    # Decode steps have kernels of their own, and must agree with a prefill of the same tokens.
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=0, ignore_eos=True)
    for start, done in zip([prompt, prompt[:130]], llm.generate([prompt, prompt[:130]], params), strict=True):
        logits = llm.logits(start + done.token_ids)[len(start) - 1 : -1].astype(np.float64)
        logprobs = logits[np.arange(40), done.token_ids] - np.log(np.exp(logits).sum(1))
        assert np.median(np.abs(logprobs - done.logprobs)) < 2 * rounding * logits.std()


@families
def test_kernels_select_what_xla_selects(checkpoints, family):
    """In the first layer that selects, where no earlier selection has changed the inputs."""
    prompt = np.load(checkpoints / family / "expected.npz")["prompt"].tolist()
    found = [
        LLM(checkpoints / family, dtype="bfloat16", kernel_backend=backend, **OPTIONS).selections(prompt)
        for backend in ("gpu", "xla")
    ]
    gpu, xla = (selections[min(selections)][600:] for selections in found)
    overlap = np.mean([len(np.intersect1d(a, b)) / len(a) for a, b in zip(gpu, xla, strict=True)])
    print(f"{family}: {overlap:.2%} of selections agree")
    assert overlap > 0.98
