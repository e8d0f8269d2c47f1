"""The doctor and the start-up check on a GPU. With none, `--slow` lowers their cases for GPUs and TPUs."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from dsa_jax.config.options import Options
from dsa_jax.distributed.mesh import Parallel, make_mesh, sharding
from dsa_jax.doctor import collectives, kernels
from dsa_jax.model_loader.loader import DEMO_FOLDER, ModelLoader
from dsa_jax.presets import PRESETS
from dsa_jax.worker import kernel_check
from dsa_jax.worker.kernel_cases import kernel_cases
from pallas_kernels import dispatch
from tests.kernels.backends import needs_gpu
from tests.support import faults
from tests.support.doctor import doctor, skip_engines
from tests.support.gpu_compiler import compile_for_h100, compile_lowered, h100s, needs_cuda_plugin
from tests.support.reference_models import FIXTURES

SCALES = {"doctor": kernels.ON_ACCELERATOR, "start-up": kernel_check.SMALL}
PORTABLE_OPS = {name: op for name, op in faults.GPU_OPS.items() if name != "sparse_attention_backward"}
OPS = faults.GPU_OPS if dispatch.gpu().is_hopper else PORTABLE_OPS  # Those with a kernel on this GPU.


def model_with(op):
    """The doctor's first model that checks it."""
    return "GLM-5.3-Flash" if op.startswith("kda") else "DeepSeek-V4-Flash"


@needs_gpu
def test_the_doctor_passes(capsys):
    failed, report = doctor(capsys)
    assert failed == {}
    timed = [check for check in report["checks"] if "floor_us" in check]
    assert {check["op"] for check in timed} == faults.GPU_OPS.keys()
    assert {check["op"] for check in timed if not check["detail"].startswith("Pallas")} == faults.GPU_OPS.keys() - OPS


@needs_gpu
@pytest.mark.parametrize("op", OPS)
def test_the_doctor_names_a_broken_kernel(monkeypatch, capsys, op):
    skip_engines(monkeypatch)
    monkeypatch.setattr(kernels, "MODELS", {model_with(op): (op,)})
    faults.plant(monkeypatch, faults.GPU_OPS[op], "gpu")
    failed, _ = doctor(capsys)
    assert {name.split()[0] for name in failed} == {op}


@needs_gpu
@pytest.mark.parametrize(
    ("name", "op"),
    [*((name, None) for name in kernels.MODELS), *((model_with(op), op) for op in OPS)],
)
def test_the_start_up_check_rejects_only_a_broken_kernel(monkeypatch, name, op):
    faults.forget_checks(monkeypatch)
    monkeypatch.setattr(dispatch, "PROVEN", ())
    monkeypatch.setitem(PRESETS, "tiny-v4", PRESETS[name] | {"num_hidden_layers": 4})
    if op:
        cases = kernel_check.kernel_cases
        monkeypatch.setattr(kernel_check, "kernel_cases", lambda *args: [one for one in cases(*args) if one.op == op])
        faults.plant(monkeypatch, faults.GPU_OPS[op], "gpu")
    kernel_check.check_kernels(ModelLoader(None, Options(load_format="dummy")).build(), make_mesh(), lambda x: [x])
    assert list(dispatch.REJECTED) == ([op] if op else [])


def abstract(named):
    """Its function, and its arguments' shapes."""
    built = []

    def arguments():
        built.append(named.build())
        return built[0].args

    shapes = jax.eval_shape(arguments)
    return partial(built[0].function, backend="auto"), shapes


@pytest.mark.slow
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    ("device", "platform", "ops"),
    [("h100", "cuda", faults.GPU_OPS), ("rtx4090", "cuda", PORTABLE_OPS), ("v6e", "tpu", faults.TPU_OPS)],
)
def test_every_case_lowers_to_its_kernel(scale, device, platform, ops):
    seen = set()
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu") if platform == "tpu" else None
    with (
        dispatch.assume(device),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)),
    ):
        for named in kernels.published_cases("auto", SCALES[scale]):
            if named.op in faults.GPU_OPS.keys() - ops:  # It has no kernel there.
                continue
            function, shapes = abstract(named)
            with dispatch.record() as choices:
                jax.jit(function).trace(*shapes).lower(lowering_platforms=(platform,))
            assert {choice.backend == "xla" for choice in choices if choice.op == named.op} == {False}, (named, choices)
            seen.add(named.op)
    assert seen == ops.keys()


@needs_cuda_plugin
@pytest.mark.slow
@pytest.mark.parametrize("scale", SCALES)
def test_every_case_compiles(scale):
    with dispatch.assume("h100"):
        for named in kernels.published_cases("auto", SCALES[scale]):
            function, shapes = abstract(named)
            assert "mosaic_gpu" in compile_for_h100(function, *shapes).text, named


@needs_cuda_plugin
@pytest.mark.slow
@pytest.mark.parametrize("name", collectives.COLLECTIVES)
def test_every_collective_compiles(name):
    mesh = make_mesh(Parallel(tp=8), h100s(8))
    blocks = jax.ShapeDtypeStruct((8, 8, 1024, 1024), jnp.bfloat16, sharding=sharding(mesh, [collectives.AXIS]))
    assert name.replace("_", "-") in compile_lowered(collectives.program(name, mesh).lower(blocks)).text


@pytest.mark.slow
@pytest.mark.parametrize("device", ["h100", "v6e"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("DeepSeek-V4-Pro", {"tp_size": 16, "enable_dsa_prefill_context_parallel": True}),
        ("GLM-4.7-Flash", {"tp_size": 4, "speculative_num_steps": 1}),
        (FIXTURES / "llama", {}),
        (FIXTURES / "v4-fp4", {"tp_size": 2}),
        (FIXTURES / "glm-fp8", {"dtype": "float32"}),
        (DEMO_FOLDER, {}),
    ],
)
def test_other_models_cases_trace(monkeypatch, device, model, options):
    """Or start-up would reject a kernel for a fault in its case."""
    if model in PRESETS:
        monkeypatch.setitem(PRESETS, "tiny-v4", PRESETS[model] | {"num_hidden_layers": 4})
        model, options = None, options | {"load_format": "dummy"}
    with dispatch.assume(device):
        network = ModelLoader(model, Options(**options)).build()
        cases = [named for named in kernel_cases(network, kernel_check.SMALL) if named.op in faults.TPU_OPS]
        assert "sparse_attention" in {named.op for named in cases}
        for named in cases:
            function, shapes = abstract(named)
            found, wanted = (jax.eval_shape(partial(function, backend=name), *shapes) for name in ("auto", "xla"))
            assert found.shape == wanted.shape, named
