"""One replica's weights and device state on this host, and a method for each launch. No launch waits for the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, Concatenate, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from dsa_jax.disaggregation import kv_chunks
from dsa_jax.model_loader.placement import from_host
from dsa_jax.models.base import Model
from dsa_jax.worker import steps
from dsa_jax.worker.compiled_steps import CompiledSteps
from dsa_jax.worker.device_memory import leave_gaps
from dsa_jax.worker.device_state import DeviceState
from dsa_jax.worker.steps import Forward, Result, Step

type Pending[T] = T | Future  # On this host's devices, or to come from another host. `to_host` reads either.
type ByLayer = list[tuple[int, Array]]  # Between hosts, a dict's keys would become strings.

REPLAYED: dict[str, Callable[..., Any]] = {}


class Relay(Protocol):
    """The first host's way to a replica's other hosts."""

    def announce(self, method: str, arguments: tuple) -> Future | None:
        """Returns the call's result, if this host will not have it."""

    def stage(self, rank: int, number: int, pages: int, arrays: Sequence[np.ndarray]) -> None:
        """Waits until each has run `stage_kv_chunk`."""


def to_host(result: Pending[Any]) -> Any:
    if isinstance(result, Future):
        return result.result()
    if isinstance(result, Array):  # Each step reads one, and this way is the quickest.
        return np.asarray(result)
    return jax.device_get(result)


def _replayed[**P, T](method: Callable[Concatenate["Worker", P], T]) -> Callable[Concatenate["Worker", P], Pending[T]]:
    """Other hosts repeat the call, so its arguments are plain values and NumPy arrays."""
    REPLAYED[method.__name__] = method

    @wraps(method)
    def announced(worker: "Worker", /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        # Before the launch, which may wait for the other hosts.
        answer = worker.relay and worker.relay.announce(method.__name__, arguments)
        result = method(worker, *arguments, **keywords) if worker.is_local else None
        return answer or result

    return announced


class Worker:
    def __init__(self, model: Model, compiled_steps: CompiledSteps) -> None:
        """`model` may lie on several replicas. It takes its own replica's arrays, and copies none."""
        self.compiled_steps = compiled_steps
        self.is_local = bool(compiled_steps.mesh.local_devices)  # Or it only relays.
        self.relay: Relay | None = None
        if not self.is_local:
            return
        leaves = zip(jax.tree.leaves(nnx.state(model)), compiled_steps.weights.shapes, strict=True)
        self.weights: list[Array] = [_part_on(shape.sharding, leaf) for leaf, shape in leaves]
        _ = self.state  # A lack of memory shows at start-up.
        self._forward: Forward
        self._proposal: tuple[Step, Any] | None = None  # The latest step's proposer, and its inputs.
        self._completed_inputs: Array | None
        self._staged: dict[int, list[Array]] = {}
        self._allow_all: dict[Step, Array] = {}  # Bitmasks that stay on the device, so most steps send none.
        for sampler in compiled_steps.samplers:
            ones = np.full((compiled_steps.ranks, *sampler.layout.bitmask_shape), -1, np.int32)
            self._allow_all[sampler] = from_host(ones, compiled_steps.by_rank)
        gpus = [device for device in compiled_steps.mesh.local_devices if device.platform == "gpu"]
        self._fences = [leave_gaps(gpu) for gpu in gpus]  # Last, or arrays that stay would fill the gaps.

    @cached_property
    def state(self) -> DeviceState:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.compiled_steps.state)

    def free_state(self) -> None:
        """The next launch makes it again, empty."""
        vars(self).pop("state", None)

    def set_weight(self, index: int, array: Array) -> None:
        """`array` may lie on several replicas."""
        self.weights[index] = _part_on(self.compiled_steps.weights.shapes[index].sharding, array)

    @property
    def model(self) -> Model:
        """A module that shares the weights."""
        return self.compiled_steps.weights.rebuild(self.weights)

    @_replayed
    def forward(self, decode: bool, bucket: int, selections: bool, inputs: np.ndarray) -> list[ByLayer]:
        """If `selections` are wanted, it returns them, and then the routed experts."""
        self._forward = self.compiled_steps.forward(decode, bucket)
        result = self._run(replace(self._forward, selections=True) if selections else self._forward, inputs)
        self._completed_inputs = result.kept
        proposer = self.compiled_steps.proposer_after(self._forward)
        self._proposal = (proposer, result.kept) if proposer else None
        return [list(record.items()) for record in result.report or ()]

    @_replayed
    def sample(self, bucket: int, inputs: np.ndarray, bitmasks: np.ndarray | None) -> Array:
        """This and the next four go on from the latest forward pass."""
        sampler = self.compiled_steps.samplers[bucket]
        masks = self._allow_all[sampler] if bitmasks is None else bitmasks
        samples = self._run(sampler, inputs, masks).report
        samples.copy_to_host_async()
        if proposer := self.compiled_steps.proposer_after(sampler):
            self._proposal = proposer, inputs
        return samples

    @_replayed
    def propose(self) -> Array | None:
        """Returns every slot's drafts. A step that sampled nothing may have nothing to do here."""
        return self._run(*self._proposal).report if self._proposal else None

    @_replayed
    def fence(self) -> Array:
        """An array that is ready when the pass is over."""
        return self._run(steps.Fence()).kept

    @_replayed
    def tile_logits(self, starts: np.ndarray) -> Array:
        return self._run(steps.TileLogits(self.compiled_steps.tile_rows), starts).report

    @_replayed
    def tile_scores(self, starts: np.ndarray, targets: np.ndarray, top: np.ndarray) -> Array:
        return self._run(steps.TileScores(self.compiled_steps.tile_rows), starts, targets, top).report

    @_replayed
    def set_slot(self, inputs: np.ndarray) -> None:
        self._run(self.compiled_steps.set_slot, inputs)

    @_replayed
    def copy_snapshots(self, restore: bool, pairs: np.ndarray) -> None:
        self._run(steps.CopySnapshots(restore), pairs)

    @_replayed
    def read_kv_chunk(self, rank: int, pages: int, blocks: np.ndarray) -> list[Array | None]:
        return [_shard_of(rank, array) for array in self._run(steps.ReadKvChunk(pages), blocks).kept]

    def stage_kv_chunk(self, rank: int, number: int, pages: int, arrays: Sequence[np.ndarray]) -> None:
        """Copies a chunk to the devices, and waits, on any thread. It stays until it is written or dropped."""
        if self.relay:
            self.relay.stage(rank, number, pages, arrays)
        if self.is_local:
            self._staged[number] = jax.block_until_ready(self._place(rank, pages, arrays))

    @_replayed
    def write_kv_chunk(self, rank: int, number: int, pages: int, blocks: np.ndarray) -> Array | None:
        """Returns an array that is ready when it is written."""
        return _shard_of(rank, self._run(steps.WriteKvChunk(pages), blocks, self._staged.pop(number)).kept)

    @_replayed
    def drop_kv_chunk(self, number: int) -> None:
        del self._staged[number]

    def wait(self) -> None:
        """Until the device has run all that was launched."""
        to_host(self._wait())

    @_replayed
    def _wait(self) -> None:
        jax.block_until_ready(vars(self).get("state"))

    def _place(self, rank: int, pages: int, arrays: Sequence[np.ndarray]) -> list[Array]:
        """On the devices of `rank`, and only their hosts need `arrays`. Other ranks write zeros to their spare page."""
        sharding = self.compiled_steps.by_rank
        placed: list[Array] = []
        for number, part in enumerate(kv_chunks.shapes(self.compiled_steps.model.caches(), pages)):
            shape = self.compiled_steps.ranks, *part.shape
            shards = [
                jax.device_put(_padded(arrays[number], part.shape[0])[None], device)
                if _rank_at(index) == rank
                else jnp.zeros((1, *part.shape), part.dtype, device=device)
                for device, index in sharding.addressable_devices_indices_map(shape).items()
            ]
            placed.append(jax.make_array_from_single_device_arrays(shape, sharding, shards))
        return placed

    def _run(self, step: Step, *inputs: Any) -> Result:
        program = self.compiled_steps.compiled(step)
        if self.compiled_steps.options.nnodes > 1:  # With one host, the call itself moves them soonest.
            inputs = tuple(
                from_host(x, self.compiled_steps.by_rank) if isinstance(x, np.ndarray) else x for x in inputs
            )
        state, result = program(*self.compiled_steps.given_to(step, self.weights, self.state), *inputs)
        if step.writes_state:
            self.state = state if step.uses_layers else state.with_caches_of(self.state)
        return result


def _part_on(sharding: NamedSharding, array: Array) -> Array:
    if array.sharding.device_set == sharding.device_set:
        return array
    shards = [shard.data for shard in array.addressable_shards if shard.device in sharding.device_set]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def _shard_of(rank: int, array: Array) -> Array | None:
    """None if the rank has no device on this host."""
    return next((shard.data for shard in array.addressable_shards if _rank_at(shard.index) == rank), None)


def _rank_at(index: Any) -> int:
    return index[0].start or 0


def _padded(values: np.ndarray, rows: int) -> np.ndarray:
    if len(values) == rows:
        return values
    return np.pad(values, [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1))
