"""DeepSeek-V4.1's geometry: which layers keep compressed KV, which select from it, and which only read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from dsa_jax.config.engram import EngramConfig, read_engrams
from dsa_jax.config.fields import Fields
from dsa_jax.config.model import V4Config
from dsa_jax.config.sections import read_v4_common
from pallas_kernels.scaled_rows import Fp4Keys
from pallas_kernels.two_level import Blocks

BLOCK_SIZES = 1, 2, 4, 8, 16, 32, 64, 128  # Those that divide a page of entries.


@dataclass(frozen=True, kw_only=True)
class V41Config(V4Config):
    """`ratios` are 0, 1 or 2. A layer with a ratio reads the entries of the latest source."""

    sources: tuple[int, ...]  # The layers that keep entries and index keys.
    candidate_layer: int | None  # It finds the blocks within which later indexers choose.
    blocks: Blocks
    engrams: tuple[EngramConfig, ...]

    index_ratio: ClassVar[int] = 1  # The least.

    def source_of(self, layer: int) -> int:
        return max(source for source in self.sources if source <= layer)

    def blocks_at(self, layer: int) -> Blocks | None:
        """For an indexer that finds candidates or reads only those."""
        return self.blocks if self.candidate_layer is not None and layer >= self.candidate_layer else None

    def engram_at(self, layer: int) -> EngramConfig | None:
        return next((engram for engram in self.engrams if engram.layer == layer), None)

    @property
    def first_upper_layer(self) -> int:
        """The last source, if from there on nothing lasts but its entries and each layer's window."""
        if not self.sources or self.ratios[self.sources[-1]] > 1:
            return self.num_layers
        return self.num_layers if any(engram.layer >= self.sources[-1] for engram in self.engrams) else self.sources[-1]

    @property
    def upper_reach(self) -> int:
        upper = self.num_layers - self.first_upper_layer
        return 1 + upper * (self.window - 1) if upper else 0

    @property
    def layer_kinds(self) -> Sequence[Hashable]:
        return [
            (ratio, shared, layer in self.sources, layer == self.candidate_layer, bool(self.engram_at(layer)))
            for layer, (ratio, shared) in enumerate(zip(self.ratios, self.shared_indexers, strict=True))
        ]

    @property
    def selecting_layers(self) -> list[int]:
        return [layer for layer, ratio in enumerate(self.ratios) if ratio]

    def rows_read(self, position: int) -> float:
        entries = sum(min(position // ratio, self.indexer.top_k) for ratio in self.ratios if ratio)
        return min(position, self.window) + entries / self.num_layers


def parse(fields: Fields) -> V41Config:
    fields.choice("index_head_dim", *range(Fp4Keys.most_channels, 0, -Fp4Keys.block))
    common = read_v4_common(fields, "sqrtsoftplus", taps_outputs=False)
    layers = common["num_layers"]
    if common["head_dim"] % 32:
        fields.refuse("head_dim", "must be a multiple of 32, the channels under one scale")
    ratios = fields.per_layer("compress_ratios", layers, {0: 0, 1: 1, 2: 2})
    indexers = _layer_ids(fields, "index_source_layer_ids", layers)
    candidate_layer = fields.integer("candidate_source_layer_id", least=-1)
    config = V41Config(
        **common,
        ratios=ratios,
        sources=_layer_ids(fields, "kv_source_layer_ids", layers),
        shared_indexers=tuple(ratio > 0 and layer not in indexers for layer, ratio in enumerate(ratios)),
        candidate_layer=candidate_layer if 0 <= candidate_layer < layers else None,
        blocks=Blocks(fields.integer("candidate_block_size"), fields.integer("candidate_topk_blocks")),
        hash_layers=(False,) * layers,
        engrams=read_engrams(fields, _layer_ids(fields, "engram_layer_ids", layers), common["vocab_size"]),
    )
    _check_sources(fields, config, indexers)
    if config.candidate_layer is not None:
        _check_candidates(fields, config, indexers)
    return config


def _layer_ids(fields: Fields, key: str, layers: int) -> tuple[int, ...]:
    """Those past the last layer are dropped."""
    ids = fields.get(key)
    is_list = isinstance(ids, list | tuple) and all(type(layer) is int and layer >= 0 for layer in ids)
    if not is_list or list(ids) != sorted(set(ids)):
        fields.refuse(key, "must be a list of layers' numbers, in rising order")
    return tuple(layer for layer in ids if layer < layers)


def _check_sources(fields: Fields, config: V41Config, indexers: tuple[int, ...]) -> None:
    for layer in indexers:
        if not config.ratios[layer]:
            fields.refuse("index_source_layer_ids", f"has layer {layer}, whose compress ratio is 0")
    for layer in config.sources:
        if layer not in indexers:
            fields.refuse("index_source_layer_ids", f"lacks layer {layer}, which is in kv_source_layer_ids")
    for layer in config.selecting_layers:
        ratio = config.ratios[layer]
        if layer < min(config.sources, default=layer + 1) or config.ratios[config.source_of(layer)] != ratio:
            fields.refuse("kv_source_layer_ids", f"gives layer {layer} no latest source of its ratio, {ratio}")


def _check_candidates(fields: Fields, config: V41Config, indexers: tuple[int, ...]) -> None:
    if config.candidate_layer not in indexers or config.candidate_layer < config.sources[-1]:
        fields.refuse("candidate_source_layer_id", "must be a layer with an indexer, from the last KV source on")
    size = fields.choice("candidate_block_size", *BLOCK_SIZES)
    top_k = config.indexer.top_k
    least = -(-(top_k - 1) // size) + 1  # The newest block may hold one entry.
    if config.blocks.kept < least:
        fields.refuse("candidate_topk_blocks", f"must be at least {least}, to hold index_topk={top_k} entries")
