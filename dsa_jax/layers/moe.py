"""Feed-forward layers: a SwiGLU MLP, and a mixture of experts with its routers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.model import MlaConfig, MoeConfig, V4Config
from dsa_jax.distributed.collectives import all_reduce, parts
from dsa_jax.distributed.expert_dispatch import Activations, dispatch_and_combine
from dsa_jax.layers.linear import Float32Linear, Input, Linear
from dsa_jax.layers.matrix import Matrix
from dsa_jax.layers.params import param
from pallas_kernels.common.stacks import read
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import BLOCK, QuantisedActivations
from pallas_kernels.grouped_matmul.routed import expert_rows, in_order
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.gated import GATED
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.projections import project
from pallas_kernels.routing import Rule, route
from pallas_kernels.routing.sums import ExpertSum
from pallas_kernels.rows import Rows, SwiGlu


def _gate(first: Matrix, down: Matrix, limit: float | None, backend: Backend) -> Gate | None:
    """Where nothing but SwiGLU and the kernels' own rounding lies between the two products."""
    method = down.method
    if method is None or method.ue8m0 is None or first.straddle or down.straddle:
        return None
    return Gate(limit, method.ue8m0) if method.rounding_block(backend) == BLOCK else None


class Mlp(nnx.Module):
    def __init__(self, hidden: int, width: int, dtype: DTypeLike, limit: float | None = None) -> None:
        self.gate = Linear(hidden, width, dtype, ["mlp"])
        self.up = Linear(hidden, width, dtype, ["mlp"])
        self.down = Linear(width, hidden, dtype, [None, "mlp"])
        self.limit = limit

    @jax.named_scope("mlp")
    def __call__(self, x: Input, state: AttentionBackend, *, summed: bool = True) -> Float[Array, "tokens hidden"]:
        if inner := self._in_one_launch(x):
            (out,) = project([Product(inner, self.down.stored(), x.dtype)], state.backend)
            return all_reduce(out, "mlp") if summed else out
        x.feed(self.gate, self.up)
        return self.down(Input(Rows(SwiGlu(self.gate(x), self.up(x), self.limit), state.backend)), summed=summed)

    def _in_one_launch(self, x: Input) -> QuantisedActivations | None:
        """The operand of `down`, if a kernel can make it."""
        if (gate := _gate(self.gate, self.down, self.limit, x.backend)) is None:
            return None
        args = x.operand(self.gate), [self.gate.stored(), self.up.stored()], gate
        kernel = GATED.kernel(*args, backend=x.backend)
        return kernel(*args) if kernel else None


class Router(nnx.Module):
    """Chooses experts by biased score, or from a table of token ids, and weights them by unbiased score."""

    def __init__(self, config: MlaConfig | V4Config, hashed: bool) -> None:
        moe = config.moe
        self.hashed = hashed
        self.rule = Rule(moe.active, moe.scoring, moe.normalise, moe.scale, moe.groups, moe.kept_groups)
        self.score = Float32Linear(config.hidden_size, config.moe.experts, jnp.float32)
        if hashed:
            self.table: Any = nnx.Variable(
                jax.ShapeDtypeStruct((config.vocab_size, config.moe.active), jnp.int32), axes=()
            )
        else:
            # Real biases differ by less than bfloat16 can tell apart.
            self.bias = param((config.moe.experts,), jnp.float32)

    def __call__(
        self, x: Input, state: AttentionBackend
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        """Padding chooses the expert after the last, with no weight."""
        logits = self.score.in_parts(x)
        real = state.per_step("real as integers", lambda: state.real.astype(jnp.int32))
        if self.hashed:
            chosen = read(self.table.get_value())[state.tokens]
            chosen, weights = route(logits, real, self.rule, chosen=chosen, backend=state.backend)
        else:
            chosen, weights = route(logits, real, self.rule, bias=self.bias.get_value(), backend=state.backend)
        if (replayed := state.replayed_experts.get(state.layer)) is not None:
            chosen = jnp.where(replayed >= 0, replayed, jnp.minimum(chosen, logits.shape[-1] - 1))
            chosen, weights = route(logits, real, self.rule, chosen=chosen, backend=state.backend)
        state.routed_experts[state.layer] = chosen
        return chosen, weights


class Experts(nnx.Module):
    def __init__(self, config: MoeConfig, hidden: int, dtype: DTypeLike) -> None:
        # Gate and up have an axis of their own, so that no block of scales spans both, whatever the width.
        self.gate_up = Matrix((config.experts, 2, config.width, hidden), dtype, ["experts", None, "expert_mlp"])
        self.down = Matrix((config.experts, hidden, config.width), dtype, ["experts", None, "expert_mlp"])
        self.limit = config.swiglu_limit

    def __call__(
        self, x: Activations, chosen: Int[Array, "tokens n"], backend: Backend
    ) -> Float[Array, "tokens n hidden"]:
        return in_order(*self.rows(x, chosen, backend), chosen)

    @jax.named_scope("experts")
    def rows(self, x: Activations, chosen: Int[Array, "tokens n"], backend: Backend) -> tuple[Array, Array | None]:
        """As `expert_rows` gives them. `x` is the operand of `gate_up`."""

        def activate(gate_up: Array) -> Array | QuantisedActivations:
            gate, up = gate_up, None
            if self.gate_up.straddle:
                gate, up = map(self.gate_up.result, jnp.split(gate_up, 2, axis=-1))
            return Input(Rows(SwiGlu(gate, up, self.limit), backend)).operand(self.down)

        rounded = isinstance(x, QuantisedActivations)
        gate = _gate(self.gate_up, self.down, self.limit, backend) if rounded else None
        return expert_rows(x, chosen, self.gate_up.stored(), activate, self.down.stored(), backend, gate)


class Moe(nnx.Module):
    def __init__(self, config: MlaConfig | V4Config, dtype: DTypeLike, hashed: bool = False) -> None:
        moe = config.moe
        hidden = config.hidden_size
        self.config = moe
        self.router = Router(config, hashed)
        self.experts = Experts(moe, hidden, dtype)
        self.shared = Mlp(hidden, moe.shared_width, dtype, moe.swiglu_limit)

    @jax.named_scope("moe")
    def __call__(self, x: Input, state: AttentionBackend) -> Float[Array, "tokens hidden"] | ExpertSum:
        """A sum that needs no other device may be left to its reader."""
        chosen, weights = self.router(x, state)
        rows = x.operand(self.experts.gate_up)
        if state.defers_sums and parts("peers") == parts("mlp") == 1:
            return ExpertSum(*self.experts.rows(rows, chosen, x.backend), weights, self.shared(x, state))
        run = partial(self.experts, backend=x.backend)
        routed = dispatch_and_combine(run, rows, chosen, weights, self.config.experts, state.ragged_ranks)
        return all_reduce((routed + self.shared(x, state, summed=False)).astype(x.dtype), "mlp")
