"""The start-up check, on interpreted TPU kernels. tests/gpu/test_doctor.py has it on a GPU's."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from dsa_jax import LLM, SamplingParams
from dsa_jax.config.options import Options
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.model_loader.loader import ModelLoader
from dsa_jax.worker import kernel_check, lowering
from dsa_jax.worker.executable_cache import ExecutableCache
from pallas_kernels import dispatch
from pallas_kernels.formats import Fp8Rows, IndexKeys, TpuFp8Rows, TpuIndexKeys
from tests.support import faults
from tests.support.marks import slow

ONE_LAYER = {
    "num_hidden_layers": 1,
    "compress_ratios": [4],
    "sliding_window": 8,
    "index_topk": 2,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "expert_dtype": "fp4",
}
MODEL = {"load_format": "dummy", "hf_overrides": ONE_LAYER}
SIZES = {"context_length": 256, "max_running_requests": 1, "chunked_prefill_size": 1, "warmup": False}


@pytest.fixture
def tpu(monkeypatch):
    faults.pretend_tpu(monkeypatch)
    with pltpu.force_tpu_interpret_mode():
        yield


@pytest.fixture
def first_case_only(monkeypatch):
    """Which is top-k's. Returns a list that gains an item whenever it is run."""
    cases = kernel_check.kernel_cases
    runs = []

    def first(model, scale):
        named = next(cases(model, scale))
        yield named._replace(build=lambda: runs.append(named.op) or named.build())

    monkeypatch.setattr(kernel_check, "kernel_cases", first)
    return runs


def check(gather=lambda ours: [ours]):
    kernel_check.check_kernels(ModelLoader(None, Options(**MODEL)).build(), make_mesh(), gather)
    return dispatch.REJECTED


def backends(llm):
    return {choice.op: choice.backend for choice in llm._engine.event_loop.runner.compiled_steps.compiler.choices}


def test_an_engine_leaves_out_a_kernel_that_does_not_compile(tpu, first_case_only, monkeypatch, caplog):
    faults.plant(monkeypatch, faults.TPU_OPS["topk"], "tpu", faults.uncompilable)
    llm = LLM(**MODEL, **SIZES)
    assert backends(llm) == dict.fromkeys(faults.TPU_OPS, "tpu") | {"topk": "xla"}
    (warning,) = [record for record in caplog.records if "start-up check" in record.message]
    assert warning.levelname == "WARNING"
    assert "topk takes the slower XLA path" in warning.message and "Mosaic has no such layout" in warning.message


def test_a_wrong_result_is_rejected(tpu, first_case_only, monkeypatch):
    faults.plant(monkeypatch, faults.TPU_OPS["topk"], "tpu")
    assert list(check()) == ["topk"] and "differs from the XLA path" in dispatch.REJECTED["topk"]
    with pytest.raises(ValueError, match="topk cannot use the 'tpu' back end: its kernel failed the start-up check"):
        faults.TPU_OPS["topk"](np.ones((1, 4), np.float32), np.ones(1, np.int32), 1, backend="tpu")


def test_a_pass_is_remembered_between_runs_until_the_source_changes(tpu, first_case_only, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_check, "_record_of", lambda key, _: tmp_path / "checks" / key)
    assert check() == check() == {}
    kernel_check._passed.clear()
    assert check() == {} and first_case_only == ["topk"]

    monkeypatch.setattr("dsa_jax.worker.executable_cache.SOURCE", b"another")
    faults.plant(monkeypatch, faults.TPU_OPS["topk"], "tpu", faults.uncompilable)
    assert list(check()) == ["topk"] and len(list(tmp_path.glob("checks/*"))) == 1


def test_a_kernel_that_fails_on_another_host_is_left_out_here(monkeypatch, tmp_path):
    faults.forget_checks(monkeypatch)
    before = ExecutableCache(tmp_path, make_mesh(), "a model")._path("a step")
    assert check(lambda ours: [ours, {"topk": "it failed there"}]) == {"topk": "it failed there"}
    assert ExecutableCache(tmp_path, make_mesh(), "a model")._path("a step") != before


def selection_program():
    shapes = jax.ShapeDtypeStruct((2, 64), np.float32), jax.ShapeDtypeStruct((2,), np.int32)
    return jax.jit(lambda scores, lengths: faults.TPU_OPS["topk"](scores, lengths, 4, backend="auto")), shapes


@pytest.mark.slow
def test_a_process_that_lowers_a_program_leaves_it_out_too(monkeypatch):
    monkeypatch.setattr(dispatch, "REJECTED", {"topk": "it failed"})
    gpu = SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=78)
    mesh = SimpleNamespace(devices=np.array([gpu]), size=1)
    assert lowering.lower_elsewhere(selection_program, mesh)[1] == [("topk", "xla", "it failed")]


@pytest.mark.slow
def test_every_kernel_passes(tpu, caplog):
    with caplog.at_level("INFO", "dsa_jax"):
        assert check() == {}
    assert all(f"Checking {op} (" in caplog.text for op in faults.TPU_OPS)


@pytest.mark.parametrize(
    ("op", "fault"), [*(slow(op, faults.shifted) for op in faults.TPU_OPS), slow("matmul", faults.not_a_number)]
)
def test_only_the_broken_op_is_rejected(tpu, monkeypatch, op, fault):
    faults.plant(monkeypatch, faults.TPU_OPS[op], "tpu", fault)
    assert list(check()) == [op]


@pytest.mark.slow
def test_the_engine_then_generates_what_xla_does(tpu, monkeypatch):
    faults.plant(monkeypatch, faults.TPU_OPS["sparse_attention"], "tpu")
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
    found, wanted = (
        LLM(**MODEL, **SIZES, dtype="float32", kernel_backend=backend).generate([list(range(2, 12))], params)[0]
        for backend in ("auto", "xla")
    )
    assert list(dispatch.REJECTED) == ["sparse_attention"] and found.token_ids == wanted.token_ids
    np.testing.assert_allclose(found.logprobs, wanted.logprobs, atol=1e-4)


def install(monkeypatch, platform, kind, compute_capability=None):
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability=compute_capability, core_count=1)
    monkeypatch.setattr(dispatch, "_default_device", lambda: device)


@pytest.mark.parametrize(
    ("device", "proven"),
    [
        (("gpu", "NVIDIA H100 80GB HBM3", "9.0"), True),
        (("gpu", "NVIDIA H200", "9.0"), True),
        (("gpu", "NVIDIA GH200 480GB", "9.0"), False),
        (("gpu", "NVIDIA H20", "9.0"), False),
        (("gpu", "NVIDIA A100-SXM4-80GB", "8.0"), False),
        (("gpu", "Tesla T4", "7.5"), True),  # It has no kernels.
        (("tpu", "TPU v5 lite"), False),
        (("cpu", "cpu"), True),
    ],
)
def test_which_devices_need_no_check(monkeypatch, device, proven):
    install(monkeypatch, *device)
    assert dispatch.is_proven() == proven


@pytest.mark.parametrize(
    ("device", "formats"),
    [
        (("tpu", "TPU v4"), {TpuFp8Rows, TpuIndexKeys}),
        (("tpu", "TPU9z"), {TpuFp8Rows, TpuIndexKeys}),
        (("gpu", "NVIDIA H200", "9.0"), {Fp8Rows, IndexKeys}),
    ],
)
def test_a_tpu_with_no_kernels_still_has_a_tpus_cache_rows(monkeypatch, device, formats):
    install(monkeypatch, *device)
    model = ModelLoader(None, Options(**MODEL)).build()
    assert {type(cache.kind.format) for cache in model.caches() if cache.kind.paged} == formats
    assert dispatch.tpu_generation() is None
