"""GLM-5.3-Flash's language model: recurrent layers, with sparse attention over pools of tokens between them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.fields import Fields
from dsa_jax.config.index_cache import SCHEDULES, mla_shared
from dsa_jax.config.model import IndexerConfig, MlaConfig, RopeConfig, Sharded
from dsa_jax.config.sections import (
    read_common,
    read_drafter,
    read_expert_groups,
    read_indexer,
    read_mlp_kinds,
    read_moe,
)
from dsa_jax.distributed.mesh import Parallel
from dsa_jax.layers.hyper_connections import HyperConnection, Residual, Streams
from dsa_jax.layers.indexer import Indexer
from dsa_jax.layers.kda import Kda, KdaConfig
from dsa_jax.layers.matrix import Matrix
from dsa_jax.layers.mla import Mla
from dsa_jax.layers.moe import Mlp, Moe
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision
from dsa_jax.layers.stack import Layers
from dsa_jax.models.base import Model
from dsa_jax.models.deepseek_v3 import Draft
from pallas_kernels.kda.inputs import LOWEST_DECAY

POOL = 4  # Tokens that share an index key.
NO_ROPE = RopeConfig(dim=0, theta=1.0)
IS_RECURRENT = {
    "linear_attention": True,
    "deepseek_sparse_attention": False,
    "indexed_attention": False,
    "full_attention": False,
}


@dataclass(frozen=True, kw_only=True)
class Glm5NextConfig(MlaConfig):
    indexer: IndexerConfig  # Its `top_k` counts pools.
    kda: KdaConfig
    recurrent_layers: tuple[bool, ...]
    sinkhorn_rounds: int
    hc_eps: float

    index_ratio: ClassVar[int] = POOL

    @property
    def layer_kinds(self) -> Sequence[Hashable]:
        return list(zip(super().layer_kinds, self.recurrent_layers, strict=True))

    @property
    def selecting_layers(self) -> list[int]:
        return [layer for layer, recurrent in enumerate(self.recurrent_layers) if not recurrent]

    def rows_read(self, position: int) -> float:
        return min(position, POOL * self.indexer.top_k) * len(self.selecting_layers) / self.num_layers

    def sharded_sizes(self) -> list[Sharded]:
        return [*super().sharded_sizes(), Sharded("linear_num_heads", self.kda.heads, "heads")]


def parse(fields: Fields) -> Glm5NextConfig:
    common = read_common(fields)
    layers = common["num_layers"]
    fields.choice("qk_rope_head_dim", 0)
    for key in "mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail":
        fields.choice(key, True)
    nope_dim = fields.integer("qk_nope_head_dim")
    fields.implied("num_key_value_heads", common["heads"])
    recurrent = tuple(layer % 4 != 3 for layer in range(layers))
    if fields.has("layer_types"):
        recurrent = fields.per_layer("layer_types", layers, IS_RECURRENT)
    moe = read_expert_groups(fields, read_moe(fields, "sigmoid"))
    return Glm5NextConfig(
        **common,
        rope=NO_ROPE,
        moe=replace(moe, swiglu_limit=fields.number("swiglu_limit")),
        q_rank=fields.integer("q_lora_rank"),
        kv_rank=fields.integer("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=fields.integer("v_head_dim"),
        softmax_scale=nope_dim**-0.5,
        dense_width=fields.integer("intermediate_size"),
        dense_layers=read_mlp_kinds(fields, layers, "first_k_dense_replace", "dense", "sparse"),
        indexer=_indexer(fields),
        shared_indexers=_shared_indexers(fields, recurrent, common["stored_layers"]),
        kda=_kda(fields),
        recurrent_layers=recurrent,
        streams=fields.integer("hc_mult"),
        sinkhorn_rounds=fields.integer("hc_sinkhorn_iters"),
        hc_eps=fields.number("hc_eps"),
        drafter=read_drafter(fields),
    )


def _indexer(fields: Fields) -> IndexerConfig:
    fields.choice("index_kpool", POOL)
    indexer = read_indexer(fields, NO_ROPE)
    if indexer.top_k % POOL:
        fields.refuse("index_topk", f"counts tokens, so it must be a multiple of index_kpool={POOL}")
    return replace(indexer, top_k=indexer.top_k // POOL)


def _shared_indexers(fields: Fields, recurrent: Sequence[bool], stored_layers: int) -> tuple[bool, ...]:
    """A schedule has an entry for every layer, but those of recurrent layers mean nothing."""
    listed = mla_shared(fields, len(recurrent), stored_layers)
    selecting = [layer for layer, is_recurrent in enumerate(recurrent) if not is_recurrent]
    if selecting and listed[selecting[0]]:
        key = next(filter(fields.has, SCHEDULES), "index_topk_freq")
        fields.refuse(key, f"makes layer {selecting[0]} shared, but no earlier layer has a selection for it")
    return tuple(shared and layer in selecting for layer, shared in enumerate(listed))


def _kda(fields: Fields) -> KdaConfig:
    section = fields.section("linear_attn_config")

    def place(inner: str, outer: str) -> tuple[Fields, str]:
        """As in transformers, the section wins."""
        return (section, inner) if section.has(inner) else (fields, outer)

    where, key = place("gate_lower_bound", "linear_lower_bound")
    bound: Any = where.get(key)
    if type(bound) not in (int, float) or not LOWEST_DECAY <= bound < 0:
        where.refuse(key, f"is not supported; use a negative number of at least {LOWEST_DECAY}")
    return KdaConfig(
        heads=Fields.integer(*place("num_heads", "linear_num_heads")),
        dim=Fields.integer(*place("head_dim", "linear_head_dim")),
        taps=Fields.integer(*place("short_conv_kernel_size", "linear_conv_kernel_dim")),
        lower_bound=float(bound),
    )


class Layer(nnx.Module):
    attention: Kda | Mla
    mlp: Mlp | Moe

    def __init__(self, config: Glm5NextConfig, layer: int, precision: Precision, parallel: Parallel) -> None:
        hidden = config.hidden_size
        self.attention_hc = HyperConnection(config)
        self.attention_norm = RmsNorm(hidden, config.eps)
        if config.recurrent_layers[layer]:
            name = f"layers.{layer}.attention"
            self.attention = Kda(name, config.kda, hidden, config.eps, precision, parallel.size("heads"))
        else:
            self.attention = Mla(config, layer, precision)
        self.mlp_hc = HyperConnection(config)
        self.mlp_norm = RmsNorm(hidden, config.eps)
        if config.dense_layers[layer]:
            self.mlp = Mlp(hidden, config.dense_width, precision.dtype, config.moe.swiglu_limit)
        else:
            self.mlp = Moe(config, precision.dtype)

    def __call__(self, x: Residual, state: AttentionBackend) -> Residual:
        attention = partial(self.attention, state=state)
        reader = self.attention.q_proj if isinstance(self.attention, Kda) else self.attention.q_a_proj
        x = self.attention_hc(x, self.attention_norm, attention, reader, state.backend)
        reader = self.mlp.gate if isinstance(self.mlp, Mlp) else self.mlp.shared.gate
        return self.mlp_hc(x, self.mlp_norm, partial(self.mlp, state=state), reader, state.backend)


class Glm5Next(Model):
    def __init__(self, config: Glm5NextConfig, precision: Precision, parallel: Parallel, draft: bool) -> None:
        super().__init__(config, precision, parallel)
        layers = [Layer(config, layer, precision, parallel) for layer in range(config.num_layers)]
        self.layers = Layers(layers, config.shared_selection_width)
        if draft:  # It has plain residuals, as GLM-5's has.
            self.draft = Draft(config, precision)
        for _, module in nnx.iter_modules(self):
            if isinstance(module, Kda | Indexer):
                for matrix in vars(module).values():
                    if isinstance(matrix, Matrix):
                        matrix.published_plain = True

    def __call__(self, state: AttentionBackend) -> Streams:
        streams = jnp.repeat(self.embedded(state.tokens)[:, None], self.config.streams, axis=1)
        return self.layers(Residual.of(streams), state).streams()

    def abstract_hidden(self, tokens: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((tokens, self.config.streams, self.config.hidden_size), self.precision.dtype)

    def logits(self, hidden: Streams) -> Float[Array, "tokens vocab"]:
        return super().logits(hidden.mean(1))

    def speculate(
        self, hidden: Array, state: AttentionBackend, *, drafted: bool = False
    ) -> Float[Array, "tokens hidden"]:
        return self.draft(self.embedded(state.tokens), hidden if drafted else self.norm(hidden.mean(1)), state)

    def draft_logits(self, hidden: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
        return self.unembedded(hidden)
