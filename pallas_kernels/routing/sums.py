"""The weighted sum of each token's experts, left for the kernel that reads it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int


class ExpertSum(NamedTuple):
    rows: Float[Array, "rows hidden"]  # The experts' results.
    places: Int[Array, "tokens active"] | None  # Each choice's row, unless they lie in the choices' order.
    weights: Float32[Array, "tokens active"]  # Where one is zero, its place and its row are undefined.
    shared: Float[Array, "tokens hidden"]

    def total(self) -> Float[Array, "tokens hidden"]:
        """Spelled out, so that XLA fuses it into what follows."""
        rows = self.rows.reshape(*self.weights.shape, -1) if self.places is None else self.rows[self.places]
        weights = self.weights[..., None]
        terms = [jnp.where(weights[:, i] == 0, 0, rows[:, i] * weights[:, i]) for i in range(rows.shape[1])]
        total = sum(terms[1:], terms[0]) + self.shared
        info = jnp.finfo(self.shared.dtype)
        return lax.reduce_precision(total, info.nexp, info.nmant).astype(info.dtype)  # A GPU's XLA skips a mere cast.


def _is_sum(node: Any) -> bool:
    return isinstance(node, ExpertSum)


def added_up(tree: Any) -> Any:
    """With an array in place of each `ExpertSum`."""
    return jax.tree.map(lambda node: node.total() if _is_sum(node) else node, tree, is_leaf=_is_sum)


def in_form_of[T](model: T, tree: T) -> T:
    """`tree`, with its sums added up or not as those of `model` are. A loop must carry one form."""

    def convert(wanted: Any, node: Any) -> Any:
        if not _is_sum(wanted):
            return added_up(node)
        if _is_sum(node) and jax.tree.map(jnp.shape, wanted) == jax.tree.map(jnp.shape, node):
            return node
        return jax.tree.map(jnp.zeros_like, wanted)._replace(shared=added_up(node))

    return jax.tree.map(convert, model, tree, is_leaf=_is_sum)
