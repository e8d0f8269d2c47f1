"""What the GPU kernels for logits have in common."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import FP8

DIM = 128


def unsupported_reason(q: Array, keys: Array, pages: Pages | None = None) -> str | None:
    _, heads, dim = q.shape
    if not all(x.dtype in (FP8, jnp.uint8) for x in (q, keys)):
        return f"queries and keys are {q.dtype} and {keys.dtype}, not float8_e4m3fn"
    if dim != DIM or heads % 8 or heads > 128:
        return f"{heads} heads of {dim} are not a multiple of 8, up to 128, of {DIM}"
    if pages and pages.size not in (64, 128, 256):
        return f"pages of {pages.size} rows are not of 64, 128 or 256"
    return None


def in_whole_steps(keys: Array, key_scales: Array, pages: Pages | None, step: int) -> tuple[Array, Array, int]:
    """The keys and their scales, padded unless they are in pages, and the width of the logits."""
    if pages:
        return keys, key_scales, round_up(pages.capacity, step)
    width = round_up(len(keys), step)
    return pad_to(keys, width), pad_to(key_scales, width), width


def share(length: Array, step: int, split: Array, splits: int, least: int) -> tuple[Array, Array]:
    """The first step and the number of steps of one of `splits` shares, each of which takes at least `least`."""
    steps = lax.div(length + step - 1, step)
    each = jnp.maximum(lax.div(steps + splits - 1, splits), least)
    return split * each, jnp.minimum(each, steps - split * each)
