"""Layers against NumPy, and low precision one layer at a time: a whole random model is chaotic once top-k chooses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from dsa_jax.attention.paged import PagedAttention
from dsa_jax.config.model import RopeConfig
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.rope import rotation
from pallas_kernels.hyper_connections import Residual
from tests.support.marks import slow
from tests.support.reference_models import (
    BFLOAT16,
    FIXTURES,
    FP8_CACHE,
    as_input,
    expected,
    load_model,
    make_batch,
    one_rank,
    relative_error,
    tokens_alone,
)

BF16_STEP, FP8_STEP = 2**-8, 2**-4  # The largest relative error of one rounding.
TOKENS = 300


def inputs(*shape):
    """Values that bfloat16 holds exactly, in float32."""
    return np.random.default_rng(0).normal(size=shape).astype(jnp.bfloat16).astype(np.float32)


def rms_error(actual, wanted):
    return np.linalg.norm(np.asarray(actual, np.float32) - wanted) / np.linalg.norm(wanted)


@jax.jit
def run_moe(moe, x):
    return moe(as_input(x), tokens_alone(jnp.arange(len(x)) % 96))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("first", [True, False])
def test_rope_multiplies_pairs_as_complex_numbers(interleaved, first):
    x, positions = inputs(5, 3, 12), np.array([0, 1, 7, 100, -3])
    channels = np.arange(8) + (0 if first else 4)
    real, imaginary = (channels[::2], channels[1::2]) if interleaved else (channels[:4], channels[4:])
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * positions[:, None, None] * 0.1 ** np.arange(4))
    wanted = x.copy()
    wanted[..., real], wanted[..., imaginary] = turned.real, turned.imag
    rope = RopeConfig(dim=8, theta=1e4, interleaved=interleaved)
    turn = jax.jit(lambda x: rotation(positions, rope, first=first)(x))
    assert relative_error(turn(x), wanted) < 1e-5
    assert relative_error(turn(x.astype(jnp.bfloat16)), wanted) <= BF16_STEP


def test_every_rms_norm_uses_the_configs_epsilon():
    norms = [m for _, m in nnx.iter_modules(load_model("glm", rms_norm_eps=1e-5)) if isinstance(m, RmsNorm)]
    assert len(norms) == 17
    for norm in norms:
        weight = np.asarray(norm.weight[...])
        x = inputs(2, len(weight)) * 1e-3
        assert (
            relative_error(jax.jit(RmsNorm.__call__)(norm, x), x / np.sqrt((x**2).mean(1)[:, None] + 1e-5) * weight)
            < 1e-6
        )


def test_swiglu_limit_applies_to_shared_and_routed_experts():
    moe, x = load_model("v4", swiglu_limit=10.0).layers[0].mlp, 20 * inputs(64, 48)
    stored = load_file(FIXTURES / "v4" / "model.safetensors")

    def tensor(name):
        return stored[f"model.layers.0.ffn.{name}"].astype(np.float64)

    def expert(name, limit):
        gate, up = x @ tensor(f"{name}.w1.weight").T, x @ tensor(f"{name}.w3.weight").T
        assert min(gate.max(), -gate.min(), up.max(), -up.min()) > 45
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        return (gate / (1 + np.exp(-gate)) * up) @ tensor(f"{name}.w2.weight").T

    def reference(shared_limit, routed_limit):
        chosen = (tensor("gate.tid2eid")[:64, :, None] == np.arange(8)).any(1)
        scores = np.sqrt(np.logaddexp(0, x @ tensor("gate.weight").T)) * chosen
        shares = 1.5 * scores / scores.sum(1, keepdims=True)
        routed = sum(shares[:, [n]] * expert(f"experts.{n}", routed_limit) for n in range(8))
        return routed + expert("shared_experts", shared_limit)

    actual = run_moe(moe, x)
    assert relative_error(actual, reference(10, 10)) < 1e-5
    assert relative_error(actual, reference(np.inf, 10)) > 0.5
    assert relative_error(actual, reference(10, np.inf)) > 0.5


def test_router_biases_stay_float32_in_a_bfloat16_model():
    router, x = load_model("glm", BFLOAT16).layers[1].mlp.router, inputs(TOKENS, 48)
    stored = load_file(FIXTURES / "glm" / "model.safetensors")
    bias = stored["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias.min() >= 6.8 and bias.max() <= 7.1
    assert np.asarray(router.bias[...]).tobytes() == bias.tobytes()

    def choose(bias):
        scores = 1 / (1 + np.exp(-x @ stored["model.layers.1.mlp.gate.weight"].astype(np.float64).T))
        return np.sort(np.argsort(scores + bias)[:, -3:])

    state = tokens_alone(np.zeros(TOKENS, int))
    chosen, _ = jax.jit(lambda router, x: router(as_input(x), state))(router, x.astype(jnp.bfloat16))
    np.testing.assert_array_equal(np.sort(chosen), choose(bias))
    assert (choose(bias.astype(jnp.bfloat16).astype(np.float32)) != choose(bias)).any()


def test_float32_weights_are_not_rounded_for_bfloat16_inputs():
    linear, x = load_model("v4", BFLOAT16).layers[0].mlp_hc.mix, inputs(8, 192)
    weight = np.random.default_rng(1).normal(size=linear.weight.shape).astype(np.float32)
    linear.weight.set_value(jnp.asarray(weight))
    actual = jax.jit(lambda x: linear(as_input(x)))(x.astype(jnp.bfloat16))
    assert relative_error(actual, x.astype(np.float64) @ weight.T) < 1e-6


@pytest.mark.parametrize("family", [slow("v32"), "v4"])
def test_experts_in_bfloat16(family):
    x = inputs(TOKENS, 48)
    actual = run_moe(load_model(family, BFLOAT16).layers[1].mlp, x.astype(jnp.bfloat16))
    assert actual.dtype == jnp.bfloat16
    assert rms_error(actual, run_moe(load_model(family).layers[1].mlp, x)) < 2 * BF16_STEP


def test_hyper_connections_in_bfloat16():
    @jax.jit
    def mix(layer, streams):
        residual = Residual.of(streams)
        return layer.mlp_hc(residual, layer.mlp_norm, lambda x: x.plain, layer.mlp.shared.gate, "auto").streams()

    streams = inputs(TOKENS, 4, 48)
    actual = mix(load_model("v4", BFLOAT16).layers[0], streams.astype(jnp.bfloat16))
    assert actual.dtype == jnp.bfloat16
    assert rms_error(actual, mix(load_model("v4").layers[0], streams)) < BF16_STEP


class HeldSelection(PagedAttention):
    """Attends to `held`, and keeps what the indexer would have chosen."""

    held = chosen = None

    def select(self, *arguments):
        self.chosen = super().select(*arguments)
        return self.held


@pytest.mark.parametrize(("family", "layer"), [slow("v32", 1), ("v4", 1), slow("v4", 2)])
def test_attention_in_low_precision_with_the_selection_held(family, layer):
    @jax.jit
    def attend(attention, x, caches):
        state = HeldSelection(make_batch([0] * TOKENS), caches)
        state.held = expected(family)["selections"][1][:TOKENS].astype(np.int32)
        return attention(as_input(x), state), state.chosen

    def run(model):
        x = inputs(TOKENS, 48).astype(model.precision.dtype)
        return attend(model.layers[layer].attention, x, one_rank(model.caches()))

    wanted, exact_choice = run(load_model(family))
    for precision, least, most in (BFLOAT16, 0, 4 * BF16_STEP), (FP8_CACHE, 4 * BF16_STEP, FP8_STEP):
        actual, choice = run(load_model(family, precision))
        assert actual.dtype == jnp.bfloat16
        assert least < rms_error(actual, wanted) < most
        if exact_choice is not None:  # FP8 index keys move only entries near the cut.
            kept = [np.isin(a, b).mean() for a, b in zip(np.asarray(choice), np.asarray(exact_choice), strict=True)]
            assert np.mean(kept[TOKENS // 2 :]) > 0.9
