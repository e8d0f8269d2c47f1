"""Starts the engine on paper: the same model, memory plan and programs, with no weights and no accelerator."""

import json
import logging
import math
import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
from jax.errors import JaxRuntimeError

from dsa_jax import models
from dsa_jax.config.checks import check_integer, refuse
from dsa_jax.config.foreign import translate_keywords
from dsa_jax.config.model import Config
from dsa_jax.config.options import Options
from dsa_jax.disaggregation import kv_chunks
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.kv_cache.specs import PAGE_SIZE
from dsa_jax.model_loader import engram
from dsa_jax.model_loader.loader import ModelLoader
from dsa_jax.models.layout import choose
from dsa_jax.plan import costs, steps
from dsa_jax.plan.chips import Topology
from dsa_jax.plan.layouts import MESH_OPTIONS, layouts
from dsa_jax.plan.steps import Step
from dsa_jax.scheduler.config import SchedulerConfig
from dsa_jax.worker import memory
from dsa_jax.worker.compiled_steps import CompiledSteps
from dsa_jax.worker.device_memory import DeviceMemory
from pallas_kernels import dispatch

logger = logging.getLogger(__name__)

ENDLESS = DeviceMemory(total=2**60, free=2**60)
HOST_OPTIONS = "nnodes", "node_rank", "dist_init_addr"
SMALL_CHUNK = 2048
FEW_REQUESTS = 16  # In each rank.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Bytes are those of one device, and tokens and requests those of one rank. See docs/planning.md."""

    fits: bool
    topology: str
    flags: str
    devices: int
    ranks: int
    ep_size: int
    context_parallel: bool
    bytes_per_device: int
    available_bytes: int
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    host_bytes: int  # Of Engram's tables, on each machine.
    max_total_tokens: int
    context_length: int
    max_running_requests: int
    chunked_prefill_size: int
    backends: dict[str, str]
    fallbacks: list[str]
    least_step_seconds: dict[str, float]
    steps: dict[str, Step] = field(default_factory=dict)
    reason: str | None = None
    smallest_topology: str | None = None
    smallest_flags: str | None = None


def plan(
    model: str | os.PathLike,
    topology: str,
    *,
    device_memory: float | None = None,
    compile_layers: int | None = None,
    transfers: bool = False,
    **options: Any,
) -> Plan:
    """`options` are those of `LLM`. If none describes the mesh, a layout of all the chips is chosen.

    `device_memory` is each device's, in GiB, if it is not the chip's usual. For a TPU it compiles every layer, or only
    the first `compile_layers`, which may be 0. `transfers` counts the KV chunks of a prefill or decode server.
    """
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Before JAX can load libtpu, which would ask a cloud service where it is.
    options = translate_keywords(options, model)
    laid_out = options.keys() & set(MESH_OPTIONS)
    if not laid_out:  # Hosts can only be checked against a mesh.
        options = {name: value for name, value in options.items() if name not in HOST_OPTIONS}
    target = Topology.parse(topology, device_memory)
    asked = Options(**options)
    if compile_layers is not None:
        check_integer("compile_layers", compile_layers, 0)
    if asked.kernel_backend == ("gpu" if target.tpu else "tpu"):
        refuse("kernel_backend", asked.kernel_backend, f"'auto' or 'xla' on {target}")
    if (needed := asked.parallel.devices) > target.devices:
        advice = f"sizes that need at most the {target.devices} devices of {target}; these need {needed}"
        refuse("tp_size", asked.tp_size, advice)
    with dispatch.assume(target.kind):
        planner = _Planner(model, asked, transfers)
        tried = [asked] if laid_out else planner.layouts(target)
        found = planner.first_fit(tried, target)
        result = planner.report(found or tried[0], target, compile_layers)
        if result.fits:
            return result
        least = target.devices + 1 if found else 1  # If only a compiled step was too large, so it would be on fewer.
        for other in target.usual():
            if other.devices >= least and (fit := planner.first_fit(planner.layouts(other), other)):
                return replace(result, smallest_topology=str(other), smallest_flags=flags_of(fit))
        return result


class _Planner:
    def __init__(self, model: str | os.PathLike, asked: Options, transfers: bool) -> None:
        loader = ModelLoader(model, replace(asked, load_format="dummy"))
        self.asked = asked
        self.folder = loader.folder
        self.transfers = transfers
        one_device = {name: getattr(Options, name) for name in (*MESH_OPTIONS, "enable_dsa_prefill_context_parallel")}
        self.whole = self.build(self.laid(one_device))
        self.weights = memory.weight_bytes(self.whole)
        # What no amount of memory would mend is an error, and not a misfit.
        memory.plan(self.whole, replace(asked, mem_fraction_static=None), ENDLESS)

    def laid(self, layout: dict[str, Any]) -> Options:
        return replace(self.asked, **layout, nnodes=1, node_rank=0, dist_init_addr=None)

    def layouts(self, topology: Topology) -> list[Options]:
        """Then the same with smaller steps, since a small card may have room for the weights but not the scratch."""
        usual = [self.laid(layout) for layout in layouts(self.whole.config, topology.devices)]
        return [*usual, *map(_with_small_steps, usual)]

    def build(self, options: Options, **overrides: Any) -> models.Model:
        overrides = {**(options.hf_overrides or {}), **overrides}
        dummy = replace(options, load_format="dummy", hf_overrides=overrides)
        # Unlike dummy weights, a checkpoint's stay quantised whatever the dtype.
        return ModelLoader(self.folder, dummy).build(as_stored=self.asked.load_format != "dummy")

    def first_fit(self, tried: Iterable[Options], topology: Topology) -> Options | None:
        """A model is slow to build, so the whole one stands in for it, unless its head would be cut differently."""
        for options in tried:
            if self.weights < options.tp_size * topology.chip.memory:
                model = self.build(options) if options.enable_dp_lm_head else self.whole
                if isinstance(self.limits(model, options, topology), SchedulerConfig):
                    return options
        return None

    def report(self, options: Options, topology: Topology, compile_layers: int | None) -> Plan:
        parallel = choose(self.whole.config, options)
        model = self.whole if parallel == self.whole.parallel else self.build(options)
        limits = self.limits(model, options, topology)
        reason = limits if isinstance(limits, str) else None
        if isinstance(limits, str):
            # Count what it would need with the pool or context that was asked for, or one page.
            tokens = max(options.max_total_tokens or options.context_length or 0, PAGE_SIZE)
            least = replace(options, mem_fraction_static=None, max_total_tokens=tokens)
            limits = memory.plan(model, least, ENDLESS)
        mesh = make_mesh(parallel, jax.devices()[:1] * parallel.devices)  # Enough for tracing.
        # Fewer layers must not change the defaults.
        settled = replace(options, enable_dsa_prefill_context_parallel=bool(parallel.context))
        short = self.build(settled, num_hidden_layers=_layers_of_every_kind(model.config))
        backends, fallbacks = steps.backends(CompiledSteps(short, mesh, limits, options))

        compiled: dict[str, Step] = {}
        scratch = costs.working_bytes(model, limits)
        depth = model.config.num_layers
        layers = depth if compile_layers is None else min(compile_layers, depth)
        if layers and topology.tpu and not reason:
            chips = make_mesh(parallel, topology.compile_only_devices())
            part = model if layers == depth else self.build(settled, num_hidden_layers=layers)
            logger.info("By arithmetic it fits, with %s", flags_of(options))
            logger.info("Compiling %d layers, which takes minutes; --compile-layers takes fewer, or 0", layers)
            try:
                compiled = steps.compile_steps(CompiledSteps(part, chips, limits, options), layers)
                code = sum(step.code_bytes for step in compiled.values())  # The layers of a loop share theirs.
                scratch = max(step.scratch_bytes for step in compiled.values()) + code
            except JaxRuntimeError as error:
                if not str(error).startswith("RESOURCE_EXHAUSTED") or "hbm" not in str(error).lower():
                    raise
                reason = f"the compiler says: {str(error).splitlines()[0]}"
        if limits.kv_chunk_pages:
            scratch += kv_chunks.device_bytes(model.caches(), limits.kv_chunk_pages)
        weights = memory.weight_bytes(model, parallel)
        caches = steps.device_bytes(CompiledSteps(model, mesh, limits, options).state)
        available = topology.memory(options.parallel.devices).free
        if not reason and weights + caches + scratch > available:
            reason = "a step needs more than the engine sets aside for it; use a smaller max_total_tokens"
        return Plan(
            fits=not reason,
            topology=str(topology),
            flags=flags_of(options),
            devices=options.parallel.devices,
            ranks=options.parallel.ranks,
            ep_size=parallel.ep,
            context_parallel=bool(parallel.context),
            bytes_per_device=weights + caches + scratch,
            available_bytes=available,
            weight_bytes=weights,
            cache_bytes=caches,
            scratch_bytes=scratch,
            host_bytes=engram.host_bytes(model),
            max_total_tokens=0 if reason else limits.pages * limits.page_size,
            context_length=0 if reason else limits.context,
            max_running_requests=limits.slots,
            chunked_prefill_size=limits.chunk,
            backends=backends,
            fallbacks=fallbacks,
            least_step_seconds=costs.least_seconds(model, limits, topology.chip),
            steps=compiled,
            reason=reason,
        )

    def limits(self, model: models.Model, options: Options, topology: Topology) -> SchedulerConfig | str:
        """Or why the engine would not start, or not with the context that was asked for."""
        available = topology.memory(options.parallel.devices)
        try:
            limits = memory.plan(model, options, available, self.transfers)
        except ValueError as error:
            return str(error)
        if limits.context < min(options.context_length or 0, options.max_total_tokens or math.inf):
            reason = f"the cache pool holds {limits.context} tokens, and context_length is {options.context_length}"
            return ". ".join(filter(None, [reason, available.limited_by]))
        return limits


def _with_small_steps(options: Options) -> Options:
    """The limits that were asked for stay."""
    sharers = options.dp_size if options.enable_dp_attention else 1
    return replace(
        options,
        chunked_prefill_size=options.chunked_prefill_size or SMALL_CHUNK,
        max_running_requests=options.max_running_requests or FEW_REQUESTS * sharers,
    )


def _layers_of_every_kind(config: Config) -> int:
    """The rest choose the same back ends, and take long to trace."""
    kinds = list(config.layer_kinds)[: config.num_layers]
    return 1 + max(map(kinds.index, kinds))


def flags_of(options: Options) -> str:
    """The server's flags for these options."""
    words = []
    for option in fields(options):
        value = getattr(options, option.name)
        flag = "--" + option.name.replace("_", "-")
        if option.name != "warmup" and (value != option.default or option.name == "tp_size"):
            text = json.dumps(dict(value)) if option.metadata["kind"] is dict else str(value)
            if value is False:
                words.append("--no-" + flag.removeprefix("--"))
            else:
                words += [flag] if value is True else [flag, text]
    return shlex.join(words)
