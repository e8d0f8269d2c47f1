"""FP8 indexer logits on Hopper: which kernel runs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.arrays import pad_to
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import as_values
from pallas_kernels.indexer import sm90_decode, sm90_gather, sm90_prefill
from pallas_kernels.indexer.gather import Gathered, GatherPlan
from pallas_kernels.indexer.gpu import in_whole_steps
from pallas_kernels.indexer.sm90_keys import Keys

STEP = max(sm90_prefill.STEP, sm90_decode.STEP)  # The kernels read and write whole steps.


def gather(
    keys: Array, scales: Array, plan: GatherPlan | None, pages: Pages, interpret: bool = False
) -> Gathered | None:
    return sm90_gather.gather(keys, scales, plan, pages.size, STEP, interpret) if plan else None


@partial(jax.jit, static_argnames="interpret")
def index_logits(
    q: Array,
    keys: Array,
    key_scales: Array,
    weights: Array,
    lengths: Array,
    pages: Pages | None = None,
    gathered: Gathered | None = None,
    *,
    interpret: bool = False,
) -> Array:
    """With pages, the result can be a little wider than their capacity."""
    entries = pages.capacity if pages else len(keys)
    keys, key_scales, width = in_whole_steps(keys, key_scales, pages, STEP)
    weights = weights.astype(jnp.float32)
    source = Keys(keys, key_scales, pages, gathered)
    if interpret:
        q, source = jax.tree.map(as_values, (q, source))
    shared_keys = len(q) > 1 and not (pages and pages.decode)
    heads = next((heads for heads in sm90_prefill.HEADS if heads >= q.shape[1]), None)
    if shared_keys and heads and not interpret:
        q = pad_to(q, heads, axis=1)
        weights = pad_to(weights, heads, axis=1)
        scores = sm90_prefill.index_logits(q, source, weights, lengths, width)
    else:
        scores = sm90_decode.index_logits(q, source, weights, lengths, width, interpret)
    return scores if pages else scores[:, :entries]
