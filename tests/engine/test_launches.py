"""What makes a GPU's launches and starts cheap, run here on the CPU."""

import logging

import numpy as np
import pytest
from reference_models import FIXTURES, expected, relative_error

from dsa_jax import LLM, SamplingParams
from dsa_jax.engine import steady
from dsa_jax.engine.catalogue import Catalogue

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
SMALL = {"dtype": "float32", "max_running_requests": 2, "chunked_prefill_size": 2, "context_length": 256}


def start(**options):
    return LLM(FIXTURES / "v32", hf_overrides={"num_hidden_layers": 1}, **SMALL | options)


@pytest.mark.parametrize("mesh", [{}, pytest.param({"dp_size": 2, "tp_size": 2}, marks=pytest.mark.slow)])
def test_steady_buffers_stay_in_place_and_change_no_result(mesh, monkeypatch):
    prompts = [expected("v32")["prompt"][:length].tolist() for length in (5, 1, 8)]
    plain = start(**mesh)
    monkeypatch.setattr(steady, "wanted", lambda mesh: True)
    llm, run, places = start(**mesh), steady.Buffers.run, []

    def noting_places(buffers, program, arguments, transient):
        results = run(buffers, program, arguments, transient)
        if transient:
            arrays = buffers._kept[program][0], *results[steady.RECYCLED]
            places.append((program, *(x.addressable_data(0).unsafe_buffer_pointer() for x in arrays)))
        return results

    monkeypatch.setattr(steady.Buffers, "run", noting_places)
    assert llm.generate(prompts[1:2], GREEDY) == plain.generate(prompts[1:2], GREEDY)
    assert len(places) == 12 and len(set(places)) == 1
    assert llm.generate(prompts, GREEDY) == plain.generate(prompts, GREEDY)
    assert relative_error(llm.logits(prompts[0]), np.asarray(plain.logits(prompts[0]))) < 1e-6  # It ends on one token.


def test_an_archived_trunk_is_not_traced_again_unless_it_differs_or_is_damaged(tmp_path, caplog):
    def archived(**options):
        llm = start(context_length=512, **options)  # No other test has put this one in JAX's cache.
        catalogue: Catalogue = llm._engine.driver.runner.catalogue
        catalogue.use_archive()
        catalogue.compiler.archive.folder = tmp_path
        (out,) = llm.generate([[1, 2]], SamplingParams(max_tokens=1, temperature=0, logprobs=True))
        return out, catalogue.prefills[0] in catalogue.compiler._traced

    first, traced = archived()
    assert traced and archived() == (first, False)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    with caplog.at_level(logging.WARNING):
        assert archived() == (first, True)
    assert "compiled again" in caplog.text and archived() == (first, False)
    assert archived(dtype="bfloat16")[1]
