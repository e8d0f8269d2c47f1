"""Routing in one launch. A block scores one token's experts, and lane i of its first warp ends with the i-th best."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP, Values
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.routing.reference import Rule

TAKEN = -(2**31)


def unsupported_reason(logits: Array, rule: Rule) -> str | None:
    experts = logits.shape[-1]
    if experts % WARP or experts > 512 or rule.active > WARP or WARP % rule.groups:
        return f"{experts} experts in {rule.groups} groups do not spread over a warp"
    return None


def _score(logit: Array, rule: Rule) -> Array:
    if rule.scoring == "sigmoid":
        return 1 / (1 + jnp.exp(-logit))
    small = jnp.exp(-jnp.abs(logit))
    rounded = (1 + small) - 1  # The ratio below undoes this rounding, as log1p would.
    log1p = jnp.where(rounded == 0, small, jnp.log(1 + small) * small / rounded)
    return jnp.sqrt(jnp.maximum(logit, 0.0) + log1p)


def _keep_groups(scores: Values, lane: Array, rule: Rule) -> Values:
    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.maximum(a[0], b[0]), jnp.maximum(jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]))

    span = WARP // rule.groups
    best = reduce(merge, ((x, jnp.float32(-jnp.inf)) for x in scores))
    for bit in range(span.bit_length() - 1):
        best = merge(best, (simt.shuffle(best[0], 1 << bit, "bfly"), simt.shuffle(best[1], 1 << bit, "bfly")))
    mine = best[0] + best[1]
    rank = jnp.int32(0)
    for first in range(0, WARP, span):
        theirs = simt.shuffle(mine, first)
        rank += jnp.where((theirs > mine) | ((theirs == mine) & (first + span <= lane)), 1, 0)
    return [jnp.where(rank < rule.kept_groups, x, -jnp.inf) for x in scores]


def _choose(scores: Values, lane: Array, rule: Rule) -> Array:
    if rule.kept_groups < rule.groups:
        scores = _keep_groups(scores, lane, rule)
    keys = [bits ^ (bits >> 31 & 0x7FFFFFFF) for bits in map(lanes.as_bits, scores)]  # They order as the floats do.
    experts = [lane * len(keys) + i for i in range(len(keys))]

    def take(turn: Array, state: tuple[Values, Array]) -> tuple[Values, Array]:
        simt.ptx('.pragma "nounroll";')  # Instructions come cold from memory.
        keys, chosen = state
        best = simt.warp_reduce("max", reduce(lax.max, keys))
        ties = (jnp.where(key == best, expert, 2**30) for key, expert in zip(keys, experts, strict=True))
        winner = simt.warp_reduce("min", reduce(lax.min, ties))
        keys = [jnp.where(expert == winner, TAKEN, key) for key, expert in zip(keys, experts, strict=True)]
        return keys, jnp.where(lane == turn, winner, chosen)

    return lax.fori_loop(0, rule.active, take, (keys, jnp.int32(0)))[1]


@partial(jax.jit, static_argnames="rule")
def route(logits: Array, bias: Weight | None, chosen: Array | None, real: Array, rule: Rule) -> tuple[Array, Array]:
    parts, tokens, experts = logits.shape
    each = experts // WARP

    def routing(logits: Ref, bias: Ref, given: Ref, real: Ref, chosen: Ref, weights: Ref, scratch: Ref) -> None:
        token = lax.axis_index("block")
        thread = simt.thread_id()
        scores = simt.shared_address(scratch)
        biased = scores + 4 * experts
        own = jnp.minimum(thread, experts - 1)
        terms = [lanes.load(logits.at[part, token], own, 1)[0] for part in range(parts)]
        is_real = simt.read(real, 4 * token, 1)[0] != 0
        if given is None:
            (own_bias,) = lanes.load(bias, own, 1)
        else:
            (given,) = simt.read(given.at[token], 4 * jnp.minimum(thread, rule.active - 1), 1)
        simt.issue_reads()
        score = _score(reduce(lax.add, terms), rule)
        simt.store_shared(scores + 4 * own, score)
        if given is None:
            simt.store_shared(biased + 4 * own, score + own_bias)
        simt.sync_block()

        @pl.when(thread < WARP)
        def _() -> None:
            expert = given
            if given is None:
                mine = [simt.load_shared(biased + 4 * each * thread + 4 * i, jnp.float32)[0] for i in range(each)]
                expert = _choose(mine, thread, rule)
            used = thread < rule.active
            (weight,) = simt.load_shared(scores + 4 * jnp.clip(expert, 0, experts - 1), jnp.float32)
            weight = jnp.where(used, weight, 0.0)
            if rule.normalise:
                weight /= lanes.across(lax.add, weight, pl.next_power_of_2(rule.active)) + 1e-20
            simt.write(chosen.at[token], 4 * thread, [jnp.where(is_real, expert, experts)], used)
            simt.write(weights.at[token], 4 * thread, [jnp.where(is_real, weight * rule.scale, 0.0)], used)

    return tuple(
        launch(
            routing,
            logits,
            bias,
            chosen,
            real.astype(jnp.int32),
            out_type=[ShapeDtypeStruct((tokens, rule.active), dtype) for dtype in (jnp.int32, jnp.float32)],
            blocks=tokens,
            warpgroups=pl.cdiv(experts, WARPGROUP),
            scratch_types=[plgpu.SMEM((2 * experts,), jnp.float32)],
        )
    )
