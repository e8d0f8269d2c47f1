"""Owns the device's arrays. Pads a step to a bucket, launches it without waiting, and reads it later."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.stages import Traced

from dsa_jax import cache
from dsa_jax.engine import programs
from dsa_jax.engine.compiler import Compiler
from dsa_jax.engine.options import Options
from dsa_jax.engine.packing import Sample, SamplerInput, TrunkInput, count_seen, read_samples, top_count
from dsa_jax.engine.request import Piece, Request
from dsa_jax.engine.scheduler import Limits
from dsa_jax.models.base import Model
from dsa_jax.sharding import sharding
from pallas_kernels.arrays import round_up


class Rows(NamedTuple):
    """What a probe asked for, for tokens `start` to `end` of its prompt: logits, or selections by layer."""

    start: int
    end: int
    values: Any


class Scores(NamedTuple):
    """Prompt log-probabilities: the rows of the joined tiles that belong to each request."""

    spans: dict[Request, slice]
    tiles: list[Array]


@dataclass
class Step:
    """A launched step. The device may still be working on it."""

    pieces: Sequence[Piece]
    layout: TrunkInput
    picked: Array
    hidden: Array | None
    selections: dict[int, Array]
    scores: Scores | None
    samples: Array | None = None


@dataclass(frozen=True)
class TileOf:
    layout: TrunkInput


SET_SEEN, TILE_LOGITS, TILE_SCORES = "set_seen", "tile_logits", "tile_scores"


def decode_buckets(limits: Limits) -> list[int]:
    """Steps of 8. Decoding is bound by reading weights, and padding reads no experts."""
    return [8**i for i in range(8) if 8**i < limits.slots] + [limits.slots]


def prefill_buckets(limits: Limits) -> list[int]:
    """Steps of 4, down from the largest step."""
    largest = round_up(limits.step_tokens, 8)
    return [round_up(largest // 4**i, 8) for i in (3, 2, 1) if largest // 4**i >= 64] + [largest]


def flatten(model: Model) -> tuple[programs.Weights, programs.Weights]:
    """All the weights, and those outside the layers, which are all that the head can need."""
    graph, state = nnx.split(model)
    with_paths, tree = jax.tree.flatten_with_path(state)
    abstract = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in with_paths]

    def rebuild(places: Sequence[int], leaves: Sequence[Array]) -> Model:
        given = dict(zip(places, leaves, strict=True))
        return nnx.merge(graph, jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(abstract)]))

    def subset(places: Sequence[int]) -> programs.Weights:
        return programs.Weights([with_paths[i][1] for i in places], partial(rebuild, places))

    outside = [i for i, (path, _) in enumerate(with_paths) if path[0].key != "layers"]
    return subset(range(len(with_paths))), subset(outside)


class Runner:
    def __init__(self, model: Model, mesh: Mesh, limits: Limits, options: Options, warmup: bool) -> None:
        self.mesh, self.limits, self.options, self.vocab = mesh, limits, options, model.config.vocab_size
        self.by_rank = sharding(mesh, ["rank"])
        self.weights, self.head = flatten(model)
        self.samplers = [SamplerInput(rows) for rows in decode_buckets(limits)]
        self.steered = [SamplerInput(rows, -(-self.vocab // 32)) for rows in decode_buckets(limits)]
        self.tile_rows = min(programs.LOGITS_TILE, limits.step_tokens)
        self.decodes = [TrunkInput(tokens, True, limits) for tokens in decode_buckets(limits)]
        self.prefills = [TrunkInput(tokens, False, limits) for tokens in prefill_buckets(limits)]

        allocate = partial(cache.allocate, model.caches(), mesh, pages=limits.pages + 1, slots=limits.slots + 1)
        shapes, self.cache_tree = jax.tree.flatten(jax.eval_shape(allocate))
        self.cache_shapes = [self._abstract(shape.shape[1:], shape.dtype) for shape in shapes]
        self.compiler = Compiler()
        # Even with no warm-up, this logs the back ends and finds what they refuse.
        self.compiler.trace(self.decodes[0], self._trace)
        if warmup:
            trunks = [*self.decodes, *self.prefills]
            keys = [*trunks, *self.samplers, *self.steered, *map(TileOf, trunks), SET_SEEN, TILE_SCORES]
            self.compiler.warm_up(keys, self._trace)

        # After compiling, which tunes kernels in device memory.
        self.caches = jax.tree.leaves(allocate())
        self.newest = jnp.zeros((1, limits.slots + 1), jnp.int32, device=self.by_rank)
        self.seen = jnp.zeros((1, limits.slots + 1, self.vocab), jnp.int32, device=self.by_rank)

    def launch(self, pieces: Sequence[Piece]) -> Step:
        """A grammar's mask depends on the step before, so then the caller must call `sample` once that is read."""
        tokens = sum(piece.end - piece.start for piece in pieces)
        layout = next(b for b in (self.decodes if tokens == len(pieces) else self.prefills) if b.tokens >= tokens)
        probes = {piece.request.probe for piece in pieces}
        if "selections" in probes:
            layout = replace(layout, selections=True)
        for request, start, _, _ in pieces:
            p = request.params
            # Without penalties `seen` has no effect, so a slot's last owner can be left in it.
            if start == 0 and (p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1):
                slot, row = np.array([request.slot], np.int32), count_seen(request, self.vocab)[None]
                self.seen = self._run(SET_SEEN, self.head, self.seen, slot, row)

        packed = layout.pack(pieces)[None]
        self.caches, picked, hidden, selections = self._run(layout, self.weights, self.caches, self.newest, packed)
        scores = self._score(pieces, layout, hidden)
        step = Step(pieces, layout, picked, hidden if "logits" in probes else None, selections, scores)
        if not any(piece.request.constraint and piece.request.unread > 1 for piece in pieces):
            self.sample(step)
        return step

    def sample(self, step: Step) -> None:
        """Launches the step's sampler, unless that is done."""
        if step.samples is None and (sampled := [piece for piece in step.pieces if piece.samples]):
            steered = any(piece.request.constraint or piece.request.params.logit_bias for piece in sampled)
            sampler = next(b for b in (self.steered if steered else self.samplers) if b.rows >= len(sampled))
            packed = sampler.pack(sampled, self.vocab)[None]
            self.newest, self.seen, samples = self._run(sampler, self.head, self.newest, self.seen, step.picked, packed)
            samples.copy_to_host_async()
            step.samples = samples

    def read(self, step: Step) -> Iterator[tuple[Request, Sample | list[Sample] | Rows]]:
        """Waits for the step. A list holds the next of a prompt's scores."""
        if step.scores:
            joined = np.concatenate([np.asarray(tile)[0] for tile in step.scores.tiles])
            for request, span in step.scores.spans.items():
                yield request, read_samples(joined[span], [request] * (span.stop - span.start))
        if step.samples is None:
            step.picked.block_until_ready()
        else:
            requests = [piece.request for piece in step.pieces if piece.samples]
            yield from zip(requests, read_samples(np.asarray(step.samples)[0], requests), strict=True)
        first = 0
        for request, start, end, _ in step.pieces:
            count = end - start
            if request.probe == "selections":
                chosen = {layer: np.asarray(x)[0, first : first + count] for layer, x in step.selections.items()}
                yield request, Rows(start, end, chosen)
            elif request.probe == "logits":
                for done in range(0, count, self.tile_rows):
                    tile = self._tile(step.layout, step.hidden, first + done)
                    rows = np.asarray(self._run(TILE_LOGITS, self.head, tile))[0, : count - done]
                    yield request, Rows(start + done, start + done + len(rows), rows)
            first += count

    def _score(self, pieces: Sequence[Piece], layout: TrunkInput, hidden: Array) -> Scores | None:
        if not any(piece.request.score_prompt for piece in pieces):
            return None
        targets = np.zeros((1, layout.tokens + self.tile_rows), np.int32)
        spans, first = {}, 0
        for request, start, end, _ in pieces:
            low, high = max(start, request.scored), min(end, request.prompt_length - 1)
            if request.score_prompt and low < high:
                spans[request] = slice(first + low - start, first + high - start)
                targets[0, spans[request]] = request.tokens[low + 1 : high + 1]
                request.scored = high
            first += end - start
        if not spans:
            return None
        top, tiles = np.array([max(map(top_count, spans))], np.int32), []
        for row in range(0, max(span.stop for span in spans.values()), self.tile_rows):
            tile = self._tile(layout, hidden, row)
            tiles.append(self._run(TILE_SCORES, self.head, tile, targets[:, row : row + self.tile_rows], top))
        return Scores(spans, tiles)

    def _tile(self, layout: TrunkInput, hidden: Array | None, start: int) -> Array:
        return self._run(TileOf(replace(layout, selections=False)), self.head, hidden, np.array([start], np.int32))

    def _run(self, key: Any, weights: programs.Weights, *arrays: Any) -> Any:
        return self.compiler.get(key, self._trace)(weights.leaves, *arrays)

    def _trace(self, key: TrunkInput | SamplerInput | TileOf | str) -> Traced:
        def trace(function: Any, weights: programs.Weights, *arrays: Any, donate: tuple[int, ...] = ()) -> Traced:
            return programs.per_rank(function, self.mesh, weights, donate).trace(weights.leaves, *arrays)

        def result_of(key: TrunkInput | TileOf, index: int = 0) -> jax.ShapeDtypeStruct:
            results = self.compiler.trace(key, self._trace).out_info
            result = results[index] if isinstance(key, TrunkInput) else results
            return self._abstract(result.shape[1:], result.dtype)

        slots = self.limits.slots + 1
        scalar, newest, seen = self._abstract(()), self._abstract((slots,)), self._abstract((slots, self.vocab))
        match key:
            case TrunkInput():
                trunk = partial(programs.trunk, layout=key, tree=self.cache_tree, options=self.options)
                return trace(trunk, self.weights, self.cache_shapes, newest, self._abstract((key.size,)), donate=(0,))
            case SamplerInput():
                arrays = newest, seen, result_of(self.decodes[0], 1), self._abstract((key.size,))
                return trace(partial(programs.sampler, layout=key), self.head, *arrays, donate=(0, 1))
            case TileOf():
                take = partial(programs.take_tile, rows=self.tile_rows)
                return trace(take, self.head, result_of(key.layout, 2), scalar)
        if key == SET_SEEN:
            return trace(programs.set_seen, self.head, seen, scalar, self._abstract((self.vocab,)), donate=(0,))
        tile = result_of(TileOf(self.decodes[0]))
        if key == TILE_LOGITS:
            return trace(programs.tile_logits, self.head, tile)
        return trace(programs.tile_scores, self.head, tile, self._abstract((self.tile_rows,)), scalar)

    def _abstract(self, shape: tuple[int, ...], dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.mesh.shape["dp"], *shape), dtype, sharding=self.by_rank)
