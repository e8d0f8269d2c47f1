"""The definition of routing, which is also its XLA path."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.stacks import Weight, read


@dataclass(frozen=True)
class Rule:
    """Only experts of the `kept_groups` groups with the best two scores can be chosen."""

    active: int
    scoring: Literal["sigmoid", "sqrtsoftplus"]
    normalise: bool
    scale: float
    groups: int = 1
    kept_groups: int = 1


def route(logits: Array, bias: Weight | None, chosen: Array | None, real: Array, rule: Rule) -> tuple[Array, Array]:
    scores = jax.nn.sigmoid(logits) if rule.scoring == "sigmoid" else jnp.sqrt(jax.nn.softplus(logits))
    if chosen is None:
        assert bias is not None
        chosen = _choose(scores + read(bias), rule)
    weights = jnp.take_along_axis(scores, chosen, axis=1)
    if rule.normalise:
        weights /= weights.sum(1, keepdims=True) + 1e-20
    return jnp.where(real[:, None], chosen, logits.shape[1]), jnp.where(real[:, None], weights * rule.scale, 0)


def _choose(scores: Array, rule: Rule) -> Array:
    if rule.kept_groups < rule.groups:
        grouped = scores.reshape(len(scores), rule.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(-1), rule.kept_groups)
        kept = (best[..., None] == jnp.arange(rule.groups)).any(1)
        scores = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, rule.active)[1]
