"""DeepSeek-V3.1, V3.2 and GLM-5, which differ only in their configs."""

from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.config import MlaConfig
from dsa_jax.layers.mla import Mla
from dsa_jax.layers.moe import Mlp, Moe
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision
from dsa_jax.models.base import Model
from dsa_jax.state import State


class Layer(nnx.Module):
    def __init__(self, config: MlaConfig, layer: int, precision: Precision) -> None:
        hidden, dtype = config.hidden_size, precision.dtype
        self.attention_norm = RmsNorm(hidden, config.eps)
        self.attention = Mla(config, layer, precision)
        self.mlp_norm = RmsNorm(hidden, config.eps)
        self.mlp = Mlp(hidden, config.dense_width, dtype) if config.dense_layers[layer] else Moe(config, dtype)

    def __call__(self, x: Float[Array, "tokens hidden"], state: State) -> Float[Array, "tokens hidden"]:
        x += self.attention(self.attention_norm(x), state)
        return x + self.mlp(self.mlp_norm(x), state)


class DeepseekV3(Model):
    def __init__(self, config: MlaConfig, precision: Precision) -> None:
        super().__init__(config, precision)
        self.layers = nnx.List([Layer(config, layer, precision) for layer in range(config.num_layers)])

    def __call__(self, state: State) -> Float[Array, "tokens hidden"]:
        x = self.embed[...][state.tokens]
        for layer in self.layers:
            x = layer(x, state)
        return x
