"""DeepSeek-V4.1, for text."""

from dataclasses import replace
from functools import partial

import jax
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.deepseek_v41 import V41Config
from dsa_jax.distributed.mesh import Parallel
from dsa_jax.layers.dspark import DSpark
from dsa_jax.layers.engram import Engram
from dsa_jax.layers.hyper_connections import GatedStreams, LateHyperConnection, Residual
from dsa_jax.layers.linear import Input
from dsa_jax.layers.moe import Moe
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision
from dsa_jax.layers.shared_attention import SharedAttention
from dsa_jax.layers.stack import Layers
from dsa_jax.layers.taps import Taps, run_tapped
from dsa_jax.models.base import Model
from pallas_kernels.routing.sums import added_up
from pallas_kernels.rows import Rows


class Layer(nnx.Module):
    def __init__(self, config: V41Config, layer: int, precision: Precision) -> None:
        if engram := config.engram_at(layer):
            self.engram = Engram(engram, config, precision.dtype)
        self.attention_hc = LateHyperConnection(config)
        self.attention_norm = RmsNorm(config.hidden_size, config.eps)
        self.attention = SharedAttention(config, layer, precision)
        self.mlp_hc = LateHyperConnection(config)
        self.mlp_norm = RmsNorm(config.hidden_size, config.eps)
        self.mlp = Moe(config, precision.dtype)

    def __call__(self, x: GatedStreams, state: AttentionBackend) -> GatedStreams:
        if hasattr(self, "engram"):
            x = x._replace(residual=Residual.of(self.engram(x.streams(), state)))
        attention = partial(self.attention, state=state)
        mlp = partial(self.mlp, state=state)
        x = self.attention_hc(x, self.attention_norm, attention, self.attention.q_a_proj, state.backend)
        return self.mlp_hc(x, self.mlp_norm, mlp, self.mlp.shared.gate, state.backend)

    def store_entries(self, x: GatedStreams, state: AttentionBackend) -> None:
        """All that later tokens need of a source, once they are out of its window."""
        normed = Rows(x.collapsed(), state.backend).then(self.attention_norm.step)
        self.attention.store_entries(Input(normed), state)


class DSparkDraft(DSpark):
    def __init__(self, config: V41Config, precision: Precision) -> None:
        if config.dspark is None:
            raise ValueError("speculative_num_steps needs a drafter, but the config has no dspark_block_size")
        count = len(config.dspark.taps)
        longer = replace(config, ratios=config.ratios + (0,) * count, moe=config.dspark.moe)
        super().__init__(config, [Layer(longer, config.num_layers + n, precision) for n in range(count)], precision)
        self.streams = config.streams

    def __call__(
        self, embedded: Float[Array, "tokens hidden"], state: AttentionBackend
    ) -> Float[Array, "tokens hidden"]:
        x = GatedStreams.of(embedded, self.streams)
        for stage in self.stages:
            x = stage(x, state)
        return self.norm(x.collapsed())


class DeepseekV41(Model):
    config: V41Config

    def __init__(self, config: V41Config, precision: Precision, parallel: Parallel, draft: bool) -> None:
        super().__init__(config, precision, parallel)
        layers = [Layer(config, layer, precision) for layer in range(config.num_layers)]
        self.layers = Layers(layers, config.shared_selection_width)
        self.taps: tuple[int, ...] = ()
        if draft:
            self.draft = DSparkDraft(config, precision)
            self.taps = self.draft.config.taps

    def __call__(self, state: AttentionBackend) -> Float[Array, "tokens hidden"]:
        """With `state.upper`, the result has rows for its tokens alone."""
        x = GatedStreams.of(self.embedded(state.tokens), self.config.streams)
        run = partial(run_tapped, self.layers, depths=self.taps)
        loops = self.layers.loops
        taps: Taps = {}
        if state.upper:
            first = self.config.first_upper_layer
            x, taps = run(x, state, loops=[loop for loop in loops if loop.first < first])
            self.layers[first].store_entries(x, state)
            state = state.upper
            x, taps = jax.tree.map(lambda rows: rows[: len(state.tokens)], (added_up(x), taps))
            loops = tuple(loop for loop in loops if loop.first >= first)
        x, later = run(x, state, loops=loops)
        if self.taps:
            self.draft.extend_context(taps | later, state)
        return x.collapsed()
