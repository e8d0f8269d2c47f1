"""The MTP layer against its formula in NumPy, around a decoder layer that is held to transformers elsewhere."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

from checkpoints_convert import convert
from dsa_jax import models
from dsa_jax.attention.paged import PagedAttention
from dsa_jax.config.parser import parse_config
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.model_loader import checkpoint
from dsa_jax.presets import PRESETS
from pallas_kernels.hyper_connections import Residual
from tests.support import raw_checkpoints as raw
from tests.support.marks import slow
from tests.support.reference_models import (
    FLOAT32,
    load_model,
    make_batch,
    one_rank,
    raw_config,
    relative_error,
    weights_of,
)

TOKENS = 40  # More than the fixtures' index_topk.
# The forward pass's layer that the block is a copy of, and the config of a model of that layer alone.
ALONE = {
    "v32-fp8": (1, {"first_k_dense_replace": 0}),
    "glm": (2, {"mlp_layer_types": ["sparse"]}),
    "v3": (1, {"first_k_dense_replace": 0}),
    "v4-fp4": (2, {"compress_ratios": [0], "num_hash_layers": 0}),
}


def with_mtp(folder, family):
    """Writes `family` with a whole block, and a model of the block's layer alone. Returns the block's own tensors."""
    config, stored, rng = raw_config(family), raw.read(family), np.random.default_rng(0)
    v4, size, (source, alone) = "v4" in family, config["hidden_size"], ALONE[family]
    layers = "layers" if v4 else "model.layers"
    block = "mtp.0." if v4 else f"{layers}.{config['num_hidden_layers']}."
    prefix = f"{layers}.{source}."
    layer = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix) and "compressor" not in k}
    shapes = {f"{name}.weight": (size,) for name in ("enorm", "hnorm", "norm" if v4 else "shared_head.norm")}
    if v4:
        shapes |= {"hc_head_fn": (4, 4 * size), "hc_head_base": (4,), "hc_head_scale": (1,)}
    else:
        shapes |= {"eh_proj.weight": (size, 2 * size), "embed_tokens.weight": (96, size)}
    own = {name: rng.normal(len(shape) == 1, 0.2, shape).astype("f4") for name, shape in shapes.items()}
    for name in ("e_proj", "h_proj") if v4 else ():
        own[f"{name}.weight"] = rng.normal(size=(size, size)).astype(ml_dtypes.float8_e4m3fn)
        own[f"{name}.scale"] = (2.0 ** rng.integers(-5, -2, (2, 2))).astype(ml_dtypes.float8_e8m0fnu)
    old = {name: None for name in stored if name.startswith(block)}
    raw.write(folder / "whole", family, old | {block + k: v for k, v in (layer | own).items()}, raw.by_layer)
    old = {name: None for name in stored if re.match(rf"{layers}\.|mtp", name)}
    raw.write(folder / "alone", family, old | {f"{layers}.0.{k}": v for k, v in layer.items()}, **alone)
    return own


def runner(model, function):
    graph, weights = nnx.split(model)

    @jax.jit
    def run(weights, batch, x):
        state = PagedAttention(batch, one_rank(model.caches()))
        return function(nnx.merge(graph, weights), x, state), state.selections

    return lambda tokens, x: run(weights, make_batch(tokens), jnp.asarray(x, jnp.float32))


def norm(x, gain=1.0):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * np.asarray(gain, np.float64)


@pytest.mark.parametrize("family", ["v4-fp4", *map(slow, ["v32-fp8", "glm", "v3"])])
def test_two_draft_steps_follow_the_formula(tmp_path, family):
    own, stored, v4 = with_mtp(tmp_path, family), raw.read(family), "v4" in family
    embed, head = (raw.matrix(stored, n) for n in (("embed", "head") if v4 else ("model.embed_tokens", "lm_head")))

    def first_layer(model, x, state):
        return model.layers[0](Residual.of(x), state).streams() if v4 else model.layers[0](x, state)

    layer = runner(load_model(tmp_path / "alone", num_hidden_layers=1), first_layer)

    def plain(tokens, h):
        e, h = norm(embed[tokens], own["enorm.weight"]), norm(h, own["hnorm.weight"])
        if not v4:
            y = np.asarray(layer(tokens, np.concatenate([e, h], -1) @ raw.matrix(own, "eh_proj").T)[0])
            y = norm(y, own["shared_head.norm.weight"])
            return y, y @ head.T
        y = np.asarray(layer(tokens, (e @ raw.matrix(own, "e_proj").T)[:, None] + h @ raw.matrix(own, "h_proj").T)[0])
        mix = own["hc_head_scale"] * (norm(y.reshape(TOKENS, -1)) @ own["hc_head_fn"].T) + own["hc_head_base"]
        return y, norm(np.einsum("ts,tsh->th", 1 / (1 + np.exp(-mix)) + 1e-6, y), own["norm.weight"]) @ head.T

    def twice(model, hidden, state):
        first = model.speculate(hidden, state)
        return [model.draft_logits(x) for x in (first, model.speculate(first, state, drafted=True))]

    rng = np.random.default_rng(1)
    tokens, hidden = rng.integers(0, 96, TOKENS), rng.normal(size=(TOKENS, *[4] * v4, embed.shape[1]))
    model = load_model(tmp_path / "whole", draft=True, num_hidden_layers=1)  # The block is still the one found.
    logits, selections = runner(model, twice)(tokens, hidden)
    y, wanted = plain(tokens, hidden if v4 else norm(hidden, stored["model.norm.weight"]))
    assert relative_error(logits[0], wanted) < 1e-4
    assert relative_error(logits[1], plain(tokens, y)[1]) < 1e-4
    assert selections == {}

    convert(tmp_path / "whole", tmp_path / "converted")
    raw.assert_same_bits(
        weights_of(load_model(tmp_path / "converted", draft=True, num_hidden_layers=1)), weights_of(model)
    )


def test_a_dummy_block_leaves_the_trunk_alone_and_has_its_own_caches():
    plain, drafting = (models.build(parse_config(PRESETS["tiny-v4"]), FLOAT32, draft=draft) for draft in (False, True))
    for model in plain, drafting:
        checkpoint.randomise(model, make_mesh(), progress=False)
    trunk = {name: array for name, array in weights_of(drafting).items() if not name.startswith("draft.")}
    raw.assert_same_bits(trunk, weights_of(plain))
    assert len({cache.name for cache in drafting.caches()}) == len(plain.caches()) + 1


@pytest.mark.parametrize(
    ("family", "tensors", "config", "why"),
    [
        ("v32", {}, {}, "has none"),
        ("v4", {}, {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers=0"),
        ("v3", {}, {"dspark_block_size": 5}, "DSpark, which is not supported for deepseek_v3"),
        ("v4", {"mtp.0.main_proj.weight": np.ones((4, 4), "f4")}, {}, "calls for an MTP block, .* has a DSpark"),
    ],
)
def test_no_block_is_refused(tmp_path, family, tensors, config, why):
    with pytest.raises(ValueError, match=f"{why}.*use speculative_num_steps=0"):
        load_model(raw.write(tmp_path, family, tensors, **config), draft=True)
