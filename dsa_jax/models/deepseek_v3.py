"""DeepSeek-V3.1, V3.2, GLM-4.7-Flash and GLM-5, which differ only in their configs."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.fields import Fields
from dsa_jax.config.index_cache import mla_shared
from dsa_jax.config.model import MlaConfig
from dsa_jax.config.rope import mla_rope
from dsa_jax.config.sections import (
    has_added_indexers,
    read_common,
    read_drafter,
    read_expert_groups,
    read_indexer,
    read_mlp_kinds,
    read_moe,
)
from dsa_jax.distributed.mesh import Parallel
from dsa_jax.layers.linear import Float32Linear, Input
from dsa_jax.layers.mla import Mla
from dsa_jax.layers.moe import Mlp, Moe
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision
from dsa_jax.layers.stack import Layers
from dsa_jax.models.base import Model
from pallas_kernels.routing.sums import added_up
from pallas_kernels.rows import Rows


def parse_dense(fields: Fields) -> MlaConfig:
    config = _parse(fields, ["full_attention"])
    return _with_indexers(config, fields) if has_added_indexers(fields) else config


def parse_sparse(fields: Fields) -> MlaConfig:
    config = _parse(fields, ["indexed_attention", "deepseek_sparse_attention"])
    # The published indexers read the query's latent, so there must be one.
    return _with_indexers(replace(config, q_rank=fields.integer("q_lora_rank")), fields)


def _with_indexers(config: MlaConfig, fields: Fields) -> MlaConfig:
    indexer_rope = replace(config.rope, interleaved=fields.flag("indexer_rope_interleave", False))
    return replace(
        config,
        indexer=read_indexer(fields, indexer_rope),
        shared_indexers=mla_shared(fields, config.num_layers, config.stored_layers),
    )


def _parse(fields: Fields, layer_types: list[str]) -> MlaConfig:
    common = read_common(fields)
    layers = common["num_layers"]
    rope, softmax_gain = mla_rope(fields)
    nope_dim = fields.integer("qk_nope_head_dim")
    fields.implied("num_key_value_heads", common["heads"])
    fields.implied("qk_head_dim", nope_dim + rope.dim)
    fields.choice("swiglu_limit", None)
    if fields.has("layer_types"):
        fields.per_layer("layer_types", layers, dict.fromkeys(layer_types))
    return MlaConfig(
        **common,
        rope=rope,
        moe=read_expert_groups(fields, read_moe(fields, "sigmoid")),
        q_rank=None if fields.get("q_lora_rank") is None else fields.integer("q_lora_rank"),
        kv_rank=fields.integer("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=fields.integer("v_head_dim"),
        softmax_scale=softmax_gain * (nope_dim + rope.dim) ** -0.5,
        dense_width=fields.integer("intermediate_size"),
        dense_layers=read_mlp_kinds(fields, layers, "first_k_dense_replace", "dense", "sparse"),
        shared_indexers=(False,) * layers,
        drafter=read_drafter(fields),
    )


class Layer(nnx.Module):
    def __init__(self, config: MlaConfig, layer: int, precision: Precision) -> None:
        hidden = config.hidden_size
        dtype = precision.dtype
        self.attention_norm = RmsNorm(hidden, config.eps)
        self.attention = Mla(config, layer, precision)
        self.mlp_norm = RmsNorm(hidden, config.eps)
        self.mlp = Mlp(hidden, config.dense_width, dtype) if config.dense_layers[layer] else Moe(config, dtype)

    def __call__(self, x: Float[Array, "tokens hidden"], state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        x += self.attention(Input(Rows(x, state.backend).then(self.attention_norm.step)), state)
        return x + added_up(self.mlp(Input(Rows(x, state.backend).then(self.mlp_norm.step)), state))


class Draft(nnx.Module):
    """The MTP block: one more layer, with experts and an indexer of its own."""

    rotation: Float32Linear  # Only a rotated checkpoint has these two.
    head: Float32Linear

    def __init__(self, config: MlaConfig, precision: Precision) -> None:
        hidden = config.hidden_size
        self.embed_norm = RmsNorm(hidden, config.eps)
        self.hidden_norm = RmsNorm(hidden, config.eps)
        self.join = Float32Linear(2 * hidden, hidden, precision.dtype)
        longer = replace(
            config, dense_layers=(*config.dense_layers, False), shared_indexers=(*config.shared_indexers, False)
        )
        self.layer = Layer(longer, config.num_layers, precision)
        self.norm = RmsNorm(hidden, config.eps)

    def __call__(self, embedded: Array, hidden: Array, state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        if rotation := getattr(self, "rotation", None):
            hidden = rotation(Input(Rows(hidden, state.backend))).astype(hidden.dtype)
        both = jnp.concatenate([self.embed_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        joined = self.join(Input(Rows(both, state.backend)))
        return self.norm(self.layer(joined.astype(hidden.dtype), state))


class DeepseekV3(Model):
    def __init__(self, config: MlaConfig, precision: Precision, parallel: Parallel, draft: bool) -> None:
        super().__init__(config, precision, parallel)
        layers = [Layer(config, layer, precision) for layer in range(config.num_layers)]
        self.layers = Layers(layers, config.shared_selection_width)
        if draft:
            self.draft = Draft(config, precision)

    def __call__(self, state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        return self.layers(self.embedded(state.tokens), state)

    def speculate(
        self, hidden: Array, state: AttentionBackend, *, drafted: bool = False
    ) -> Float[Array, "tokens hidden"]:
        # As in SGLang, the block is given what the head would be, after either final norm.
        return self.draft(self.embedded(state.tokens), hidden if drafted else self.norm(hidden), state)

    def draft_logits(self, hidden: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
        return self.unembedded(hidden, getattr(self.draft, "head", None))

    def add_draft_rotation(self) -> None:
        hidden = self.config.hidden_size
        self.draft.rotation = Float32Linear(hidden, hidden, self.precision.dtype)
        self.draft.head = Float32Linear(hidden, self.config.vocab_size, self.precision.dtype, self.head.axes)
