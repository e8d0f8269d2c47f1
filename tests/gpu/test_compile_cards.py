"""A decode and a prefill step of each sparse family, at its published widths, compiled for GPUs that we do not have.

A process can compile for only one kind of card, so `scripts/compile-kernels` runs this once for each `CARD`.
"""

import json
import os

import pytest

from dsa_jax.config.options import Options
from dsa_jax.config.parser import parse_config
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.model_loader.loader import ModelLoader
from dsa_jax.presets import PRESETS
from dsa_jax.scheduler.config import SchedulerConfig
from dsa_jax.worker.compiled_steps import CompiledSteps
from pallas_kernels import dispatch
from pallas_kernels.gpus import GPUS, lowering_for
from tests.support.gpu_compiler import cards, compile_lowered, needs_cuda_plugin

pytestmark = [needs_cuda_plugin, pytest.mark.slow]

CARD = os.environ.get("CARD", "a100")
LIMITS = SchedulerConfig(page_size=256, pages=256, slots=8, chunk=2048, context=32768)
ONE_EXPERT_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
V41_LAYERS = {
    "num_hidden_layers": 2,
    "compress_ratios": [1, 1],
    "kv_source_layer_ids": [0],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 0,
    "engram_layer_ids": [0],
}
SPARSE = {"indexer", "topk", "sparse_attention"}
# The fewest layers that have every sparse op of the family, and those ops.
FAMILIES = {
    "DeepSeek-V3.2": (ONE_EXPERT_LAYER, SPARSE),
    "DeepSeek-V4-Flash": ({"num_hidden_layers": 1, "compress_ratios": [4], "num_hash_layers": 0}, SPARSE),
    "DeepSeek-V4.1-Flash": (V41_LAYERS, {"two_level_indexer", "topk", "sparse_attention", "host_rows"}),
    "GLM-5.2": (ONE_EXPERT_LAYER, SPARSE),
    "GLM-5.3-Flash": (
        {"num_hidden_layers": 2, "first_k_dense_replace": 0, "layer_types": ["linear_attention", "full_attention"]},
        SPARSE | {"kda_step"},
    ),
}


def test_every_sparse_family_is_listed():
    sparse = {raw["model_type"] for raw in PRESETS.values() if parse_config(raw).indexer}
    assert {PRESETS[name]["model_type"] for name in FAMILIES} == sparse


@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("card", [CARD])
def test_a_step_takes_the_kernels_and_none_spills(card, name, prefill, tmp_path):
    layers, sparse_ops = FAMILIES[name]
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[name] | layers))
    options = Options(load_format="dummy")
    with dispatch.assume(card), lowering_for(GPUS[card].compute_capability):
        model = ModelLoader(tmp_path, options).build()
        steps = CompiledSteps(model, make_mesh(model.parallel, cards(card)), LIMITS, options)
        step = (steps.prefills if prefill else steps.decodes)[-1]
        compiled = compile_lowered(steps.trace(step).lower(), **steps._xla_options(step))

    choices = steps.compiler.choices
    # The kernel for rows leaves some layouts to XLA on every card.
    assert [choice for choice in choices if choice.backend != "gpu" and choice.op != "rows"] == []
    assert {choice.op for choice in choices} >= sparse_ops | {"grouped_matmul" if prefill else "routed_matmul"}
    assert compiled.spills and [(kernel, size) for kernel, size in compiled.spills if size] == []
