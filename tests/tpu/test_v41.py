"""V4.1 has no TPU kernels of its own, so its steps must lower for a TPU through XLA."""

import json

import jax
import pytest
from jax.interpreters import mlir

from dsa_jax.config.options import Options
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.model_loader.loader import ModelLoader
from dsa_jax.presets import PRESETS
from dsa_jax.worker.compiled_steps import CompiledSteps
from pallas_kernels import dispatch
from pallas_kernels.common.arrays import LANES
from tests.tpu.test_steps import LIMITS

SLICE = {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [0],
    "n_routed_experts": 24,
}


@pytest.mark.slow
def test_a_step_lowers_with_pools_in_whole_lanes(tmp_path, monkeypatch):
    # Lowering a call to the host needs a client to hold the callback, and the CPU's serves.
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: jax.devices()[0].client)
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["DeepSeek-V4.1-Flash"] | SLICE))
    options = Options(load_format="dummy")
    with dispatch.assume("v6e"):
        steps = CompiledSteps(ModelLoader(tmp_path, options).build(), make_mesh(), LIMITS, options)
        text = steps.trace(steps.decodes[-1]).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert text.count("stablehlo.send") == text.count("stablehlo.recv") == 2  # Engram's values and their scales.
    caches = steps.state.caches
    pools = jax.tree.leaves([caches[cache] for cache in caches.declared if cache.kind.paged])
    assert all(pool.shape[-1] % LANES == 0 and pool.dtype.itemsize > 1 for pool in pools)
