"""DeepSeek-V4."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.fields import Fields
from dsa_jax.config.index_cache import v4_shared
from dsa_jax.config.model import V4Config
from dsa_jax.config.sections import read_mlp_kinds, read_v4_common
from dsa_jax.distributed.mesh import Parallel
from dsa_jax.layers.compressed_attention import CompressedAttention
from dsa_jax.layers.dspark import DSpark
from dsa_jax.layers.hyper_connections import HyperConnection, HyperHead, Residual, Streams
from dsa_jax.layers.linear import Input, Linear
from dsa_jax.layers.moe import Moe
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision
from dsa_jax.layers.stack import Layers
from dsa_jax.layers.taps import run_tapped
from dsa_jax.models.base import Model
from pallas_kernels.rows import Rows

RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def parse(fields: Fields) -> V4Config:
    common = read_v4_common(fields, "sqrtsoftplus", "sigmoid", taps_outputs=True)
    layers = common["num_layers"]
    ratios = _ratios(fields, layers)
    return V4Config(
        **common,
        ratios=ratios,
        shared_indexers=v4_shared(fields, ratios, _stored_c4_layers(fields, common["stored_layers"])),
        hash_layers=read_mlp_kinds(fields, layers, "num_hash_layers", "hash_moe", "moe"),
    )


def _ratios(fields: Fields, layers: int) -> tuple[int, ...]:
    rates = fields.section("compress_rates")
    for kind in rates.raw:
        if kind not in RATIOS:
            rates.refuse(kind, "is not a supported kind of layer")
        rates.choice(kind, RATIOS[kind])
    fields.choice("compress_rate_csa", 4)
    fields.choice("compress_rate_hca", 128)
    if fields.has("layer_types"):
        return fields.per_layer("layer_types", layers, RATIOS)
    if fields.has("compress_ratios"):
        return fields.per_layer("compress_ratios", layers, {ratio: ratio for ratio in RATIOS.values()})
    return tuple(4 if layer > 2 and layer % 2 else 128 for layer in range(layers))


def _stored_c4_layers(fields: Fields, stored_layers: int) -> int:
    listed = fields.raw.get("layer_types") or fields.raw.get("compress_ratios") or _ratios(fields, stored_layers)
    return sum(kind in (4, "compressed_sparse_attention") for kind in listed[:stored_layers])


class Layer(nnx.Module):
    def __init__(self, config: V4Config, layer: int, precision: Precision) -> None:
        self.attention_hc = HyperConnection(config)
        self.attention_norm = RmsNorm(config.hidden_size, config.eps)
        self.attention = CompressedAttention(config, layer, precision)
        self.mlp_hc = HyperConnection(config)
        self.mlp_norm = RmsNorm(config.hidden_size, config.eps)
        self.mlp = Moe(config, precision.dtype, hashed=config.hash_layers[layer])

    def __call__(self, x: Residual, state: AttentionBackend) -> Residual:
        attention = partial(self.attention, state=state)
        mlp = partial(self.mlp, state=state)
        x = self.attention_hc(x, self.attention_norm, attention, self.attention.q_a_proj, state.backend)
        return self.mlp_hc(x, self.mlp_norm, mlp, self.mlp.shared.gate, state.backend)


def _draft_layers(config: V4Config, count: int, precision: Precision) -> list[Layer]:
    """They come after the model's own, are window-only, and route by score."""
    longer = replace(
        config,
        ratios=config.ratios + (0,) * count,
        hash_layers=config.hash_layers + (False,) * count,
        shared_indexers=config.shared_indexers + (False,) * count,
    )
    return [Layer(longer, config.num_layers + number, precision) for number in range(count)]


class Draft(nnx.Module):
    """The MTP block."""

    def __init__(self, config: V4Config, precision: Precision) -> None:
        hidden = config.hidden_size
        self.embed_norm = RmsNorm(hidden, config.eps)
        self.hidden_norm = RmsNorm(hidden, config.eps)
        self.from_embed = Linear(hidden, hidden, precision.dtype)
        self.from_hidden = Linear(hidden, hidden, precision.dtype)
        (self.layer,) = _draft_layers(config, 1, precision)
        self.head_hc = HyperHead(config)
        self.norm = RmsNorm(hidden, config.eps)

    def __call__(self, embedded: Float[Array, "tokens hidden"], streams: Streams, state: AttentionBackend) -> Streams:
        rows = Rows(streams.reshape(-1, streams.shape[-1]), state.backend).then(self.hidden_norm.step)
        added = self.from_embed(Input(Rows(embedded, state.backend).then(self.embed_norm.step)))
        joined = self.from_hidden(Input(rows)).reshape(streams.shape) + added[:, None]
        return self.layer(Residual.of(joined), state).streams()


class DSparkDraft(DSpark):
    def __init__(self, config: V4Config, precision: Precision) -> None:
        assert config.dspark
        stages = _draft_layers(replace(config, moe=config.dspark.moe), len(config.dspark.taps), precision)
        super().__init__(config, stages, precision)
        self.streams = config.streams
        self.head_hc = HyperHead(config)

    def __call__(
        self, embedded: Float[Array, "tokens hidden"], state: AttentionBackend
    ) -> Float[Array, "tokens hidden"]:
        x = Residual.of(jnp.repeat(embedded[:, None], self.streams, axis=1))
        for stage in self.stages:
            x = stage(x, state)
        return self.norm(self.head_hc(x.streams()))


class DeepseekV4(Model):
    draft: Any

    def __init__(self, config: V4Config, precision: Precision, parallel: Parallel, draft: bool) -> None:
        super().__init__(config, precision, parallel)
        self.streams = config.streams
        layers = [Layer(config, layer, precision) for layer in range(config.num_layers)]
        self.layers = Layers(layers, config.shared_selection_width)
        self.head_hc = HyperHead(config)
        self.taps = config.dspark.taps if draft and config.dspark else ()
        if draft:
            self.draft = DSparkDraft(config, precision) if config.dspark else Draft(config, precision)

    def __call__(self, state: AttentionBackend) -> Streams:
        x = Residual.of(jnp.repeat(self.embedded(state.tokens)[:, None], self.streams, axis=1))
        x, taps = run_tapped(self.layers, x, state, self.taps)
        if self.taps:
            self.draft.extend_context(taps, state)
        return x.streams()

    def abstract_hidden(self, tokens: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((tokens, self.streams, self.config.hidden_size), self.precision.dtype)

    def logits(self, hidden: Streams) -> Float[Array, "tokens vocab"]:
        return super().logits(self.head_hc(hidden))

    def speculate(self, hidden: Streams, state: AttentionBackend, *, drafted: bool = False) -> Streams:
        return self.draft(self.embedded(state.tokens), hidden, state)

    def draft_logits(self, hidden: Streams) -> Float[Array, "tokens vocab"]:
        return self.unembedded(self.draft.norm(self.draft.head_hc(hidden)))
