"""A step with DSpark's five drafts, beside its floor. Random drafts are all rejected, and cost what right ones do."""

import jax
from flax import nnx

from benchmarks import model, parts, runs
from benchmarks.model import CHUNK, REQUESTS, SHORT
from benchmarks.runs import Run
from dsa_jax.layers.matrix import Matrix


def steps(run: Run) -> dict[str, float]:
    """Milliseconds a step at 32K. For one request also the card's time by part, and the sum of the floors."""
    run.times([runs.random_prompt(CHUNK)], 24)
    one = model.timed(run, 1, SHORT, profile=False)["ms"]
    many = model.timed(run, REQUESTS, SHORT, profile=False)["ms"]
    found = {"b1_ms": one, f"b{REQUESTS}_ms": many}
    if not parts.profiles():
        return found
    floors = floors_ms(run)
    floor = sum(floors.values())
    times = model.timed(run, 1, SHORT, profile=True)["times"]
    found |= {"b1_floor_ms": floor, "b1_over_floor": one / floor}
    return found | times | {f"floor: {part}": ms for part, ms in floors.items()}


def floors_ms(run: Run) -> dict[str, float]:
    """Every matrix is read once, but the head for the drafts too, and the Markov head for each of them."""
    network = run.model
    tokens = run.engine.limits.decode_width
    floors = parts.floors(network, tokens, 1, SHORT, parts.chosen_experts(network.config.moe, tokens))
    again = _bytes(network.head) + (tokens - 2) * _bytes(network.draft.markov_head)
    floors["dense matmuls"] += 1e3 * again / parts.limits()[0]
    return floors


def _bytes(matrix: Matrix) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(nnx.state(matrix)))
