"""Gradients of a recorded pass. Each layer is run again, in plain JAX, with the selection and experts that it had."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from dsa_jax.attention.cache_free import CacheFreeAttention, Selection
from dsa_jax.attention.readings import Index, Selected
from dsa_jax.layers.matrix import Matrix
from dsa_jax.layers.moe import Experts, Moe
from dsa_jax.models import Model
from dsa_jax.research.experts import DifferentiableExperts
from dsa_jax.research.recording import Path, Record, is_index_cache, with_layers
from pallas_kernels.rows import Rows


class Lesson(NamedTuple):
    """What one layer that attends by top-k has to teach an indexer."""

    before: Any  # The layer's input, if the indexer is its own.
    selected: Selected
    attention: Array


def expand_matrix(matrix: Matrix, dtype: DTypeLike) -> None:
    matrix.weight.set_value(matrix.expanded(dtype))
    for name in list(matrix.arrays)[1:]:
        delattr(matrix, name)
    matrix.method = None


def _differentiable(layer: Any, dtype: DTypeLike) -> Any:
    """A copy that rounds no activations to FP8, so that gradients pass straight through quantised matrices."""
    copy = jax.tree.map(lambda leaf: leaf, layer)
    modules = [module for _, module in nnx.iter_modules(copy)]
    routed = [matrix for module in modules if isinstance(module, Experts) for matrix in (module.gate_up, module.down)]
    for module in modules:
        if isinstance(module, Moe):
            module.experts = DifferentiableExperts(module.experts)  # type: ignore[assignment]
        elif isinstance(module, Matrix) and module.quantised and module not in routed:
            expand_matrix(module, dtype)
    return copy


def _stopped(layer: Any, indexer: bool) -> Any:
    """With no gradient for its indexer's weights, or for all the others."""

    def stop(path: tuple, leaf: Array) -> Array:
        return lax.stop_gradient(leaf) if ("indexer" in jax.tree_util.keystr(path)) == indexer else leaf

    return jax.tree.map_with_path(stop, layer)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _as_result_of(function: Callable, known: Any, args: tuple) -> Any:
    """`known`, with the gradient of `function(*args)`. Only a backward pass that reaches it runs the function."""
    return known


def _keep_arguments(function: Callable, known: Any, args: tuple) -> tuple[Any, tuple]:
    def where(perturbed: bool) -> tuple:
        return jax.tree.map(lambda leaf: leaf.value if leaf.perturbed == perturbed else None, args)

    return custom_vjp_primal_tree_values(known), (where(True), where(False))


def _run_again(function: Callable, saved: tuple, cotangents: Any) -> tuple:
    cotangents = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, cotangents)
    # Or XLA may run every layer again before the backward pass begins, and hold all their activations.
    (moving, fixed), cotangents = lax.optimization_barrier((saved, cotangents))

    def of_moving(moving: tuple) -> Any:
        return function(*jax.tree.map(lambda a, b: b if a is None else a, moving, fixed, is_leaf=lambda x: x is None))

    return None, *jax.vjp(of_moving, moving)[1](cotangents)


_as_result_of.defvjp(_keep_arguments, _run_again, symbolic_zeros=True)


def hidden_states(model: Model, path: Path, tokens: Array, length: Array, records: Sequence[Record]) -> Array:
    """What the model returns, as a function of all its weights but the indexers'."""
    dtype = model.precision.dtype
    stored: dict[str, Array] = {}  # Later layers may read a layer's rows.

    def again(number: int, layer: Any, x: Any, rows: dict, tokens: Array, length: Array, choices: tuple) -> tuple:
        selected, experts = choices
        state = path.state(tokens, length, "xla")
        state.layer = number
        state.rows = dict(rows)
        state.replayed = selected
        state.replayed_experts = {number: experts}
        state.selection = Selection(None, selected)
        after = _differentiable(layer, dtype)(x, state)
        return after, {name: new for name, new in state.rows.items() if name not in rows and not is_index_cache(name)}

    def replayed(number: int, layer: Any) -> Callable:
        def call(x: Any, _: CacheFreeAttention) -> Any:
            record = records[number]
            args = _stopped(layer, indexer=True), x, dict(stored), tokens, length, (record.selected, record.experts)
            after, rows = _as_result_of(partial(again, number), (record.after, record.rows), args)
            stored.update(rows)
            return after

        return call

    return with_layers(model, replayed)(CacheFreeAttention(tokens, backend="xla"))


def lessons(model: Model, records: Sequence[Record]) -> dict[int, Lesson]:
    return {
        number: Lesson(
            None if model.config.shared_indexers[number] else record.before, record.selected, record.attention
        )
        for number, record in enumerate(records)
        if record.selected is not None and record.attention is not None
    }


class _IndexerOnly(CacheFreeAttention):
    """The rest of the layer is traced, but nothing reads its results."""

    def _score(self, index: Index, _: Any) -> Selection:
        return Selection(index)

    def attend(self, q: Rows, *, value_dim: int, **_: Any) -> Rows:  # type: ignore[override]
        return Rows(jnp.zeros((*q.spec.shape[:2], value_dim), q.spec.dtype), self.backend)


def index_loss(model: Model, tokens: Array, length: Array, taught: Mapping[int, Lesson]) -> Array:
    """As a function of the indexers' weights alone. It is averaged over tokens, and summed over layers."""

    def indexed(number: int, layer: Any, lesson: Lesson, keys: dict[str, Array]) -> tuple[Index, dict[str, Array]]:
        state = _IndexerOnly(tokens, backend="xla")
        state.layer = number
        state.rows = dict(keys)
        _differentiable(layer, model.precision.dtype)(lesson.before, state)
        return state.selection.index, {name: rows for name, rows in state.rows.items() if is_index_cache(name)}

    total = jnp.float32(0)
    keys: dict[str, Array] = {}  # A later indexer may score an earlier one's.
    for number, lesson in sorted(taught.items()):
        if lesson.before is not None:
            index, keys = indexed(number, _stopped(model.layers[number], indexer=False), lesson, keys)
        total += index.loss(lesson.selected, lesson.attention).sum()
    return total / length
