"""Starts a model, checks requests and hands them to the driver. `LLM` and the server are both thin layers on this."""

import json
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from checkpoints_convert.quantisation import declared
from checkpoints_convert.source import locate
from dsa_jax import checkpoint, models
from dsa_jax.config_parser import parse_config
from dsa_jax.engine import memory
from dsa_jax.engine.checks import refuse
from dsa_jax.engine.compiler import keep_programs_on_disk
from dsa_jax.engine.driver import Driver, Listener
from dsa_jax.engine.options import Options
from dsa_jax.engine.outputs import Emit, Generation, Probing
from dsa_jax.engine.prompts import to_ids
from dsa_jax.engine.request import Probe, Request
from dsa_jax.engine.runner import Runner
from dsa_jax.engine.sampling_params import SamplingParams
from dsa_jax.engine.scheduler import Scheduler
from dsa_jax.layers.params import Precision
from dsa_jax.presets import PRESETS
from dsa_jax.sharding import make_mesh
from dsa_jax.text.tokenizer import Tokenizer
from pallas_kernels.dispatch import device_obstacle

logger = logging.getLogger(__name__)

DEMO = "tiny-v4"


class Engine:
    """Safe to call from any thread. Its owner must close `driver`."""

    def __init__(self, model: str | os.PathLike | None, options: Options) -> None:
        if options.kernel_backend == "gpu" and (obstacle := device_obstacle()):
            refuse("kernel_backend", "gpu", f"'auto' or 'xla', since {obstacle}")
        dummy, overrides = model is None or options.load_format == "dummy", dict(options.hf_overrides or {})
        self.tokenizer: Tokenizer | None
        if model is None:
            logger.warning("No model was given: this is a tiny V4 with random weights and a byte tokenizer")
            raw = PRESETS[DEMO] | overrides
            self.config, self.tokenizer = parse_config(PRESETS[DEMO], overrides), Tokenizer.of_bytes()
        else:
            folder = locate(model, weights=not dummy)
            self.config, self.tokenizer = checkpoint.read_config(folder, overrides), Tokenizer.read(folder)
            raw = json.loads((folder / "config.json").read_bytes()) | overrides
        self.eos = set(self.config.eos_token_ids)
        if self.tokenizer and self.tokenizer.eos is not None:
            self.eos.add(self.tokenizer.eos)

        keep_programs_on_disk()
        mesh = make_mesh()
        device = mesh.devices.flat[0]
        quantisation = declared(raw) if dummy and options.dtype == "auto" else None
        network = models.build(self.config, choose_precision(options, raw, quantised=bool(quantisation)))
        if quantisation:
            checkpoint.quantise_as_published(network, quantisation)
        self.limits = memory.plan_for(network, options, device)
        if dummy:
            checkpoint.randomise(network, mesh)
        else:
            checkpoint.load(network, folder, mesh)
        warmup = device.platform != "cpu" if options.warmup is None else options.warmup
        self.driver = Driver(Scheduler(self.limits), Runner(network, mesh, self.limits, options, warmup))

    def generations(
        self, prompts: Sequence[Any], params: Sequence[SamplingParams], emit: Emit
    ) -> dict[Request, Listener]:
        """Checked requests for `driver.submit`, so that one bad prompt starts none."""
        requests: dict[Request, Listener] = {}
        stop_ids: dict[int, set[int]] = {}  # Thousands of prompts may share one long list.
        for index, (prompt, p) in enumerate(zip(prompts, params, strict=True)):
            if id(p) not in stop_ids:
                stop_ids[id(p)] = self._stop_ids(p)
            ids = self._ids(prompt, f"prompt {index}" if len(prompts) > 1 else "the prompt", generating=True)
            limit = min(len(ids) + int(p.max_tokens or self.limits.context), self.limits.context)
            request = Request(ids, limit, p, seed=secrets.randbits(64) if p.seed is None else int(p.seed) % 2**64)
            requests[request] = Generation(index, request, stop_ids[id(p)], self.tokenizer, emit)
        return requests

    def probing(self, prompt: Any, probe: Probe, emit: Callable[[Any], None]) -> dict[Request, Listener]:
        ids = self._ids(prompt, "the prompt", generating=False)
        request = Request(ids, len(ids) + 1, probe=probe)
        if probe == "selections" and (indexer := getattr(self.config, "indexer", None)):
            request.max_chunk = max(1, memory.SELECTION_BYTES // (4 * indexer.top_k * self.config.num_layers))
        return {request: Probing(request, emit)}

    def _stop_ids(self, params: SamplingParams) -> set[int]:
        if params.stop and not self.tokenizer:
            refuse("stop", params.stop, "stop_token_ids, since this model has no tokenizer.json")
        if max(params.stop_token_ids or [0]) >= self.config.vocab_size:
            refuse("stop_token_ids", params.stop_token_ids, f"ids in the vocabulary, below {self.config.vocab_size}")
        return {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.eos)}

    def _ids(self, prompt: Any, name: str, generating: bool) -> list[int]:
        ids, context = to_ids(prompt, name, self.tokenizer, self.config.vocab_size), self.limits.context
        if len(ids) + generating > context:
            by_pool = context < self.config.max_positions and self.limits.pages_for(context) == self.limits.pages
            raise ValueError(
                f"{name} is too long: it has {len(ids)} tokens, and the context length is {context}"
                + (", including at least one to generate" if generating else "")
                + ("; that is all the cache pool holds (max_total_tokens)" if by_pool else " (context_length)")
            )
        return ids


def choose_precision(options: Options, raw: dict[str, Any], quantised: bool = False) -> Precision:
    """`raw` is the content of config.json, and `quantised` says whether any matrix will be."""
    dtype = options.dtype
    if dtype == "auto":
        stored = raw.get("dtype") or raw.get("torch_dtype")
        dtype = "float32" if stored == "float32" and not (quantised or raw.get("quantization_config")) else "bfloat16"
    if dtype == "float32" and options.kv_cache_dtype != "auto":
        refuse("kv_cache_dtype", options.kv_cache_dtype, "'auto', since float32 rounds nothing, or dtype='bfloat16'")
    # The official code of these two rounds what it caches.
    official = quantised and dtype == "bfloat16" and raw["model_type"] in ("deepseek_v32", "deepseek_v4")
    fp8_cache = official if options.kv_cache_dtype == "auto" else options.kv_cache_dtype == "fp8_e4m3"
    return Precision(jnp.dtype(dtype), fp8_cache)
