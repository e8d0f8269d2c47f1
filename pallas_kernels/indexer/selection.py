"""How each back end joins paged logits and top-k."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import dispatch
from pallas_kernels.common.arrays import map_tiles
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import as_values
from pallas_kernels.indexer import reference, sm80, sm90, tpu, xla
from pallas_kernels.indexer.gather import GatherPlan
from pallas_kernels.indexer.widths import map_tiles_by_width
from pallas_kernels.topk import top_k

SCORE_BYTES = 2**30  # The most that a selection holds of scores at once.


class Selection(NamedTuple):
    """The arguments of `select`."""

    q: Array
    keys: Array
    key_scales: Array
    weights: Array
    lengths: Array
    k: int
    pages: Pages
    plan: GatherPlan | None
    backend: dispatch.Backend  # For top-k, which makes its own choice.


def _per_token(s: Selection) -> tuple[Array, ...]:
    return s.q, s.weights, s.lengths, s.pages.requests


def _select_tile(s: Selection, logits: Callable[..., Array], width: int, per_token: tuple[Array, ...]) -> Array:
    q, weights, lengths, requests = per_token
    pages = replace(s.pages, table=s.pages.table[:, : width // s.pages.size], requests=requests)
    return top_k(logits(q, s.keys, s.key_scales, weights, lengths, pages), lengths, s.k, backend=s.backend)


def _on_gpu(s: Selection, logits: Callable[..., Array]) -> Array:
    tile = partial(_select_tile, s, logits)
    return map_tiles_by_width(tile, _per_token(s), s.lengths, s.pages.capacity, SCORE_BYTES // 4)


def on_sm90(s: Selection) -> Array:
    gathered = sm90.gather(s.keys, s.key_scales, s.plan, s.pages)
    return _on_gpu(s, partial(sm90.index_logits, gathered=gathered))


def on_sm80(s: Selection) -> Array:
    """It reads a page as quickly as it would a copy, so it has no use for the plan."""
    return _on_gpu(s, sm80.index_logits)


def on_tpu(s: Selection) -> Array:
    """It copies whole pages to VMEM either way, so it has no use for the plan."""
    tile = partial(_select_tile, s, tpu.index_logits, s.pages.capacity)
    return map_tiles(tile, _per_token(s), SCORE_BYTES // (4 * tpu.padded_width(s.pages.capacity)))


def in_xla(s: Selection) -> Array:
    dispatch.note(dispatch.Choice("topk", "xla", "it is merged into the XLA indexer"))
    # XLA gains nothing from the copy, and would make it at the page table's full width.
    plan = s.plan if s.plan and s.plan.forced else None
    return xla.select(s.q, s.keys, s.key_scales, s.weights, s.lengths, s.k, s.pages, plan)


def by_definition(s: Selection) -> Array:
    rows = s.pages.rows(jnp.arange(s.pages.capacity)[None])
    scores = reference.index_logits(as_values(s.q), as_values(s.keys[rows]), s.key_scales[rows], s.weights)
    return top_k(scores, s.lengths, s.k, backend=s.backend)
