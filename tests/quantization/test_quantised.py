"""FP8 and FP4 checkpoints: whole models against transformers, and the official rounding op by op against NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from checkpoints_convert import convert
from checkpoints_convert.quantisation import declared
from dsa_jax import LLM, models
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.model_loader import checkpoint
from dsa_jax.worker import memory
from pallas_kernels.formats import Fp8Rows, IndexKeys, Plain
from pallas_kernels.rows import Rows
from tests.support import raw_checkpoints as raw
from tests.support.marks import slow
from tests.support.reference_models import (
    BFLOAT16,
    FIXTURES,
    QUANTISED,
    as_input,
    expected,
    load_model,
    raw_config,
    relative_error,
    tokens_alone,
    weights_of,
)

BF16_STEP = 2**-8
SIZES = {"chunked_prefill_size": 64, "context_length": 256, "max_running_requests": 1, "warmup": False}
ROWS = 64


def bf16(x):
    return x.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def e4m3(x, ue8m0=True, block=128):
    """The official rounding of activations."""
    parts = np.split(x, range(block, x.shape[-1], block), axis=-1)
    scales = [np.maximum(np.abs(part).max(-1, keepdims=True), 1e-4) / 448 for part in parts]
    scales = [2 ** np.ceil(np.log2(scale)) if ue8m0 else scale for scale in scales]
    values = [(part / scale).astype(ml_dtypes.float8_e4m3fn) for part, scale in zip(parts, scales, strict=True)]
    return np.concatenate([part.astype(np.float64) * scale for part, scale in zip(values, scales, strict=True)], -1)


def inputs(*shape):
    """Rows of very different sizes, the smallest below the floor on scales."""
    rng = np.random.default_rng(0)
    return bf16(rng.normal(size=shape) * np.geomspace(1e-7, 4, shape[0]).reshape(-1, *[1] * (len(shape) - 1)))


def error(actual, wanted):
    """The median row's. Where two roundings follow each other, a few values fall the other way."""
    actual, wanted = (np.asarray(x, np.float64).reshape(len(x), -1)[ROWS // 2 :] for x in (actual, wanted))
    return np.median(np.linalg.norm(actual - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def assert_follows(actual, wanted, *others):
    assert error(actual, wanted) < 2 * BF16_STEP
    for other in others:
        assert error(actual, other) > 4 * BF16_STEP


@pytest.mark.parametrize("family", [name if name == "v4-fp4" else slow(name) for name in QUANTISED])
def test_float32_matches_transformers_converted_or_not(tmp_path, family):
    wanted = expected(family)
    for folder in FIXTURES / family, convert(FIXTURES / family, tmp_path):
        logits = LLM(folder, dtype="float32", **SIZES).logits(wanted["prompt"].tolist())
        assert relative_error(logits, wanted["logits"]) < 1e-4


@pytest.mark.parametrize("family", ["v32-fp8", slow("v4-fp4")])
def test_the_default_rounds_and_stays_near_transformers(family):
    wanted = expected(family)
    logits = LLM(FIXTURES / family, **SIZES).logits(wanted["prompt"][:ROWS].tolist())
    assert 2**-6 < error(logits, wanted["logits"][:ROWS]) < 2**-2


@pytest.mark.parametrize(
    ("family", "options", "quantised", "rows"),
    [
        ("v32-fp8", {}, True, Fp8Rows),
        ("v4-fp4", {}, True, Fp8Rows),
        ("glm-fp8", {}, True, Plain),
        ("v4", {}, False, Plain),
        ("v4-fp4", {"dtype": "bfloat16"}, True, Fp8Rows),
        ("v4-fp4", {"dtype": "float32"}, True, Plain),
        ("v4-fp4", {"kv_cache_dtype": "bfloat16"}, True, Plain),
        ("v4-fp4", {"hf_overrides": {"quantization_config": None}}, True, Fp8Rows),
        ("v4-fp4", {"load_format": "dummy"}, True, Fp8Rows),
        ("v4-fp4", {"load_format": "dummy", "dtype": "bfloat16"}, False, Plain),
    ],
    ids=str,
)
def test_formats_are_settled_before_the_memory_plan(monkeypatch, family, options, quantised, rows):
    def stop(model, *_):
        raise StopIteration(model)

    monkeypatch.setattr(memory, "plan", stop)
    with pytest.raises(StopIteration) as stopped:
        LLM(FIXTURES / family, **options)
    attention = stopped.value.value.unstacked().layers[0].attention
    assert (
        attention.q_b_proj.quantised == quantised == (attention.q_b_proj.weight.get_value().dtype == jnp.float8_e4m3fn)
    )
    assert not quantised or attention.q_b_proj.method.ue8m0 == (family != "glm-fp8")
    assert type((attention.window if "v4" in family else attention.latents).kind.format) is rows


def test_an_e8m0_byte_is_an_exponent_for_fp8_and_fp4_experts(tmp_path):
    tensors = {}
    for expert in range(4):
        fp4, fp8 = (f"layers.{layer}.ffn.experts.{expert}.w2" for layer in (0, 1))
        tensors |= {f"{fp4}.weight": np.full((160, 80), 0x2F, "i1"), f"{fp8}.weight": np.full((160, 160), 3, "f4")}
        tensors[f"{fp8}.weight"] = tensors[f"{fp8}.weight"].astype(ml_dtypes.float8_e4m3fn)
        for module, shape in (fp4, (160, 5)), (fp8, (2, 2)):
            tensors[f"{module}.scale"] = np.full(shape, 120, "u1").view(ml_dtypes.float8_e8m0fnu)
    fp4, fp8, _ = (layer.mlp.experts.down for layer in load_model(raw.write(tmp_path, "v4-fp4", tensors)).layers)
    np.testing.assert_array_equal(fp4.expanded(jnp.float32), np.tile([-6 / 128, 1 / 128], (4, 160, 80)))
    np.testing.assert_array_equal(fp8.expanded(jnp.float32), np.full((4, 160, 160), 3 / 128))


@pytest.mark.parametrize(("family", "ue8m0"), [("v32-fp8", True), ("glm-fp8", False)])
def test_a_linear_rounds_its_input(family, ue8m0):
    linear, x = load_model(family, BFLOAT16).layers[0].attention.kv_a_proj, inputs(ROWS, 160)
    weight = raw.matrix(raw.read(family), "model.layers.0.self_attn.kv_a_proj_with_mqa").T
    actual = jax.jit(lambda linear, x: linear(as_input(x)))(linear, x.astype(jnp.bfloat16))
    assert_follows(actual, e4m3(x, ue8m0) @ weight, e4m3(x, not ue8m0) @ weight, x @ weight)
    assert relative_error(actual, e4m3(x, ue8m0) @ weight) < 4 * BF16_STEP  # The tiny rows too.


@pytest.mark.parametrize(
    ("family", "module", "parts", "limit"),
    [
        ("v32-fp8", "model.layers.1.mlp", ("gate_proj", "up_proj", "down_proj"), np.inf),
        ("v4-fp4", "layers.1.ffn", ("w1", "w3", "w2"), 1.5),
    ],
)
def test_experts_round_both_inputs(family, module, parts, limit):
    experts, x, stored = load_model(family, BFLOAT16).layers[1].mlp.experts, inputs(ROWS, 160), raw.read(family)
    sizes = np.array([40, 0, 8, 16])

    def reference(first, second):
        def expert(number):
            gate, up, down = (raw.matrix(stored, f"{module}.experts.{number}.{part}").T for part in parts)
            gate, up = np.minimum(bf16(first(x) @ gate), limit), np.clip(bf16(first(x) @ up), -limit, limit)
            return second(bf16(gate / (1 + np.exp(-gate)) * up)) @ down

        return np.stack([expert(number) for number in range(4)])[np.repeat(range(4), sizes), range(ROWS)]

    chosen = np.repeat(range(4), sizes)[:, None]
    actual = jax.jit(lambda experts, x: experts(as_input(x).operand(experts.gate_up), chosen, "xla")[:, 0])(
        experts, x.astype(jnp.bfloat16)
    )
    assert_follows(actual, reference(e4m3, e4m3), reference(bf16, e4m3), reference(e4m3, bf16))


@jax.jit
def around_attention(attention, x, mixed):
    """The queries, and the output if attention returned `mixed`. At position 0 RoPE does nothing."""
    seen = []
    state = tokens_alone(np.zeros(ROWS, int))
    state.attend = lambda q, **_: seen.append(q.array()) or Rows(mixed.astype(jnp.bfloat16), "xla")
    return attention(as_input(x.astype(jnp.bfloat16)), state), *seen


def test_mlas_absorbed_matrices_take_unrounded_inputs():
    x, mixed, stored = inputs(ROWS, 160), inputs(ROWS, 4, 128), raw.read("v32-fp8")
    attention = load_model("v32-fp8", BFLOAT16, index_topk_pattern="FS").layers[1].attention
    q_a, norm, q_b, kv_b, o = (
        raw.matrix(stored, f"model.layers.1.self_attn.{name}")
        for name in ("q_a_proj", "q_a_layernorm", "q_b_proj", "kv_b_proj", "o_proj")
    )
    k_up, v_up = np.split(kv_b.reshape(4, 52, 128), [40], axis=1)
    latent = bf16(e4m3(x) @ q_a.T)
    latent = bf16(latent / np.sqrt((latent**2).mean(1, keepdims=True) + 1e-6) * norm)
    q = bf16(e4m3(latent) @ q_b.T).reshape(ROWS, 4, 48)[..., :40]

    def output(mixed):
        return e4m3(bf16(np.einsum("thc,hvc->thv", mixed, v_up)).reshape(ROWS, -1)) @ o.T

    out, absorbed = around_attention(attention, x, mixed)
    assert_follows(absorbed[..., :128], *(np.einsum("thn,hnc->thc", rows, k_up) for rows in (q, e4m3(q))))
    assert_follows(out, output(mixed), output(e4m3(mixed)))


def test_v4s_wo_a_takes_unrounded_inputs():
    mixed, stored = inputs(ROWS, 4, 80), raw.read("v4-fp4")
    wo_a, wo_b = (raw.matrix(stored, f"layers.0.attn.wo_{part}") for part in "ab")

    def output(mixed):
        low_rank = np.einsum("tgi,goi->tgo", mixed.reshape(ROWS, 2, 160), wo_a.reshape(2, 12, 160))
        return e4m3(bf16(low_rank).reshape(ROWS, 24)) @ wo_b.T

    out, _ = around_attention(load_model("v4-fp4", BFLOAT16).layers[0].attention, inputs(ROWS, 160), mixed)
    assert_follows(out, output(mixed), output(e4m3(mixed)))


@pytest.mark.parametrize(("dim", "block"), [(576, 128), (512, 64)])
def test_cached_rows_are_rounded_but_for_their_rope_part(dim, block):
    rows, x = Fp8Rows(dim, 64, block), inputs(ROWS, dim)
    actual = jax.jit(lambda x: rows.decode(rows.encode(x)))(x.astype(jnp.bfloat16))
    np.testing.assert_array_equal(np.float64(actual), np.hstack([e4m3(x[:, :-64], block=block), x[:, -64:]]))


def test_index_keys_are_rotated_and_then_rounded():
    x, channels = inputs(ROWS, 128), np.arange(128)
    rotated = x @ (-1.0) ** np.bitwise_count(channels[:, None] & channels) * 128**-0.5
    values, scales = jax.jit(IndexKeys(128, fp8=True).encode)(x.astype(jnp.bfloat16))
    actual = np.asarray(values).view(ml_dtypes.float8_e4m3fn).astype(np.float64) * np.asarray(scales)[:, None]
    assert (actual == e4m3(rotated)).mean() > 0.999


@pytest.mark.parametrize("host_values", [2**20, 2**16], ids=["host", "device"])
def test_dummy_weights_have_the_published_formats_and_plain_magnitudes(monkeypatch, host_values):
    monkeypatch.setattr("dsa_jax.model_loader.random_weights.HOST_VALUES", host_values)
    real = load_model("v4-fp4", BFLOAT16)
    dummy = models.build(real.config, BFLOAT16)
    checkpoint.quantise_as_published(dummy, declared(raw_config("v4-fp4")))
    checkpoint.randomise(dummy, make_mesh(), progress=False)
    formats = [{name: (a.shape, a.dtype) for name, a in weights_of(model).items()} for model in (real, dummy)]
    assert formats[0] == formats[1]
    mlp = dummy.layers[0].mlp
    for matrix, tolerance in (mlp.experts.gate_up, 0.03), (mlp.shared.down, 0.6):  # Thousands of scales, and four.
        values = np.asarray(jax.jit(lambda stored: stored.expand(jnp.float32))(matrix.stored()))
        assert values.std() == pytest.approx(160**-0.5, rel=tolerance) and abs(values.mean()) < 0.003
