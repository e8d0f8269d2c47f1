"""Records what the engine computes for every token, and computes it again with the engine's selections held fixed.

The reference is one float32 pass over unstacked layers, with no cache and no Pallas kernel.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from checkpoints_convert.quantisation import declared
from dsa_jax import models
from dsa_jax.attention.cache_free import CacheFreeAttention
from dsa_jax.config.parser import parse_config
from dsa_jax.distributed.mesh import ONE_DEVICE, make_mesh, sharding
from dsa_jax.model_loader import checkpoint, engram, random_weights
from dsa_jax.model_loader.placement import from_host
from dsa_jax.worker import replicas
from dsa_jax.worker.compiled_steps import CompiledSteps
from dsa_jax.worker.model_runner import ModelRunner
from dsa_jax.worker.steps import Forward, Propose
from pallas_kernels import dispatch
from tests.support.reference_models import FLOAT32

EXPERTS = 32
GROUP = 8
DRAFTED = 0  # The token that the MTP block of `make_weights` always drafts.
WRITES_RESIDUAL = ("attention.out.weight", "o_b_proj.weight", "down.weight")


class Computed(NamedTuple):
    """For one token."""

    logits: np.ndarray
    selections: dict[int, np.ndarray]


def abstract_model(raw, draft):
    model = models.build(parse_config(raw, {}), FLOAT32, ONE_DEVICE, draft)
    if quantisation := declared(raw):
        checkpoint.quantise_as_published(model, quantisation)
    return model


def make_weights(raw, draft, monkeypatch):
    """Random weights by name, exact in bfloat16, with which rounding cannot change a token's experts.

    The first channels of a token's embedding name its experts. No layer writes to them, and routers read nothing else.
    """
    monkeypatch.setattr(random_weights, "HOST_VALUES", 2**40)  # So that nothing is compiled for them.
    model = abstract_model(raw, draft)
    checkpoint.randomise(model, make_mesh(ONE_DEVICE), progress=False)
    weights = {name: np.array(variable.get_value()) for name, variable in checkpoint.variables(model).items()}
    rng = np.random.default_rng(0)
    sharpened = "kv_norm.weight" if raw["model_type"].startswith("deepseek_v4") else "q_norm.weight"
    for name, array in weights.items():
        if name.endswith("norm.weight"):
            array[:] = rng.uniform(0.8, 1.2, array.shape)
        # With attention on a few keys, a wrong one shows. FP8's rounding would grow until it hid other faults.
        if name.endswith(sharpened) and not declared(raw):
            array *= 2
        if name.endswith(WRITES_RESIDUAL):
            array[..., :EXPERTS, :] = 0
        if name.endswith("engram.kv.weight"):
            array[-raw["hidden_size"] :][:EXPERTS] = 0
        if name.endswith("router.score.weight"):
            array[:] = 0
            array[np.arange(EXPERTS), np.arange(EXPERTS) ^ rng.integers(EXPERTS)] = 1  # This keeps groups together.
    for embedding in weights["embed"]:
        groups = rng.choice(EXPERTS // GROUP, 2, replace=False)
        chosen = np.concatenate([GROUP * group + rng.choice(GROUP, 2, replace=False) for group in groups])
        embedding[:EXPERTS] = -1
        embedding[chosen] = rng.uniform(1, 3, len(chosen))
    if draft:
        weights["draft.norm.weight"][:] = 0
    for array in weights.values():
        if array.dtype == np.float32:
            array[...] = array.astype(jnp.bfloat16)
    return weights


def fill(model, mesh, weights):
    for name, variable in checkpoint.variables(model).items():
        spec = variable.get_value()
        array = np.stack([weights[one] for one in checkpoint.layer_names(model, name)])
        variable.set_value(from_host(array.reshape(spec.shape).astype(spec.dtype), sharding(mesh, variable.axes)))
    engram.randomise(model, mesh, seed=0)


def use_largest_buckets(monkeypatch, selections=False):
    """An engine that starts after this has one prefill and one decode program, since each is slow to trace."""

    class LargestBuckets(CompiledSteps):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.prefills = [replace(self.prefills[-1], selections=selections)]
            self.decodes = [replace(self.decodes[-1], selections=selections)]
            self.samplers = self.samplers[-1:]

    monkeypatch.setattr(replicas, "CompiledSteps", LargestBuckets)


def choices_on_an_h100(steps):
    with dispatch.assume("h100"), dispatch.record() as choices:
        for step in steps.serving:
            if isinstance(step, Forward | Propose):
                steps._trace(step)
    return choices


def record_steps(monkeypatch):
    """Returns a dict that engines then fill: by prompt and position, what was computed last.

    So a rejected draft's values give way to those of the token that takes its place.
    """
    use_largest_buckets(monkeypatch, selections=True)
    # That cache would take a program with a planted fault for the real one.
    monkeypatch.setattr(CompiledSteps, "use_executable_cache", lambda _: None)
    computed = defaultdict(dict)
    launch = ModelRunner.launch

    def recording(runner, scheduled):
        step = launch(runner, scheduled)
        worker = runner.worker
        starts = np.arange(0, step.tokens, runner.compiled_steps.tile_rows, dtype=np.int32)
        logits = np.concatenate([np.asarray(worker.tile_logits(start[None]))[0] for start in starts])
        selections = dict(jax.device_get(step.choices[0]))
        inputs = worker._completed_inputs
        for first, one in step.rows():
            positions = range(one.start, one.end)
            if inputs is not None:  # With drafts, only the device knows them.
                positions = worker._forward.layout.split(np.asarray(inputs)[0])["positions"][first : first + one.size]
            prompt = tuple(one.request.tokens[: one.request.prompt_length])
            for row, position in enumerate(positions, first):
                chosen = {layer: rows[0, row] for layer, rows in selections.items()}
                computed[prompt][position] = Computed(logits[row], chosen)
        return step

    monkeypatch.setattr(ModelRunner, "launch", recording)
    return computed


class Reference:
    """Sequences are padded to `length`, so that they share a program."""

    def __init__(self, model, length):
        self.length = length
        graph, self.state = nnx.split(model)

        def run(state, tokens, selections):
            model = nnx.merge(graph, state)
            attention = CacheFreeAttention(tokens, lambda candidates: selections[candidates.layer], backend="xla")
            logits = model.logits(model(attention))
            return logits, {layer: (one.scores, one.visible) for layer, one in attention.readings.items()}

        self.program = jax.jit(run)

    def __call__(self, tokens, selections):
        """The logits, and by layer the index scores, which are -inf for entries that a token cannot see."""
        count = len(tokens)
        padding = 0, self.length - count
        padded = {layer: np.pad(rows, (padding, (0, 0))) for layer, rows in selections.items()}
        with jax.default_matmul_precision("highest"):
            logits, readings = jax.device_get(self.program(self.state, np.pad(tokens, padding), padded))
        scores = {layer: np.where(visible, scores, -np.inf)[:count] for layer, (scores, visible) in readings.items()}
        return logits[:count], scores


def logit_errors(found, wanted):
    """For each token, relative to the size of its logits."""
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def selection_errors(chosen, scores):
    """For each token, how far the best entry left out scores above the worst taken, in deviations of its scores.

    It is infinite if the token took an entry twice, one that it cannot see, or too few.
    """
    errors = np.zeros(len(chosen))
    for token, (row, own) in enumerate(zip(chosen, scores, strict=True)):
        visible = own[np.isfinite(own)]
        taken = row[row >= 0]
        wanted = min(len(row), len(visible))
        if not len(taken) == len(set(taken)) == wanted or (taken >= len(visible)).any():
            errors[token] = np.inf
        elif wanted < len(visible):
            errors[token] = max(np.delete(visible, taken).max() - visible[taken].min(), 0) / visible.std()
    return errors


def shortfalls(chosen, scores):
    """For each token, how far its entries score below the best ones on average, in deviations of its scores."""
    found = np.zeros(len(chosen))
    for token, (row, own) in enumerate(zip(chosen, scores, strict=True)):
        visible = own[np.isfinite(own)]
        if len(row) < len(visible):
            found[token] = (np.sort(visible)[-len(row) :].mean() - own[row].mean()) / visible.std()
    return found
