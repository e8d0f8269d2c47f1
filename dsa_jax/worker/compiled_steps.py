"""Every program for a model, a mesh and limits. It holds no array, so it needs no weights or accelerator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array, ShapeDtypeStruct, lax
from jax.export import Exported
from jax.sharding import Mesh
from jax.stages import Compiled, Traced

from dsa_jax.config.options import Options
from dsa_jax.disaggregation import kv_chunks
from dsa_jax.distributed.mesh import MESH, sharding, size, spec
from dsa_jax.layers.matrix import Matrix
from dsa_jax.model_loader import engram
from dsa_jax.models.base import Model
from dsa_jax.scheduler.config import SchedulerConfig
from dsa_jax.spec_decode.dspark import DSparkProposer
from dsa_jax.spec_decode.mtp import MtpProposer
from dsa_jax.worker import steps
from dsa_jax.worker.compiler import Compiler
from dsa_jax.worker.device_state import DeviceState
from dsa_jax.worker.executable_cache import ExecutableCache
from dsa_jax.worker.input_batch import ForwardInput
from dsa_jax.worker.lowering import lower_elsewhere
from dsa_jax.worker.sampler_input import SamplerInput, SlotInput
from dsa_jax.worker.steps import Forward, Propose, ProposeBlock, SampleTokens, Step
from pallas_kernels.dispatch import Choice, gpu_targets
from pallas_kernels.host_rows import reads_in_place

WITH_LOOPS = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION"  # In a CUDA graph.
CONCURRENT_SHARE = 4  # Kernels side by side share less memory, so only steps this many times under the largest do.
# The kernels leave XLA only plain matmuls, which cuBLAS does well untuned. Tuning is most of the time to compile.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
RUNS_LAYERS = Forward, Propose, ProposeBlock

type Exports = dict[Step, tuple[Exported, list[Choice]]]


class FlatWeights:
    """A model's arrays go to programs as a flat list, which is far cheaper to pass than a module."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        self._graph, state = nnx.split(model)
        variables = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        leaves, self._tree = jax.tree.flatten(state)
        self._in_layers = [path[0].key in ("layers", "draft") for path, _ in jax.tree.leaves_with_path(state)]
        self.shapes = [
            ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(mesh, variable.axes))
            for leaf, variable in zip(leaves, variables, strict=True)
        ]

    def without_layers(self, leaves: Sequence[Any]) -> list[Any]:
        return [None if in_layers else leaf for leaf, in_layers in zip(leaves, self._in_layers, strict=True)]

    def rebuild(self, leaves: Sequence[Any]) -> Model:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, leaves))


class CompiledSteps:
    """`model` may be abstract, and `mesh` may be that of a topology that only compiles."""

    def __init__(self, model: Model, mesh: Mesh, limits: SchedulerConfig, options: Options) -> None:
        self.mesh = mesh
        self.limits = limits
        self.options = options
        self.ranks = size(mesh, "rank")
        self.by_rank = sharding(mesh, ["rank"])
        self.weights = FlatWeights(model, mesh)
        self.model = self.weights.rebuild(self.weights.shapes)
        self.state: DeviceState = self._on_ranks(DeviceState.abstract(model, limits))
        self.compiler = Compiler(self._trace, self._xla_options)

        width = limits.decode_width
        vocab = model.config.vocab_size
        kernels = steps.Kernels(options.kernel_backend, options.indexer_path)
        self.decodes = [Forward(ForwardInput(rows * width, True, limits), kernels) for rows in limits.decode_buckets]
        self.prefills = [Forward(ForwardInput(tokens, False, limits), kernels) for tokens in limits.prefill_buckets]
        self.samplers = [SampleTokens(SamplerInput(rows, width, vocab)) for rows in limits.decode_buckets]
        self.set_slot = steps.SetSlot(SlotInput(vocab))
        self.tile_rows = min(steps.LOGITS_TILE, limits.step_tokens)
        self.kv_chunk_buckets = (
            kv_chunks.buckets(model.caches(), limits.kv_chunk_pages) if limits.kv_chunk_pages else []
        )

    @property
    def skipping_prefills(self) -> list[Forward]:
        """For steps whose chunks skip the upper layers."""
        chosen = (step for step in self.prefills if step.layout.tokens in self.limits.skipping_buckets)
        return [replace(step, layout=replace(step.layout, skips=True)) for step in chosen]

    def forward(self, decode: bool, bucket: int) -> Forward:
        """The numbers of the skipping prefills follow those of the others."""
        return (self.decodes if decode else [*self.prefills, *self.skipping_prefills])[bucket]

    def proposer_after(self, step: Forward | SampleTokens) -> Propose | ProposeBlock | None:
        """The one that drafts from the inputs of `step`. MTP takes the forward pass's, and DSpark the sampler's."""
        drafts = self.limits.speculative_tokens
        kernels = self.decodes[0].kernels
        if not drafts:
            return None
        if self.model.config.dspark:
            return (
                ProposeBlock(step.layout, kernels, DSparkProposer(drafts)) if isinstance(step, SampleTokens) else None
            )
        return Propose(step.layout, kernels, MtpProposer(drafts)) if isinstance(step, Forward) else None

    @property
    def serving(self) -> list[Step]:
        """All that a server can need, the slowest to compile first. Logits and selections are for Python alone."""
        forwards = [*self.skipping_prefills, *reversed(self.prefills), *self.decodes]
        serving: list[Step] = [*forwards]
        serving += filter(None, map(self.proposer_after, forwards))
        serving += filter(None, map(self.proposer_after, self.samplers))
        serving += [*self.samplers, self.set_slot, steps.Fence(), steps.TileScores(self.tile_rows)]
        if self.limits.snapshots:
            serving += [steps.CopySnapshots(restore=False), steps.CopySnapshots(restore=True)]
        serving += map(steps.ReadKvChunk, self.kv_chunk_buckets)
        serving += map(steps.WriteKvChunk, self.kv_chunk_buckets)
        return serving

    def use_executable_cache(self) -> None:
        """From now on, the programs with layers are kept on disk in a form that needs no tracing."""
        model = self.model
        tables = engram.tables(model)
        if not all(reads_in_place(table, self.options.kernel_backend) for table in tables):
            return  # A program that calls the host can be neither saved nor lowered in another process.
        methods = [module.method for _, module in nnx.iter_modules(model) if isinstance(module, Matrix)]
        shapes = [(x.shape, x.dtype, x.sharding.spec) for x in self.weights.shapes]
        about = model.config, model.precision, model.parallel, model.layers.loops, shapes, methods, tables
        host = self.options.nnodes, jax.process_index()
        self.compiler.executables = ExecutableCache.beside_jaxs(self.mesh, (about, host))
        self.compiler.keeps_all = self.options.nnodes > 1  # JAX writes its own cache only on the first host.
        self.compiler.slow_to_trace = [step for step in self.serving if isinstance(step, RUNS_LAYERS)]

    def given_to(self, step: Step, weights: list[Any], state: DeviceState) -> tuple[list[Any], DeviceState]:
        """The parts of the weights and of the state that its program takes."""
        if step.uses_layers:
            return weights, state
        return self.weights.without_layers(weights), state.without_caches()

    def trace(self, step: Step) -> Traced:
        return self.compiler.trace(step)

    def compiled(self, step: Step) -> Compiled:
        return self.compiler.get(step)

    def warm_up(self, exports: Exports | None = None) -> None:
        """Replicas that are given the same `exports` lower each program once."""
        if gpu_targets() and self.options.kernel_backend in ("auto", "gpu"):
            self.compiler.parallel_tracer = partial(self._trace_elsewhere, exports=exports)
        self.compiler.warm_up(self.serving)
        self.compiler.parallel_tracer = None

    def _xla_options(self, step: Step) -> dict[str, Any] | None:
        options: dict[str, Any] = {}
        if self.options.nnodes > 1:
            # Hosts would share out a program's tuning, and wait for ever on one that found it in its cache on disk.
            options["xla_gpu_shard_autotuning"] = False
        if self.mesh.devices.flat[0].platform != "gpu":
            return options or None
        if isinstance(step, RUNS_LAYERS):
            options["xla_gpu_dot_merger_threshold_mb"] = 0  # Or every step copies matrices to join them.
            if self.model.parallel.ragged_ranks > 1:  # Or cards that cannot write to each other's memory fail the step.
                options["xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"] = True
            decodes = isinstance(step, ProposeBlock) or step.layout.decode
            if not decodes and self.options.kernel_backend in ("auto", "gpu") and gpu_targets():
                options |= UNTUNED
            small = self.limits.step_tokens // CONCURRENT_SHARE
            if isinstance(step, ProposeBlock) or decodes or step.layout.tokens <= small:
                options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"  # Small kernels run side by side.
        elif isinstance(step, SampleTokens):
            options["xla_gpu_enable_command_buffer"] = WITH_LOOPS  # Or the host waits for the step, to test a loop.
        return options or None

    def _trace(self, step: Step) -> Traced:
        program, arguments = self.program(step)
        return program.trace(*arguments)

    def _trace_elsewhere(self, step: Step, exports: Exports | None = None) -> tuple[Traced, list[Choice]]:
        exports = {} if exports is None else exports
        if step not in exports:
            model = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), self.model)  # Devices do not pickle.
            make = partial(_program_for, model, self.mesh.axis_sizes, self.limits, self.options, step)
            exports[step] = lower_elsewhere(make, self.mesh)
        exported, choices = exports[step]
        program = jax.jit(exported.call, donate_argnums=1, out_shardings=self.by_rank)
        return program.trace(*self._arguments(step)), choices

    def _arguments(self, step: Step) -> tuple:
        inputs = self._on_ranks(step.inputs(self.model, self.limits))
        return *self.given_to(step, self.weights.shapes, self.state), *inputs

    def program(self, step: Step) -> tuple[Any, tuple]:
        """It takes the weights, the state and the step's inputs, and returns the state and a `Result`.

        Also returns those arguments' shapes.
        """
        weight_specs = [shape.sharding.spec for shape in self.weights.shapes]
        by_rank = spec(["rank"])

        def on_one_rank(weights: list[Array], arrays: tuple) -> Any:
            state, *inputs = jax.tree.map(lambda x: x[0], arrays)
            model = self.weights.rebuild(weights)
            model.head_backend = self.options.kernel_backend
            result = step.run(model, state, *inputs)
            return jax.tree.map(lambda x: x[None], (state if step.writes_state else None, result))

        def program(weights: list[Array], *arrays: Any) -> Any:
            in_specs = weight_specs, by_rank
            mapped = jax.shard_map(on_one_rank, mesh=self.mesh, in_specs=in_specs, out_specs=by_rank, check_vma=False)
            state, result = mapped(weights, arrays)
            if self.options.nnodes > 1:  # The first host can read only its own devices.
                result = result._replace(report=lax.with_sharding_constraint(result.report, sharding(self.mesh, [])))
            return state, result

        program.__name__ = type(step).__name__
        return jax.jit(program, donate_argnums=1 if step.writes_state else ()), self._arguments(step)

    def _on_ranks(self, shapes: Any) -> Any:
        return jax.tree.map(lambda x: ShapeDtypeStruct((self.ranks, *x.shape), x.dtype, sharding=self.by_rank), shapes)


def _program_for(
    model: Model, shape: tuple[int, ...], limits: SchedulerConfig, options: Options, step: Step
) -> tuple[Any, tuple]:
    return CompiledSteps(model, Mesh(np.array(jax.devices()).reshape(shape), MESH), limits, options).program(step)
