"""DeepSeek-V4.1 in float32, against what mlx-vlm computed from the same checkpoint."""

from dataclasses import replace
from itertools import cycle

import jax
import numpy as np
import pytest

from dsa_jax import LLM, SamplingParams, research
from dsa_jax.config.options import Options
from dsa_jax.model_loader.loader import ModelLoader
from dsa_jax.worker.steps import Forward
from dsa_jax.worker.worker import Worker
from tests.spec_decode import test_dspark
from tests.spec_decode.test_speculation import assert_same, counted, drafting, oracle
from tests.support.marks import slow
from tests.support.reference_models import FIXTURES, expected, load_model, relative_error

TOLERANCE = 1e-4
FOLDER = FIXTURES / "v41"
WANTED = expected("v41")
PROMPT = WANTED["prompt"].tolist()
GREEDY = WANTED["greedy"].tolist()
SIZES = {"chunked_prefill_size": 63, "context_length": 2048, "max_total_tokens": 8192, "max_running_requests": 2}
CONTEXT_PARALLEL = {"tp_size": 2, "enable_dsa_prefill_context_parallel": True}


def start(folder=FOLDER, **options):
    return LLM(folder, **{"dtype": "float32", "warmup": False} | SIZES | options)


def greedy(count, **more):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, **more)


@pytest.fixture(scope="module")
def llm():
    """Its odd chunks cut pairs in two."""
    return start()


def test_logits(llm):
    assert relative_error(llm.logits(PROMPT), WANTED["logits"]) < TOLERANCE


def test_the_fixture_loops_over_both_sources():
    loops = ModelLoader(FOLDER, Options()).build().layers.loops
    assert [(loop.first, loop.repeats) for loop in loops if loop.repeats > 1] == [(2, 2), (5, 2)]


@pytest.mark.ci
def test_decode_equals_prefill(llm):
    for length in *range(1, 6), 16, 17, 128, 257:
        logits = llm.logits(PROMPT[:length])
        assert relative_error(logits, WANTED["logits"][:length]) < TOLERANCE, length
    with_scores = greedy(len(GREEDY), logprobs=0)
    (completion,) = llm.generate([PROMPT], with_scores)
    assert list(completion.token_ids) == GREEDY
    logits = llm.logits(PROMPT + GREEDY[:-1])[len(PROMPT) - 1 :]
    np.testing.assert_allclose(completion.logprobs, log_softmax_of(logits, GREEDY), atol=TOLERANCE)


@pytest.mark.ci
def test_a_prefix_hit_with_a_short_suffix_equals_a_cold_run(llm):
    llm.generate([PROMPT[:280] + [7]], greedy(1))
    llm.generate([PROMPT[::-1]], greedy(1))  # Takes the slot, and overwrites its windows and Engram's ids.
    for length in 257, 258, 261:
        (completion,) = llm.generate([PROMPT[:length]], greedy(1, logprobs=0))
        logits = WANTED["logits"][length - 1].astype(np.float64)
        assert completion.cached_tokens == 256
        assert completion.token_ids[0] == logits.argmax()
        assert completion.logprobs[0] == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=TOLERANCE)


@pytest.mark.slow
def test_selections(llm):
    found = {layer: np.sort(rows) for layer, rows in llm.selections(PROMPT).items()}
    chosen_by = {1: 1, 2: 1, 3: 1, 4: 4, 5: 5, 6: 6}
    np.testing.assert_equal(found, {layer: WANTED["selections"][source] for layer, source in chosen_by.items()})


@pytest.mark.ci
def test_one_block_fewer_fails_the_comparison():
    logits = start(hf_overrides={"candidate_topk_blocks": 5}).logits(PROMPT)
    assert relative_error(logits[:20], WANTED["logits"][:20]) < TOLERANCE  # These tokens have no more blocks.
    assert relative_error(logits, WANTED["logits"]) > 100 * TOLERANCE


def test_the_image_token_is_refused(llm):
    with pytest.raises(ValueError, match="an image"):
        llm.generate([[3, 95, 4]], greedy(1))


def log_softmax_of(logits, tokens):
    logits = logits.astype(np.float64)
    return logits[np.arange(len(logits)), tokens] - np.log(np.exp(logits).sum(1))


@pytest.mark.parametrize("mesh", [pytest.param({}, marks=pytest.mark.ci, id="one device"), slow(CONTEXT_PARALLEL)])
def test_a_long_prompt_skips_the_upper_layers_and_loses_nothing(llm, mesh, monkeypatch):
    """`logits` runs every layer on every token."""
    launched = []
    run = Worker._run
    monkeypatch.setattr(Worker, "_run", lambda *arguments: launched.append(arguments[1]) or run(*arguments))
    llm = start(**mesh) if mesh else llm
    llm.flush_cache()
    long = PROMPT + np.random.default_rng(0).integers(0, 95, 1300).tolist()
    short, first = llm.generate([PROMPT[:3], long], [greedy(40, logprobs=0), greedy(1, logprobs=0)])
    assert sum(isinstance(step, Forward) and step.layout.skips for step in launched) == 8
    logits = llm.logits(long)
    assert relative_error(logits[: len(PROMPT)], WANTED["logits"]) < TOLERANCE
    np.testing.assert_allclose(first.logprobs, log_softmax_of(logits[-1:], first.token_ids), atol=TOLERANCE)
    beside = llm.logits(PROMPT[:3] + short.token_ids[:-1])[2:]
    np.testing.assert_allclose(short.logprobs, log_softmax_of(beside, short.token_ids), atol=TOLERANCE)

    # The snapshot after 512 tokens has no upper windows. That after 1,024 has.
    for length, cached in (514, 0), (514, 512), (1026, 1024):
        (hit,) = llm.generate([long[:length]], greedy(1, logprobs=0))
        assert hit.cached_tokens == cached
        np.testing.assert_allclose(hit.logprobs, log_softmax_of(logits[[length - 1]], hit.token_ids), atol=TOLERANCE)


@pytest.mark.slow
def test_dp_attention_and_separate_ranks_read_one_table():
    llm = start(tp_size=2, dp_size=2, enable_dp_attention=True, chunked_prefill_size=128, max_running_requests=4)
    whole, short = llm.generate([PROMPT, PROMPT[:9]], [greedy(len(GREEDY)), greedy(1)])
    assert whole.token_ids == GREEDY and short.token_ids == [WANTED["logits"][8].argmax()]


@pytest.mark.slow
def test_research_runs_it_with_no_cache():
    logits = jax.jit(lambda model: research.forward(model, WANTED["prompt"]).logits)(load_model("v41"))
    assert relative_error(logits, WANTED["logits"]) < TOLERANCE


@pytest.mark.slow
def test_drafts_are_the_same_after_a_prompt_that_skipped(tmp_path):
    """A request that scores its prompt skips nothing."""
    long = np.random.default_rng(0).integers(0, 95, 1400).tolist()
    with test_dspark.watched(test_dspark.v41_with_drafter(tmp_path), **SIZES) as (llm, seen):
        assert llm._engine.limits.skipping_buckets
        skipped, whole = (
            llm.generate([long], greedy(2, seed=seed, prompt_logprobs=scores))[0]
            for seed, scores in [(1, None), (2, 0)]
        )
        assert skipped.token_ids == whole.token_ids
        assert relative_error(*(test_dspark.block(seen, seed, 1, 5) for seed in (1, 2))) < TOLERANCE


@pytest.mark.slow
def test_drafts_preemptions_and_skipping_together_change_no_reply(llm, tmp_path):
    """Eight pages hold the three prompts, but not their replies. The long one makes way, and is computed again."""
    rng = np.random.default_rng(1)
    prompts = [rng.integers(0, 95, length).tolist() for length in (230, 235, 1520)]
    sampled = SamplingParams(max_tokens=90, min_tokens=90, seed=3, logprobs=0)
    params = [replace(sampled, repetition_penalty=1.3, prompt_logprobs=0), greedy(90, logprobs=0), sampled]
    wanted = llm.generate(prompts, [replace(one, prompt_logprobs=0) for one in params])  # So nothing is skipped.
    sizes = SIZES | {"max_total_tokens": 2048, "max_running_requests": 3, "chunked_prefill_size": 255}
    with test_dspark.watched(test_dspark.v41_with_drafter(tmp_path), **sizes) as (tight, _):
        assert tight._engine.limits.skipping_buckets
        drafter = oracle(prompts, [one.token_ids for one in wanted], cycle([0, 0, 1, 0, 5, 0, 2]))
        with drafting(tight, drafter), counted(tight) as counts:
            found = tight.generate(prompts, params)
    assert counts["accepted"] and tight._engine.event_loop.router.schedulers[0].preemptions
    assert_same(found, wanted)
    np.testing.assert_allclose(found[0].prompt_logprobs[1:], wanted[0].prompt_logprobs[1:], atol=TOLERANCE)
