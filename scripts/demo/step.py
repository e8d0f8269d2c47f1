"""One training step: the losses over the engine's own modules, and Muon."""

from collections import defaultdict
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from demo import folder, text
from dsa_jax.attention import selectors
from dsa_jax.attention.cache_free import CacheFreeAttention
from dsa_jax.layers.linear import Input
from dsa_jax.model_loader import checkpoint
from pallas_kernels.common.arrays import contract
from pallas_kernels.hyper_connections import Residual
from pallas_kernels.rows import Rows, SwiGlu

GUIDED_LAYERS = 2, 3
VECTORS = "vectors"


class EveryExpert(nnx.Module):
    """`Moe` without its sort. With so few experts, it is quicker to run them all and weight the unchosen by zero."""

    def __init__(self, moe: Any) -> None:
        self.moe = moe

    @property
    def shared(self) -> Any:
        return self.moe.shared

    def __call__(self, x: Input, state: CacheFreeAttention) -> Array:
        moe, experts = self.moe, self.moe.experts
        chosen, weights = moe.router(x, state)
        shares = (jax.nn.one_hot(chosen, moe.config.experts) * weights[..., None]).sum(1)
        gate, up = jnp.unstack(contract("ti,epoi->tepo", x.plain, experts.gate_up.stored(), x.dtype), axis=2)
        inner = (SwiGlu(gate, up, experts.limit)() * shares[..., None]).astype(x.dtype)
        return contract("tei,eoi->to", inner, experts.down.stored(), x.dtype) + moe.shared(x, state)


class Detached(nnx.Module):
    """An indexer from which no gradient flows into its inputs."""

    def __init__(self, indexer: Any) -> None:
        self.indexer = indexer

    def __getattr__(self, name: str) -> Any:
        if name in ("q", "readers"):
            return getattr(self.indexer, name)
        return super().__getattribute__(name)

    def __call__(self, x: Input, q_latent: Input, state: CacheFreeAttention) -> Array:
        return self.indexer(_detached(x), _detached(q_latent), state)


def _detached(x: Input) -> Input:
    return Input(Rows(lax.stop_gradient(x.plain), x.backend))


def spliced(x: Array, update: Array, start: int, axis: int) -> Array:
    """RoPE writes in place, which `vmap` turns into a scatter. Joining the pieces is the same, and fuses."""
    before, _, after = jnp.split(x, [start, start + update.shape[axis]], axis)
    return jnp.concatenate([before, update, after], axis)


class Trainer:
    """Parameters are a stack for each shape of matrix and one vector for the rest, so Muon is a dozen products."""

    def __init__(self, config: dict[str, Any], weights: folder.Weights) -> None:
        self.config, self.shapes = config, {name: value.shape for name, value in weights.items()}
        self.fixed = {name: value for name, value in weights.items() if value.dtype != np.float32}
        self.stacks: dict[str, list[str]] = defaultdict(list)
        for name, value in weights.items():
            if name not in self.fixed:
                self.stacks[str(value.shape[-2:]) if folder.is_matrix(name, value) else VECTORS].append(name)
        matrices = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
        axes = {stack: None if stack == VECTORS else matrices for stack in self.stacks}
        self.optimiser = optax.contrib.muon(1.0, weight_decay=0.02, adam_b2=0.99, muon_weight_dimension_numbers=axes)

    def pack(self, weights: folder.Weights) -> dict[str, np.ndarray]:
        return {
            stack: np.concatenate([weights[n].reshape(-1, *self.shapes[n][-2:] * (stack != VECTORS)) for n in names])
            for stack, names in self.stacks.items()
        }

    def unpack(self, params: dict[str, Any]) -> dict[str, Any]:
        weights = dict(self.fixed)
        for stack, names in self.stacks.items():
            whole = params[stack]
            ends = np.cumsum([np.prod(self.shapes[name]) // np.prod(whole.shape[1:], dtype=int) for name in names])
            parts = (np if isinstance(whole, np.ndarray) else jnp).split(whole, ends[:-1])
            weights |= {name: part.reshape(self.shapes[name]) for name, part in zip(names, parts, strict=True)}
        return weights

    def model(self, params: dict[str, Array]) -> Any:
        model = folder.build(self.config)
        weights = self.unpack({s: p if s == VECTORS else p.astype(jnp.bfloat16) for s, p in params.items()})
        for name, variable in checkpoint.variables(model).items():
            variable.set_value(jnp.asarray(weights[name]))
        for layer in *model.layers, model.draft.layer:
            if hasattr(layer.attention, "indexer"):
                layer.attention.indexer = Detached(layer.attention.indexer)
            layer.mlp = EveryExpert(layer.mlp)
        return model

    def row(self, params: dict[str, Array], batch: text.Batch, sparse: Array) -> dict[str, Array]:
        """Losses summed over one conversation, and which of its tokens were predicted."""
        model, tokens = self.model(params), batch.tokens.astype(jnp.int32)
        following, kinds, asks = (jnp.pad(x[1:], (0, 1)) for x in (tokens, batch.kinds, batch.asks))
        weights = jnp.where(kinds >= text.DIGIT, 1.0, 0.3 * (kinds != text.GIVEN))

        def embedded(ids: Array) -> Array:  # The gradient of a gather would add up in bfloat16, one token at a time.
            table = model.embed[...].astype(jnp.bfloat16)
            return contract("tv,vh->th", jax.nn.one_hot(ids, len(table), dtype=table.dtype), table, table.dtype)

        def selector(candidates: selectors.Candidates) -> Array:
            scores = lax.stop_gradient(candidates.scores)
            return lax.cond(sparse, lambda: candidates.best(scores), lambda: candidates.visible)

        def predict(logits: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
            wanted = (logits * jax.nn.one_hot(targets, logits.shape[1])).sum(1)
            return ((jax.nn.logsumexp(logits, 1) - wanted) * weights).sum(), wanted >= logits.max(1)

        state = CacheFreeAttention(tokens, selector)
        streams = jnp.repeat(embedded(tokens)[:, None], model.streams, axis=1)
        streams = model.layers(Residual.of(streams), state).streams()
        loss, right = predict(model.logits(streams), following, weights)
        drafts = model.draft_logits(model.draft(embedded(following), streams, CacheFreeAttention(following)))
        # The block is only ever asked about tokens that the model wrote.
        draft_weights = jnp.pad(weights[1:], (0, 1)) * (kinds != text.GIVEN)
        draft_loss, draft_right = predict(drafts, jnp.pad(following[1:], (0, 1)), draft_weights)

        holders = (asks[:, None] == batch.holds) & (asks[:, None] > 0)
        on_fact = {layer: (reading.attention * holders).sum(1) for layer, reading in state.readings.items()}
        return {
            "answer": loss,
            "draft": draft_loss,
            "index": jnp.stack([(r.index_loss() * (weights + 0.02)).sum() for r in state.readings.values()]),
            "guide": -sum((jnp.log(on_fact[layer] + 1e-12) * (asks > 0)).sum() for layer in GUIDED_LAYERS),
            "on_fact": jnp.stack([mass.sum() for mass in on_fact.values()]),
            "right": right,
            "draft_right": draft_right,
        }

    def gradients(self, params: dict[str, Array], batch: text.Batch, sparse: Array) -> tuple[Any, dict[str, Array]]:
        def total(params: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
            with mock.patch.object(lax, "dynamic_update_slice_in_dim", spliced):
                rows = jax.vmap(self.row, (None, 0, None))(params, batch, sparse)
            digits = jnp.maximum((batch.asks > 0).sum(), 1)
            out = {key: value if value.dtype == bool else value.sum(0) / digits for key, value in rows.items()}
            # While attention is dense, two layers are also told where the fact is, which spares a long plateau.
            guide = jnp.where(sparse, 0, 0.2) * out["guide"]
            return out["answer"] + 0.3 * out["draft"] + out["index"].sum() + guide, out

        return jax.grad(total, has_aux=True)(params)

    def update(self, params: Any, moments: Any, grads: Any, rate: Array) -> tuple[Any, Any, Array]:
        """A step whose gradient is not finite contributes none."""
        finite = jnp.isfinite(sum(jnp.square(grad).sum() for grad in grads.values()))
        grads = jax.tree.map(lambda grad: jnp.where(finite, grad, 0), grads)
        updates, moments = self.optimiser.update(grads, moments, params)
        return jax.tree.map(lambda p, u: p + rate * u, params, updates), moments, finite
