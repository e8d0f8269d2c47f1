"""The engine on the Pallas kernels, against a reference on every token. `pytest -n 8 -rP` shows the errors.

With no Hopper GPU, `--slow` runs the same tests on the XLA path, which is where the limits come from.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import log_softmax

from dsa_jax import LLM, SamplingParams, research
from dsa_jax.attention.paged import PagedAttention
from dsa_jax.distributed.mesh import ONE_DEVICE, make_mesh
from dsa_jax.layers.stack import Layers
from dsa_jax.model_loader import checkpoint
from dsa_jax.model_loader.loader import DEMO_FOLDER
from dsa_jax.presets import PRESETS
from pallas_kernels.dispatch import gpu_unsupported_reason
from pallas_kernels.grouped_matmul import sm90_fp4_streamed
from pallas_kernels.rows import Rows
from tests.gpu import replay

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
from measure_recall import full_questions, recall

ON_GPU = not gpu_unsupported_reason()
pytestmark = [] if ON_GPU else pytest.mark.slow

CONTEXT = 640
OPTIONS = {"max_running_requests": 4, "context_length": CONTEXT, "warmup": ON_GPU}

# Heads have their published sizes. The rest is the least that every kernel takes.
SMALL = {
    "vocab_size": 1024,
    "eos_token_id": 1,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "q_lora_rank": 256,
    "n_routed_experts": replay.EXPERTS,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "num_nextn_predict_layers": 1,
}
MLA = SMALL | {"num_hidden_layers": 4, "first_k_dense_replace": 1, "intermediate_size": 512}
GROUPS = {"n_group": replay.EXPERTS // replay.GROUP, "topk_group": 2}
V32 = PRESETS["DeepSeek-V3.2"] | MLA | GROUPS | {"index_topk": 128}
# Each repeat of the loop begins with a layer that reuses the selection from before it.
GLM = PRESETS["GLM-5-FP8"] | MLA | {"num_hidden_layers": 5, "index_topk": 128, "index_topk_pattern": "FSFSF"}
V4 = (PRESETS["DeepSeek-V4-Flash"] | SMALL) | {
    "num_hidden_layers": 5,
    "compress_ratios": [0, 4, 128, 4, 128, 0],
    "num_hash_layers": 1,
    "index_topk": 64,
    "o_groups": 2,
    "o_lora_rank": 256,
}
# Every block is a candidate, since rounding would change which are. test_v41_kernels.py drops some.
V41 = (PRESETS["DeepSeek-V4.1-Flash"] | SMALL) | {
    "num_hidden_layers": 7,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "index_topk": 64,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": CONTEXT // 8,
    "engram_layer_ids": [1],
    "engram_vocab_size": 1000,
    "engram_compressed_vocab_size": 900,
    "dspark_noise_token_id": 0,
    "o_groups": 2,
    "o_lora_rank": 256,
}
TWENTY_HEADS = (PRESETS["DeepSeek-V3.1"] | MLA | GROUPS) | {
    "num_attention_heads": 20,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}
# NVFP4, int4, int8 and FP8 in one model.
SCHEMES = {
    r".*\.experts\..*down_proj": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    r".*(gate|up)_proj": {"num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": False},
    r".*attn": {"num_bits": 8, "strategy": "channel"},
    r".*": {"type": "float", "num_bits": 8, "strategy": "channel"},
}
BY_MODULE = {pattern: {"targets": [f"re:{pattern}"], "weights": weights} for pattern, weights in SCHEMES.items()}
WEIGHT_ONLY = GLM | {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": BY_MODULE}}


def unquantised(raw):
    return {key: value for key, value in raw.items() if key not in ("quantization_config", "expert_dtype")}


class Errors(NamedTuple):
    """The worst token's. `replay` defines the first two, and the third is in nats."""

    logits: float
    selections: float
    logprobs: float
    shortfall: float = np.inf  # Not a token's, but the mean over a prompt or a reply. Rounding hides less in that.


class Case(NamedTuple):
    raw: dict
    kernels: set[str]
    limits: Errors
    drafts: int = 0
    chunk: int = 250  # So that chunks end inside pages and groups.


DENSE = {"sparse_attention", "rows", "routing", "few_rows_matmul", "grouped_matmul", "routed_matmul"}
SPARSE = DENSE | {"indexer", "topk"}
STREAMS = {"hyper_connections"}
# The limits are about twice the XLA path's errors. A wrong token's logits are off by more than 1.
CASES = {
    "v32-bfloat16": Case(unquantised(V32), SPARSE, Errors(0.08, 0.6, 0.16)),
    "v32-fp8": Case(V32, SPARSE | {"matmul"}, Errors(0.3, 2.3, 0.6)),
    "glm-bfloat16-drafts": Case(unquantised(GLM), SPARSE, Errors(0.04, 0.65, 0.08), drafts=2),
    "glm-fp8": Case(GLM, SPARSE | {"matmul"}, Errors(0.2, 1.8, 0.4)),
    "glm-weight-only": Case(WEIGHT_ONLY, SPARSE - {"routed_matmul"} | {"matmul"}, Errors(0.03, 0.6, 0.05)),
    "v4-bfloat16-drafts": Case(unquantised(V4), SPARSE | STREAMS, Errors(0.045, 0.55, 0.09), drafts=2),
    # Here FP4 experts take the grouped kernel above 256 tokens, so that these cases reach all three of theirs.
    "v4-fp4": Case(V4, SPARSE | STREAMS | {"matmul"}, Errors(0.24, 1.4, 0.42), chunk=318),
    # Its index keys and queries are FP4, which moves the worst token's selection as far as a fault would.
    "v41-fp4": Case(
        V41,
        DENSE | {"two_level_indexer", "topk", "hyper_connections", "host_rows"},
        Errors(0.24, 3.0, 0.42, shortfall=0.085),
        chunk=318,
    ),
    "mla-20-heads": Case(unquantised(TWENTY_HEADS), DENSE, Errors(0.08, 0, 0.16)),
}


def check_kernels(llm, wanted):
    """With no GPU, it checks what an H100 would choose."""
    steps = llm._engine.event_loop.runner.compiled_steps
    choices = steps.compiler.choices
    if not ON_GPU:
        choices = replay.choices_on_an_h100(steps)
    assert {choice.op for choice in choices if choice.backend == "gpu"} >= wanted
    # The kernel for rows leaves some layouts to XLA, such as rotary pairs that are not neighbours.
    assert [choice for choice in choices if choice.backend != "gpu" and choice.op in wanted - {"rows"}] == []


def generate(llm, drafts):
    """Three prompts share steps, and a fourth then finds two pages of the first in the prefix cache.

    Replies cross the ends of a page, of a C128 group and of the first window.
    """
    rng = np.random.default_rng(1)
    first, second, third, ending = (rng.integers(1, 1024, size).tolist() for size in (600, 245, 118, 70))
    prompts = [first, second, third, first[:530] + ending]
    bias = {replay.DRAFTED: 7.5} if drafts else None  # About half of the drafts are then accepted.
    params = [SamplingParams(max_tokens=24, seed=n, logprobs=0, ignore_eos=True, logit_bias=bias) for n in range(4)]
    completions = llm.generate(prompts[:3], params[:3]) + llm.generate(prompts[3:], params[3:])
    assert [completion.cached_tokens for completion in completions] == [0, 0, 0, 512]
    router = llm._engine.event_loop.router
    assert not drafts or 0 < router.accepted < drafts * router.checks
    return prompts, completions


def measure(case, folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps(case.raw))
    weights = replay.make_weights(case.raw, case.drafts > 0, monkeypatch)
    monkeypatch.setattr(checkpoint, "randomise", partial(replay.fill, weights=weights))
    monkeypatch.setattr(sm90_fp4_streamed, "MOST_ROWS", 32)
    computed = replay.record_steps(monkeypatch)
    options = OPTIONS | {"speculative_num_steps": case.drafts, "chunked_prefill_size": case.chunk}
    llm = LLM(folder, load_format="dummy", **options)
    assert llm._engine.event_loop.runner.compiled_steps.model.layers.loops[-1].repeats > 1
    prompts, completions = generate(llm, case.drafts)

    model = replay.abstract_model(case.raw, draft=False)
    replay.fill(model, make_mesh(ONE_DEVICE), weights)
    reference = replay.Reference(model, CONTEXT)
    errors = []
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = np.array(prompt + completion.token_ids[:-1], np.int32)
        cached = completion.cached_tokens
        rows = [computed[tuple(prompts[0])][position] for position in range(cached)]
        rows += [computed[tuple(prompt)][position] for position in range(cached, len(tokens))]
        errors.append(compare(reference, tokens, rows, completion, model.config.shared_indexers))

    check_kernels(llm, case.kernels)
    return Errors(*np.max(errors, axis=0).tolist())


def selections_of(rows):
    return {layer: np.stack([row.selections[layer] for row in rows]) for layer in rows[0].selections}


def compare(reference, tokens, rows, completion, shared):
    selections = selections_of(rows)
    logits, scores = reference(tokens, selections)
    assert scores.keys() == selections.keys()
    count = len(completion.token_ids)
    by_selection = np.zeros(len(tokens))
    shortfalls = [0.0]
    for layer, chosen in selections.items():
        by_selection = np.maximum(by_selection, replay.selection_errors(chosen, scores[layer]))
        shortfalls += map(np.mean, np.split(replay.shortfalls(chosen, scores[layer]), [1 - count]))
        if shared[layer]:
            assert np.array_equal(chosen, selections[layer - 1])
    by_logits = replay.logit_errors(np.stack([row.logits for row in rows]), logits)
    logprobs = log_softmax(logits[-count:], axis=1)[np.arange(count), completion.token_ids]
    by_logprob = np.abs(logprobs - completion.logprobs)
    print(
        f"{len(tokens)} tokens: logits are off by {np.median(by_logits):.4f} at the median and {by_logits.max():.4f} "
        f"at token {by_logits.argmax()}; selections by {by_selection.max():.3f} at token {by_selection.argmax()}; "
        f"log-probabilities by {by_logprob.max():.3f}"
    )
    return Errors(by_logits.max(), by_selection.max(), by_logprob.max(), max(shortfalls))


def exceeded(name, folder, monkeypatch):
    """The errors that are over their limits."""
    case = CASES[name]
    errors = measure(case, folder, monkeypatch)
    measured = list(zip(Errors._fields, errors, case.limits, strict=True))
    print(f"{name}:", ", ".join(f"{field} {error:.3f} of {limit}" for field, error, limit in measured))
    return [field for field, error, limit in measured if not error <= limit]


@pytest.mark.parametrize("name", CASES)
def test_every_token_matches_the_reference(name, tmp_path, monkeypatch):
    assert exceeded(name, tmp_path, monkeypatch) == []


def test_the_demo_keeps_its_recall(monkeypatch):
    """Its MTP block is trained, so most drafts are accepted unless that block's kernels are wrong."""
    replay.use_largest_buckets(monkeypatch)
    options = OPTIONS | {"max_running_requests": 8, "chunked_prefill_size": 512, "context_length": None}
    llm = LLM(max_total_tokens=8 * 5120, speculative_num_steps=1, **options)
    short = [research.recall_question(facts, seed) for facts in (2, 10, 100) for seed in range(4)]
    recalls = recall(llm, short), recall(llm, full_questions(DEMO_FOLDER, 12))
    router = llm._engine.event_loop.router
    print(f"recall {recalls[0]:.2f}, and {recalls[1]:.2f} at 4,096 tokens; {router.accepted} of {router.checks} drafts")
    check_kernels(llm, {"indexer", "topk", "sparse_attention"})
    assert min(recalls) >= 0.9
    assert router.accepted > 0.8 * router.checks


def one_wrong_token_in_decode(monkeypatch):
    start = PagedAttention.__init__

    def misread(self, batch, *arguments, **options):
        start(self, batch, *arguments, **options)
        if batch.decode:
            self.tokens ^= self.positions == 260  # In the second prompt's reply.

    monkeypatch.setattr(PagedAttention, "__init__", misread)


def first_layers_weights(monkeypatch):
    layer_at = Layers.layer_at
    monkeypatch.setattr(Layers, "layer_at", lambda self, loop, first, _: layer_at(self, loop, first, 0))


def short_window_in_decode(monkeypatch):
    window_source = PagedAttention._window_source

    def short(self, *arguments):
        source = window_source(self, *arguments)
        return replace(source, indices=source.indices.at[:, 0].set(-1)) if self.batch.decode else source

    monkeypatch.setattr(PagedAttention, "_window_source", short)


def unweighted_index_head(monkeypatch):
    select = PagedAttention.select

    def without_one(self, cache, q, weights, k):
        return select(self, cache, q, weights.at[:, 0].set(0), k)

    monkeypatch.setattr(PagedAttention, "select", without_one)


def wrong_query_scale_in_decode(monkeypatch):
    select = PagedAttention.select_two_level

    def with_one_doubled(self, cache, q, *arguments):
        doubled = Rows(q.array().at[..., :32].multiply(2), self.backend)
        return select(self, cache, doubled if self.batch.decode else q, *arguments)

    monkeypatch.setattr(PagedAttention, "select_two_level", with_one_doubled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plant", "shows_in"),
    [
        ("glm-fp8", one_wrong_token_in_decode, "logits"),
        ("v4-fp4", first_layers_weights, "logits"),
        ("v4-bfloat16-drafts", short_window_in_decode, "logits"),
        ("v32-bfloat16", unweighted_index_head, "selections"),
        ("v41-fp4", wrong_query_scale_in_decode, "shortfall"),
    ],
)
def test_a_planted_fault_is_caught(name, plant, shows_in, tmp_path, monkeypatch):
    plant(monkeypatch)
    assert shows_in in exceeded(name, tmp_path, monkeypatch)
