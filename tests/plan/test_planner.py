"""The planner, against a real engine, published sizes and the TPU compiler."""

import json
import os
import shlex
from importlib.util import find_spec

import jax
import pytest

from dsa_jax import LLM
from dsa_jax.config.chips import CHIPS
from dsa_jax.config.options import Options
from dsa_jax.config.parser import parse_config
from dsa_jax.plan import chips, hlo, plan, steps
from dsa_jax.plan.__main__ import describe, main
from dsa_jax.plan.chips import Topology
from dsa_jax.plan.layouts import layouts
from dsa_jax.plan.planner import flags_of
from dsa_jax.presets import PRESETS
from dsa_jax.server.args import parse_flags
from dsa_jax.worker.device_memory import FRACTION_VARIABLES
from pallas_kernels import dispatch
from pallas_kernels.gpus import GPUS
from tests.support.reference_models import FIXTURES
from tests.support.tpu_compiler import needs_libtpu

OPS = "indexer", "topk", "sparse_attention", "grouped_matmul"
GIB = 2**30
ONE_LAYER = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "layer_types": ["indexed_attention"]}


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    for name in FRACTION_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def untraced(monkeypatch):
    """For tests of the arithmetic, which is the quick part."""
    monkeypatch.setattr(steps, "backends", lambda compiled_steps: ({}, []))


@pytest.fixture
def config_of(tmp_path):
    def write(name):
        (tmp_path / "config.json").write_text(json.dumps(PRESETS[name]))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("v32-fp8", {"dtype": "bfloat16", "tp_size": 2, "ep_size": 2}),
        pytest.param("v32-fp8", {"dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param("awq", {"dtype": "float32"}, marks=pytest.mark.ci),  # Two of its layers are one stack.
        pytest.param("modelslim-w8a8", {"tp_size": 2}, marks=pytest.mark.slow),
        pytest.param("v4-fp4", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}, marks=pytest.mark.slow),
        pytest.param("v4", {"speculative_num_steps": 2, "load_format": "dummy"}, marks=pytest.mark.slow),
    ],
)
def test_weights_and_caches_are_what_an_engine_holds(family, options, untraced):
    # The defaults of these differ between a CPU and the planned cards.
    options = options | {"max_total_tokens": 2048, "max_running_requests": 2, "chunked_prefill_size": 512}
    result = plan(FIXTURES / family, "h100:2", **{"tp_size": 1} | options)
    llm = LLM(FIXTURES / family, **options)
    engine = llm._engine
    worker = engine.event_loop.runner.worker

    def held(arrays):
        return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(arrays))

    assert result.fits and result.max_total_tokens == 2048 and result.context_length == engine.limits.context
    assert result.weight_bytes == held(worker.weights)
    assert result.cache_bytes == held(worker.state)


WHOLE = {"context_length": 132_096, "max_total_tokens": 64 * 33_280, "max_running_requests": 64}
SLICE = {"context_length": 33_024, "max_running_requests": 1}


@pytest.mark.parametrize(
    ("name", "layers", "sizes", "peak"),
    [
        ("DeepSeek-V4-Flash", 43, WHOLE, 57_365_491_712),
        ("DeepSeek-V3.2", 8, SLICE, 24_112_659_200),
        ("GLM-5-FP8", 8, SLICE, 20_380_839_424),
        ("DeepSeek-V4-Flash", 8, SLICE | {"context_length": 2**20}, 12_688_181_248),
    ],
)
def test_bytes_are_near_the_measured_peaks(name, layers, sizes, peak, config_of, untraced):
    """By `scripts/bench.py model` and `slices`, on an H100."""
    options = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": layers, "n_routed_experts": 64}}
    result = plan(config_of(name), "h100:1", disable_radix_cache=True, **options, **sizes)
    assert result.bytes_per_device == pytest.approx(peak, rel=0.05)


@pytest.mark.ci
def test_glm_in_nvfp4_fits_one_host_of_h100s(config_of, untraced):
    """Only its routed experts are quantised, to nine sixteenths of a byte and a scale for each matrix."""
    result = plan(config_of("GLM-5.2-NVFP4"), "h100:8")
    plain = plan(config_of("GLM-5.2"), "h100:8", tp_size=8, ep_size=result.ep_size)
    experts = 75 * 256 * 3
    saved = experts * 6144 * 2048 * (2 - 9 / 16) / 8
    assert result.fits and not plain.fits
    assert result.weight_bytes == plain.weight_bytes - saved + 4 * experts // result.ep_size


@pytest.mark.ci
def test_a_model_that_does_not_fit_names_the_smallest_topology(config_of, capsys):
    """DeepSeek publishes 671B parameters, of which a token uses 37B."""
    main(["--model", str(config_of("DeepSeek-V3.2")), "--topology", "h100:1", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["fits"], result["max_total_tokens"], result["smallest_topology"]) == (False, 0, "h100:16")
    assert result["smallest_flags"] == "--tp-size 16 --dp-size 2 --ep-size 16 --enable-dp-attention"
    assert "the weights need" in result["reason"]
    assert result["bytes_per_device"] == pytest.approx(671e9, rel=0.01)
    in_bfloat16 = 129280 * 7168 + 61 * 512 * 128 * 256  # The head and kv_b_proj take a second byte a value.
    assert result["least_step_seconds"]["decode"] == pytest.approx((37e9 + in_bfloat16) / 3.35e12, rel=0.05)
    assert {op: result["backends"][op] for op in OPS} == dict.fromkeys(OPS, "gpu")
    assert all(find_spec(f"pallas_kernels.{op}") for op in result["backends"])


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        # Two all-reduces in each of 4 layers, which each send 7/8 of a bfloat16 row twice.
        ({"tp_size": 8, "enable_dsa_prefill_context_parallel": False}, 8192 * 16 * 7 / 8 * 14336 / 450e9),
        # One layer has experts. A token goes out in FP8, and comes back in bfloat16, to and from 7 devices.
        ({"tp_size": 8, "dp_size": 8, "ep_size": 1, "enable_dp_attention": True}, 1024 * 7 * 21504 / 450e9),
        # The ranks are hosts, so each device sends its rank's tokens through its own adapter.
        (
            {"tp_size": 16, "dp_size": 2, "enable_dp_attention": True, "enable_dsa_prefill_context_parallel": False},
            4096 * (16 * 7 / 8 * 14336 / 450e9 + 21504 / 50e9),
        ),
    ],
)
def test_the_least_time_counts_collectives(options, seconds, config_of, untraced, monkeypatch):
    monkeypatch.setitem(CHIPS, "h200", CHIPS["h200"]._replace(bytes_per_second=1e30, flops=1e30, quantised_flops=1e30))
    result = plan(config_of("DeepSeek-V3.2"), "h200:16", hf_overrides={"num_hidden_layers": 4}, **options)
    assert result.least_step_seconds["prefill"] == pytest.approx(seconds)
    assert result.least_step_seconds["decode"] == pytest.approx(seconds / result.chunked_prefill_size)
    assert parse_flags(shlex.split(result.flags))[1].enable_dsa_prefill_context_parallel is options.get(
        "enable_dsa_prefill_context_parallel"
    )


def test_a_context_that_the_pool_cannot_hold_does_not_fit(config_of, untraced, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".2")
    folder, overrides = config_of("DeepSeek-V3.2"), {"num_hidden_layers": 2, "max_position_embeddings": 2**24}
    options = {"hf_overrides": overrides, "chunked_prefill_size": 8192, "max_running_requests": 64}
    held = plan(folder, "h200:1", **options).context_length
    result = plan(folder, "h200:2", **options, context_length=held + 1, enable_dp_attention=False)
    assert not result.fits and f"holds {held} tokens" in result.reason
    assert next(describe(result)).startswith("It does not fit the 1 of h200:2's 2 devices")
    assert result.smallest_topology == "h200:2" and "--tp-size 2" in result.smallest_flags


@pytest.mark.slow
def test_the_search_for_a_layout_counts_as_the_engine_does(config_of, untraced):
    """Here the context fits only because each device holds a part of the activations."""
    folder = config_of("DeepSeek-V3.2")
    assert plan(
        folder, "h100:16", context_length=2**17, tp_size=16, dp_size=2, ep_size=16, enable_dp_attention=True
    ).fits
    assert plan(folder, "h100:8", context_length=2**17).smallest_topology == "h100:16"


def test_a_misfit_with_a_context_under_a_page_is_reported(config_of, untraced):
    result = plan(config_of("DeepSeek-V3.2"), "h100:1", context_length=128, hf_overrides={"num_hidden_layers": 12})
    assert not result.fits and "the weights need" in result.reason


def test_flags_for_hosts_do_not_stop_a_layout_from_being_chosen(capsys, untraced):
    hosts = "--nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:5999"
    main(["--model", str(FIXTURES / "v32"), "--json", "--topology", "h200:2", *hosts.split()])
    result = json.loads(capsys.readouterr().out)
    assert result["fits"] and result["devices"] == 2


def test_other_engines_keywords_are_taken(untraced):
    result = plan(FIXTURES / "v32", "h200:4", tensor_parallel_size=2, max_model_len=300, trust_remote_code=True)
    assert (result.devices, result.context_length) == (2, 300)


@pytest.mark.slow
def test_compiled_steps_are_measured(monkeypatch, untraced):
    """A CPU's compiler stands in for a TPU's."""
    monkeypatch.setattr(Topology, "compile_only_devices", lambda topology: jax.devices("cpu"))
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 8, "context_length": 512}
    result = plan(FIXTURES / "v32", "v6e:1x1", compile_layers=1, kernel_backend="xla", **sizes)
    assert result.fits
    assert [(step.layers, step.tokens) for step in result.steps.values()] == [(1, 1), (1, 8)]
    assert all(step.cache_in_place and 0 < step.scratch_bytes <= result.scratch_bytes for step in result.steps.values())


def test_a_copied_pool_is_noticed():
    text = """
    %pool = u8[1,64,128]{2,1,0} parameter(0)
    %written = u8[1,64,128]{2,1,0} dynamic-update-slice(%pool, %row)
    %turned = u8[128,64]{0,1} copy(%written)
    %other = f32[64,128]{1,0} copy(%scores)"""
    assert hlo.copies(text, [jax.ShapeDtypeStruct((64, 128), "uint8")]) == ["turned = u8[128,64]{0,1} copy"]


def test_a_prefill_server_has_less_room(config_of, capsys, untraced):
    flags = ["--model", str(config_of("DeepSeek-V3.2")), "--topology", "h200:1", "--json"]
    pools = []
    for mode in "null", "prefill", "decode":
        main([*flags, "--hf-overrides", '{"num_hidden_layers": 4}', "--disaggregation-mode", mode])
        pools.append(json.loads(capsys.readouterr().out)["max_total_tokens"])
    assert pools[2] == pools[1] < pools[0]


def test_the_pool_follows_the_allocators_share(config_of, monkeypatch, untraced):
    folder, options = config_of("DeepSeek-V3.2"), {"hf_overrides": {"num_hidden_layers": 4}}
    usual = plan(folder, "h200:1", **options)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".41")
    less = plan(folder, "h200:1", **options)
    assert less.available_bytes == pytest.approx(57.3 * GIB, rel=0.002)  # As an H200 reported.
    assert less.bytes_per_device < less.available_bytes < usual.bytes_per_device < usual.available_bytes
    assert less.max_total_tokens < usual.max_total_tokens
    greedy = plan(folder, "h200:1", max_total_tokens=10**9, max_running_requests=512, **options)
    assert not greedy.fits and "max_total_tokens" in greedy.reason
    assert "does not fit" in next(describe(greedy))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "most")
    with pytest.raises(ValueError, match="XLA_PYTHON_CLIENT_MEM_FRACTION='most'"):
        plan(folder, "h200:1", **options)


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "GLM-5", "tiny-v4"])
def test_layouts_use_every_device_and_read_back_as_flags(name):
    config = parse_config(PRESETS[name], {})
    for devices in 1, 2, 3, 6, 8, 16, 24, 64, 512:
        found = [Options(**layout, hf_overrides={"a": "it's"}, warmup=True) for layout in layouts(config, devices)]
        assert {options.parallel.devices for options in found} == {devices}
        assert parse_flags(["folder", *shlex.split(flags_of(found[0]))])[1] == found[0]


def test_every_usual_topology_is_valid_and_they_grow():
    for kind, chip in CHIPS.items():
        devices = [Topology.parse(f"{kind}:{shape}").devices for shape in chip.shapes]
        assert devices == sorted(set(devices))


def test_every_gpu_that_can_be_planned_for_can_be_assumed():
    assert CHIPS.keys() == {*dispatch.TPUS, *GPUS}


@pytest.mark.parametrize(("name", "topology"), [("v6e-1", "v6e:1x1"), ("V5E-1", "v5e:1x1"), ("v6e-8", "v6e:2x4")])
def test_a_slice_may_be_named_by_its_chips(name, topology):
    assert Topology.parse(name) == Topology.parse(topology)


@pytest.mark.ci
def test_a_custom_memory_size_also_decides_the_advice(tmp_path, untraced):
    """GLM-4.7-Flash has 30 billion weights of two bytes."""
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["GLM-4.7-Flash"]))
    assert plan(tmp_path, "a100:1").fits
    small = plan(tmp_path, "a100:1", device_memory=23.5)
    assert (small.fits, small.smallest_topology) == (False, "a100:4")
    assert 19 * GIB < small.available_bytes < 23.5 * GIB


@pytest.mark.ci
def test_smaller_steps_come_before_more_cards_unless_their_size_is_given(config_of, untraced):
    folder = config_of("GLM-4.7-Flash")
    result = plan(folder, "rtx4090:4")
    assert result.fits and "--max-running-requests 16 --chunked-prefill-size 2048" in result.flags
    asked = plan(folder, "rtx4090:4", chunked_prefill_size=8192, max_running_requests=64)
    assert (asked.fits, asked.smallest_topology) == (False, "rtx4090:8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--topology v4:2x2x1", "where CHIP is v5e, v5p, v6e, tpu7x, a100, l40s"),
        ("--topology v6e-3", "a slice of 1, 4, 8, 16"),
        ("--topology v5p-8", "such as 'v6e:4x4'"),  # Its number counts cores.
        ("--topology a100:1 --device-memory 0", "device_memory=0.0"),
        ("--topology a100:1 --device-memory nan", "device_memory=nan"),
        ("--topology a100:1 --device-memory 42949672960", "a number from 1 to 4096"),
        ("--topology v6e:16", "such as 'v6e:4x4'"),
        ("--topology v5p:4x4", "such as 'v5p:2x4x4'"),
        ("--topology h100:0", "such as 'h100:8'"),
        ("--topology v6e:3x3", "whole boards of 2x2"),
        ("--topology v6e:64x64", "at most 256 chips"),
        ("--topology h100:2 --tp 4", "at most the 2 devices of h100:2"),
        ("--topology h100:4 --tp 3", "tp_size=3 would cut"),
        ("--topology h100:4 --tp 4 --ep 3", "ep_size=3 must divide"),
        ("--topology v6e:2x2 --kernel-backend gpu", "'auto' or 'xla' on v6e:2x2"),
        ("--topology h100:1 --context-length 99999999", "context_length=99999999"),
        ("--topology h100:1 --model /no/such/folder", "does not exist"),
        ("--topology h100:1 --tp-sise=2", "unrecognized arguments: --tp-sise"),
        ("--topology v6e:2x2 --compile-layers -1", "compile_layers=-1"),
        ("", "required: --topology"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit) as error:
        main(["--model", str(FIXTURES / "v32"), "--json", *flags.split()])
    printed = capsys.readouterr()
    assert error.value.code and message in f"{error.value.code} {printed.err}" and not printed.out


def test_without_libtpu_only_arithmetic_is_offered(monkeypatch, untraced):
    monkeypatch.setattr(chips, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"needs libtpu.*\[tpu\].*--compile-layers 0"):
        plan(FIXTURES / "v32", "v6e:2x2")
    result = plan(FIXTURES / "v32", "tpu7x:2x2x1", compile_layers=0)
    assert result.fits and result.devices == 8 and not result.steps


def test_libtpu_is_told_to_ask_no_metadata_service(monkeypatch, untraced):
    def load(*_, **__):
        raise LookupError(os.environ["TPU_SKIP_MDS_QUERY"])

    monkeypatch.setattr(chips, "find_spec", lambda name: True)
    monkeypatch.setattr(chips.topologies, "get_topology_desc", load)
    jax.devices()  # So that nothing can load the real one below.
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    with pytest.raises(LookupError, match="^1$"):
        plan(FIXTURES / "v32", "v6e:2x2")


@needs_libtpu
@pytest.mark.parametrize(
    "topology", ["v6e:2x2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("v5e:1x1", "tpu7x:2x2x1"))]
)
def test_steps_compile_with_their_kernels_and_the_cache_in_place(topology):
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 8, "context_length": 512}
    result = plan(FIXTURES / "v32", topology, hf_overrides=ONE_LAYER, dtype="bfloat16", **sizes)
    assert result.fits and result.devices == Topology.parse(topology).devices
    assert {op: result.backends[op] for op in OPS} == dict.fromkeys(OPS, "tpu")
    assert result.steps.keys() == {"decode", "prefill"}
    for step in result.steps.values():
        assert step.kernels.keys() == {"index_logits", "top_k", "sparse_attention", "grouped_matmul"}
        assert step.cache_in_place and 0 < step.scratch_bytes < result.scratch_bytes
    assert result.flags in "\n".join(describe(result))
