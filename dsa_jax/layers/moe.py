"""Feed-forward layers: a SwiGLU MLP, and a mixture of experts with its routers."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.collectives import total
from dsa_jax.config import Config, MoeConfig
from dsa_jax.layers.dispatch import mix
from dsa_jax.layers.linear import Float32Linear, Linear
from dsa_jax.layers.matrix import Matrix
from dsa_jax.layers.params import param
from dsa_jax.state import State
from pallas_kernels.dispatch import Backend
from pallas_kernels.grouped_matmul import grouped_matmul


def swiglu(gate: Array, up: Array, limit: float | None) -> Array:
    if limit is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


class Mlp(nnx.Module):
    def __init__(self, hidden: int, width: int, dtype: DTypeLike, limit: float | None = None) -> None:
        self.gate = Linear(hidden, width, dtype, ["mlp"])
        self.up = Linear(hidden, width, dtype, ["mlp"])
        self.down = Linear(width, hidden, dtype, [None, "mlp"])
        self.limit = limit

    def __call__(
        self, x: Float[Array, "tokens hidden"], state: State, *, summed: bool = True
    ) -> Float[Array, "tokens hidden"]:
        inner = swiglu(self.gate(x, state.backend), self.up(x, state.backend), self.limit)
        return self.down(inner, state.backend, summed=summed)


class Router(nnx.Module):
    """Chooses experts by biased score, or from a table of token ids, and weights them by unbiased score."""

    def __init__(self, config: Config, hashed: bool) -> None:
        self.config, self.hashed = config.moe, hashed
        self.score = Float32Linear(config.hidden_size, config.moe.experts, jnp.float32)
        if hashed:
            self.table = nnx.Variable(jax.ShapeDtypeStruct((config.vocab_size, config.moe.active), jnp.int32), axes=())
        else:
            # Real biases differ by less than bfloat16 can tell apart.
            self.bias = param((config.moe.experts,), jnp.float32)

    def __call__(
        self, x: Float[Array, "tokens hidden"], tokens: Int[Array, " tokens"]
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        config, logits = self.config, self.score(x)
        scores = jax.nn.sigmoid(logits) if config.scoring == "sigmoid" else jnp.sqrt(jax.nn.softplus(logits))
        chosen = self.table[...][tokens] if self.hashed else _choose(scores + self.bias[...], config)
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        if config.normalise:
            weights /= weights.sum(1, keepdims=True) + 1e-20
        return chosen, weights * config.scale


def _choose(scores: Float[Array, "tokens experts"], config: MoeConfig) -> Int[Array, "tokens active"]:
    if config.kept_groups < config.groups:
        grouped = scores.reshape(len(scores), config.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(-1), config.kept_groups)
        kept = (best[..., None] == jnp.arange(config.groups)).any(1)
        scores = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, config.active)[1]


class Experts(nnx.Module):
    def __init__(self, config: MoeConfig, hidden: int, dtype: DTypeLike) -> None:
        # Gate and up have an axis of their own, so that no block of scales spans both, whatever the width.
        self.gate_up = Matrix((config.experts, 2, config.width, hidden), dtype, ["experts", None, "expert_mlp"])
        self.down = Matrix((config.experts, hidden, config.width), dtype, ["experts", None, "expert_mlp"])
        self.limit = config.swiglu_limit

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        tokens: Int[Array, " rows"],
        sizes: Int[Array, " experts"],
        backend: Backend,
    ) -> Float[Array, "rows hidden"]:
        """Each expert takes the next `sizes[expert]` of `tokens`."""
        gate_up = grouped_matmul(self.gate_up.operand(x)[tokens], self.gate_up.stored(), sizes, backend=backend)
        gate, up = map(self.gate_up.result, jnp.split(gate_up, 2, axis=-1))
        inner = self.down.operand(swiglu(gate, up, self.limit))
        return grouped_matmul(inner, self.down.stored(), sizes, backend=backend)


class Moe(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, hashed: bool = False) -> None:
        moe, hidden = config.moe, config.hidden_size
        self.config = moe
        self.router = Router(config, hashed)
        self.experts = Experts(moe, hidden, dtype)
        self.shared = Mlp(hidden, moe.shared_width, dtype, moe.swiglu_limit)

    def __call__(self, x: Float[Array, "tokens hidden"], state: State) -> Float[Array, "tokens hidden"]:
        chosen, weights = self.router(x, state.tokens)
        chosen = jnp.where(state.real[:, None], chosen, self.config.experts)
        routed = mix(partial(self.experts, backend=state.backend), x, chosen, weights, self.config.experts)
        routed = jnp.where(state.real[:, None], routed, 0)
        return total((routed + self.shared(x, state, summed=False)).astype(x.dtype), "mlp")
