"""DSpark's drafts against mlx-vlm's, which scripts/make_dspark_fixtures.py kept. Wrong drafts would change no reply."""

import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from checkpoints_convert import convert
from dsa_jax import LLM, SamplingParams
from dsa_jax.config.options import Options
from dsa_jax.config.parser import parse_config
from dsa_jax.engine.engine import Engine
from dsa_jax.model_loader.loader import ModelLoader
from dsa_jax.presets import PRESETS
from dsa_jax.sampling import sampler
from dsa_jax.server.settings import Role
from dsa_jax.spec_decode import dspark
from dsa_jax.worker.compiled_steps import CompiledSteps
from tests.disaggregation.test_servers import Client
from tests.spec_decode.test_speculation import counted, drafting, oracle
from tests.support import raw_checkpoints as raw
from tests.support.loopback import serving
from tests.support.marks import slow
from tests.support.reference_models import FIXTURES, expected, load_model, relative_error, weights_of

V4 = "v4-dspark"
V41 = "v41-dspark"
SIZES = {"dtype": "float32", "max_total_tokens": 1024, "max_running_requests": 2, "chunked_prefill_size": 56}
REPLY = 20
GREEDY = SamplingParams(max_tokens=REPLY, temperature=0, ignore_eos=True)


@contextmanager
def watching(drafts):
    """Yields a dict that fills with each draft's logits, by seed, tokens generated and place."""
    seen = {}
    places = cycle(range(drafts))
    guess = dspark.guess

    def keep(place, logits, seeds, steps):
        for row, (_, seed), step in zip(np.array(logits), seeds.tolist(), steps.tolist(), strict=True):
            if seed:
                seen[seed, step - place, place] = row

    def watched_guess(logits, settings, seeds, steps):
        jax.debug.callback(partial(keep, next(places)), logits, seeds, steps)
        return guess(logits, settings, seeds, steps)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dspark, "guess", watched_guess)
        patch.setattr(CompiledSteps, "use_executable_cache", lambda _: None)  # It would hold the real program.
        yield seen


def block(seen, seed, generated, drafts):
    jax.effects_barrier()
    return np.stack([seen[seed, generated, place] for place in range(drafts)])


@contextmanager
def watched(folder, drafts=5, **options):
    with watching(drafts) as seen:
        llm = LLM(folder, speculative_num_steps=drafts, **SIZES | options)
        compiled_steps = llm._engine.event_loop.runner.compiled_steps
        for name in "decodes", "prefills", "samplers":
            del getattr(compiled_steps, name)[:-1]
        yield llm, seen


def check_drafts(llm, seen, family, skips):
    """Runs each text of the fixture from `skips` tokens into its reply, and accepts 0, 1, 2 and so on of the drafts."""
    wanted = expected(family)
    drafts = llm._engine.limits.speculative_tokens
    texts = [wanted[f"{name}.text"].tolist() for name in skips]
    prompts = [text[: skip - REPLY] for text, skip in zip(texts, skips.values(), strict=True)]
    answers = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
    params = [replace(GREEDY, max_tokens=len(answer), seed=seed) for seed, answer in enumerate(answers, 1)]
    right = oracle(prompts, answers, (n % (drafts + 1) for n in count()))
    made = {}

    def recording(request, position, own):
        made[request.seed, position + 1 - request.prompt_length] = own
        return right(request, position, own)

    seen.clear()
    with drafting(llm, recording):
        outputs = llm.generate(prompts, params)
    assert [output.token_ids for output in outputs] == answers
    for seed, (name, skip) in enumerate(skips.items(), 1):
        steps = [generated for own_seed, generated in made if own_seed == seed and generated < REPLY - skip]
        assert len(steps) > 1
        for generated in steps:
            logits = wanted[f"{name}.logits"][skip + generated - 1, :drafts]
            assert relative_error(block(seen, seed, generated, drafts), logits) < 1e-4
            assert made[seed, generated] == logits.argmax(1).tolist()
    return [output.cached_tokens for output in outputs]


def check_cold_and_after_hits(llm, seen, family):
    llm.flush_cache()
    assert check_drafts(llm, seen, family, {"long": 0, "short": 0}) == [0, 0]
    assert check_drafts(llm, seen, family, {"long": 8}) == [256]  # The page filled in the middle of a check.
    llm.flush_cache()
    assert check_drafts(llm, seen, family, {"long": 9}) == [0]
    assert check_drafts(llm, seen, family, {"long": 7}) == [256]  # And this one in the middle of a chunk.


def check_that_drafts_share_the_models_noise(llm):
    """At this temperature both pick from all tokens alike, so nothing else makes them agree."""
    with counted(llm) as counts:
        (output,) = llm.generate([[3, 4]], replace(GREEDY, max_tokens=25, temperature=1e6, seed=5))
    assert counts == {"checks": 4, "accepted": 20} and len(set(output.token_ids)) > 10


def test_its_logits_whatever_is_accepted_and_after_a_hit():
    with watched(FIXTURES / V4) as (llm, seen):
        assert llm._engine.event_loop.runner.compiled_steps.model.layers.loops[0].repeats == 4
        check_cold_and_after_hits(llm, seen, V4)
        check_that_drafts_share_the_models_noise(llm)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}, marks=pytest.mark.ci),
        slow({"tp_size": 2, "enable_dsa_prefill_context_parallel": True, "drafts": 2}),
    ],
    ids=str,
)
def test_its_logits_on_a_mesh_and_with_fewer_drafts_than_a_block(options):
    with watched(FIXTURES / V4, **options) as (llm, seen):
        check_cold_and_after_hits(llm, seen, V4)


@pytest.mark.ci
@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"temperature": 0}], ids=str)
def test_a_guess_is_the_samplers_draw_or_else_the_likeliest_token(filters):
    rows = 400
    values = {"temperature": 0.8, "top_p": 1, "repetition_penalty": 1} | filters
    settings = sampler.Settings(*(jnp.full(rows, float(values.get(name, 0))) for name in sampler.Settings._fields))
    logits = np.random.default_rng(0).normal(size=(rows, 12)).astype("f4")
    randomness = np.arange(2 * rows, dtype="u4").reshape(rows, 2), np.arange(rows)
    guessed = np.asarray(jax.jit(dspark.guess)(logits, settings, *randomness))
    sampled = np.asarray(jax.jit(sampler.sample)(logits, settings, *randomness))
    everything = settings._replace(top_k=0 * settings.top_k, top_p=jnp.ones(rows), min_p=0 * settings.min_p)
    unfiltered = np.asarray(jax.jit(sampler.sample)(logits, everything, *randomness))
    np.testing.assert_array_equal(guessed, np.where(sampled == unfiltered, sampled, logits.argmax(1)))


def v41_with_drafter(folder):
    shutil.copy(FIXTURES / "v41/tokenizer.json", folder)
    shutil.copy(FIXTURES / V41 / "config.json", folder)
    shutil.copy(FIXTURES / "v41/model.safetensors", folder / "model-00001-of-00002.safetensors")
    shutil.copy(FIXTURES / V41 / "mtp.safetensors", folder / "model-00002-of-00002.safetensors")
    return folder


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.ci), slow({"tp_size": 2, "drafts": 3})], ids=str
)
def test_v41s_logits(tmp_path, options):
    """Engram and pairs of tokens must also recover from rejected drafts."""
    with watched(v41_with_drafter(tmp_path), **options) as (llm, seen):
        check_cold_and_after_hits(llm, seen, V41)


@pytest.mark.slow
@pytest.mark.parametrize("family", [V4, V41])
def test_a_decode_server_drafts_from_the_context_that_it_fetched(family, tmp_path):
    """V4.1's also needs Engram's last ids, and the first token of a pair."""
    folder = v41_with_drafter(tmp_path) if family == V41 else FIXTURES / family
    options = Options(**SIZES | {"max_running_requests": 1}, speculative_num_steps=5, warmup=False)
    wanted = expected(family)
    text = wanted["long.text"].tolist()
    with ExitStack() as stack:
        seen = stack.enter_context(watching(5))

        def start(role):
            engine = Engine(folder, options, transfers=True)
            stack.callback(engine.event_loop.close)
            return stack.enter_context(serving(SimpleNamespace(_engine=engine), role=role)).http

        decode = start(Role("decode", [str(start(Role("prefill", (), 300)).base_url)], 300))
        for seed, skip in enumerate([0, 1], 1):  # An odd and an even length.
            body = {"prompt": text[: skip - REPLY], "max_tokens": REPLY - skip, "temperature": 0, "seed": seed}
            reply = decode.post("/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True}).json()
            assert reply["choices"][0]["token_ids"] == text[skip - REPLY :]
            steps = [n for n in range(1, REPLY - skip) if (seed, n, 0) in seen]
            assert len(steps) > 3
            for n in steps:
                assert relative_error(block(seen, seed, n, 5), wanted["long.logits"][skip + n - 1]) < 1e-4
        assert Client(decode)["local_prefills_total"] == 0


@pytest.mark.ci
def test_the_converter_keeps_the_drafter_unless_it_cuts_the_model(tmp_path):
    convert(FIXTURES / V4, tmp_path / "whole")
    raw.assert_same_bits(weights_of(load_model(tmp_path / "whole", draft=True)), weights_of(load_model(V4, draft=True)))
    convert(FIXTURES / V4, tmp_path / "cut", layers=2)
    assert len(ModelLoader(tmp_path / "cut", Options()).build().layers) == 2
    with pytest.raises(ValueError, match="has none; use speculative_num_steps=0"):
        ModelLoader(tmp_path / "cut", Options(speculative_num_steps=5)).build()


@pytest.mark.parametrize(
    ("tensors", "config", "why"),
    [
        ({"mtp.1.attn.wkv.weight": None}, {}, r"mtp\.1\.attn\.wkv\.weight.* missing"),
        ({"mtp.3.attn_norm.weight": np.ones(24, "f4")}, {}, r"mtp\.3\.attn_norm\.weight.* unexpected"),
        ({}, {"dspark_markov_rank": 8}, r"markov_w\d\.weight.* has shape \[48, 6\]"),
        ({}, {"dspark_noise_token_id": 48}, "dspark_noise_token_id=48 must be below vocab_size=48"),
        ({}, {"dspark_target_layer_ids": []}, "dspark_target_layer_ids"),
        ({}, {"dspark_block_size": None}, "calls for an MTP block, .* has a DSpark drafter"),
    ],
)
def test_a_drafter_that_does_not_fit_its_config_is_refused(tmp_path, tensors, config, why):
    with pytest.raises(ValueError, match=why):
        ModelLoader(raw.write(tmp_path, V4, tensors, **config), Options(speculative_num_steps=5)).build()


@pytest.mark.parametrize(("layers", "taps"), [(43, (41, 42, 43)), (4, (2, 3, 4)), (1, (0, 0, 1))])
def test_a_model_that_is_cut_short_is_tapped_at_its_end(layers, taps):
    assert parse_config(PRESETS["DeepSeek-V4-Flash-0731"], {"num_hidden_layers": layers}).dspark.taps == taps
