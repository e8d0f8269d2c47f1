"""The memory plan: from an abstract model and one device's memory, the sizes of each DP rank's pools."""

import logging
import math
from dataclasses import replace

from flax import nnx

from dsa_jax.attention.caches import MAX_ROWS
from dsa_jax.config.checks import refuse
from dsa_jax.config.options import Options
from dsa_jax.disaggregation import kv_chunks
from dsa_jax.distributed.mesh import ONE_DEVICE, Parallel
from dsa_jax.kv_cache import specs
from dsa_jax.kv_cache.specs import PAGE_SIZE, Cache, Recurrent
from dsa_jax.layers.matrix import Matrix
from dsa_jax.model_loader import checkpoint
from dsa_jax.models import layout
from dsa_jax.models.base import Model
from dsa_jax.models.sizes import Sizes
from dsa_jax.sampling.params import MAX_BIASES
from dsa_jax.scheduler.config import SchedulerConfig
from dsa_jax.worker.device_memory import DeviceMemory, format_bytes
from dsa_jax.worker.steps import LOGITS_TILE, SLOT_COPIES
from pallas_kernels.indexer import SCORE_BYTES

logger = logging.getLogger(__name__)

DEFAULT_SLOTS = 64
DEFAULT_CHUNK = 8192
CPU_SLOTS = 8
CPU_CHUNK = 512
CPU_POOL_BYTES = 2**28
CPU_LEAST_TOKENS = 4096
REFERENCE_CONTEXT = 4096  # The reference ops score every position that a page table could hold.
SELECTION_BYTES = 2**27  # The most that `LLM.selections` asks of one chunk.
POOL_CONTEXTS = 4  # The default pool's most, for each running request, with a prefix cache.
MAX_POOL_TOKENS = 2**30
PAGES_PER_SNAPSHOT = 16
SPARE_SNAPSHOTS = 32  # On top of those, and of two for each running request.
RECURRENT_SPARE_SHARE = 0.15  # The most that those take of the room for the pool, if they hold recurrent states.
POOL_SHARE = 0.9  # Of what is left. The rest allows for fragmentation.
FREE_BITS = 9  # The leading bits of free memory that size the default pool: steps of 256 MiB on an H100.


def weight_bytes(model: Model, parallel: Parallel = ONE_DEVICE) -> int:
    """On each device."""
    arrays = ((variable.get_value(), variable.axes) for variable in checkpoint.variables(model).values())
    return sum(math.prod(x.shape) * x.dtype.itemsize // math.prod(map(parallel.size, axes)) for x, axes in arrays)


def _fixed_scratch_bytes(model: Model, caches: list[Cache], limits: SchedulerConfig) -> int:
    """What a step needs beside its tokens' activations."""
    logits = 4 * model.config.vocab_size * (6 * limits.slots * limits.decode_width + LOGITS_TILE)
    joined_ring = (limits.slots + 1) * max((c.block_bytes for c in caches if not c.kind.paged), default=0)
    copied_states = SLOT_COPIES * specs.slot_bytes(c for c in caches if isinstance(c.kind, Recurrent))
    tiles = 2 * SCORE_BYTES  # Scores and top-k's work on them, or the XLA paths' tiles.
    quantised = (m for _, m in nnx.iter_modules(model) if isinstance(m, Matrix) and m.quantised)
    expanded = 4 * max((math.prod(m.shape[-2:]) for m in quantised), default=0)  # Some are expanded at use.
    selections = 8 * SELECTION_BYTES if model.config.indexer else 0
    return logits + 2 * joined_ring + copied_states + tiles + expanded + selections


def plan(model: Model, options: Options, memory: DeviceMemory, transfers: bool = False) -> SchedulerConfig:
    """With `transfers`, it leaves room for the KV chunks of a prefill or decode server."""
    wanted = _wanted_limits(model, options, memory.on_cpu, transfers)
    budget = _Budget(model, options, memory, wanted)
    try:
        tokens = budget.pool_tokens()
    except ValueError as error:
        if memory.limited_by:
            raise ValueError(f"{error}. {memory.limited_by}") from None
        raise
    pages = _pages(tokens)
    limits = replace(wanted, pages=pages, context=min(wanted.context, tokens), snapshots=budget.snapshots(pages))
    logger.info("Memory on each device: %s; context length %d", budget.describe(limits), limits.context)
    if memory.limited_by:
        logger.info("%s", memory.limited_by)
    return limits


def warn_if_context_is_cut(limits: SchedulerConfig, options: Options) -> None:
    asked = options.context_length
    if asked and limits.context < asked:
        logger.warning(
            "context_length is cut from %d to the %d tokens that the cache pool holds", asked, limits.context
        )


def _context_length(model: Model, options: Options) -> int:
    longest = model.config.max_positions
    if options.context_length is None:
        return min(longest, REFERENCE_CONTEXT) if options.kernel_backend == "reference" else longest
    if options.context_length > longest:
        advice = f"at most the model's {longest}, or raise max_position_embeddings in hf_overrides"
        refuse("context_length", options.context_length, advice)
    return options.context_length


def _wanted_limits(model: Model, options: Options, on_cpu: bool, transfers: bool) -> SchedulerConfig:
    """The limits if memory were no object. The pool has only the pages that running requests can use."""
    context = _context_length(model, options)
    slots = options.per_rank(options.max_running_requests) or (CPU_SLOTS if on_cpu else DEFAULT_SLOTS)
    chunk = options.per_rank(options.chunked_prefill_size or (CPU_CHUNK if on_cpu else DEFAULT_CHUNK))
    assert chunk
    tokens = slots * _pages(context) * PAGE_SIZE
    if options.max_total_tokens:
        tokens = min(tokens, options.max_total_tokens)
    chunk = min(chunk, tokens)
    return SchedulerConfig(
        page_size=PAGE_SIZE,
        pages=_pages(tokens),
        slots=min(slots, _pages(tokens)),  # Each running request holds a page.
        chunk=chunk,
        context=context,
        speculative_tokens=options.speculative_num_steps,
        kv_chunk_pages=kv_chunks.most_pages(model.caches(), _pages(chunk)) if transfers else 0,
        upper_reach=model.config.upper_reach,
        fine_buckets=not on_cpu,
    )


class _Budget:
    """What each use takes of one device, which holds its share of the weights and all of its DP rank's caches."""

    def __init__(self, model: Model, options: Options, memory: DeviceMemory, wanted: SchedulerConfig) -> None:
        self.options = options
        self.memory = memory
        self.wanted = wanted
        parallel = layout.choose(model.config, options)  # The planner tries one model in many layouts.
        self.caches = specs.cut_over(model.caches(), parallel.size("heads"))
        self.weight_bytes = weight_bytes(model, parallel)

        self.running_tokens = wanted.pages * PAGE_SIZE  # Any more of the pool can only hold cached prefixes.
        if options.max_total_tokens:
            self.running_tokens = min(self.running_tokens, options.max_total_tokens)
        if options.disable_radix_cache:
            self.useful_tokens = self.running_tokens
            self.snapshot_bytes = 0
        else:
            self.useful_tokens = options.max_total_tokens or POOL_CONTEXTS * self.running_tokens
            self.snapshot_bytes = specs.slot_bytes(specs.in_snapshots(self.caches))
        sampling_bytes = 4 * model.config.vocab_size + 8 * MAX_BIASES  # A request's token counts and logit biases.
        slot_bytes = specs.slot_bytes(self.caches) + sampling_bytes
        # Each pool has one more block, which belongs to no request.
        self.state_bytes = (wanted.slots + 1) * slot_bytes + self.snapshot_bytes
        hidden = model.abstract_hidden(wanted.prefill_buckets[-1])
        self.state_bytes += hidden.size * hidden.dtype.itemsize

        sizes = Sizes(model.config, model.precision, parallel)
        step = max(wanted.chunk, wanted.slots * wanted.decode_width)
        self.scratch_bytes = step * sizes.activation_bytes() + sizes.exchange_bytes(step)
        if not memory.on_cpu:  # A CPU's memory is not reserved ahead, and tiles only reach their caps on large models.
            self.scratch_bytes += _fixed_scratch_bytes(model, self.caches, wanted)
        if wanted.kv_chunk_pages:
            self.scratch_bytes += kv_chunks.device_bytes(self.caches, wanted.kv_chunk_pages)

        self.spare_snapshots = min(SPARE_SNAPSHOTS + 2 * wanted.slots, _pages(self.useful_tokens))
        self.pages_per_snapshot = PAGES_PER_SNAPSHOT
        self.page_bytes = max(specs.page_bytes(self.caches), 1)
        if self.snapshot_bytes and any(isinstance(cache.kind, Recurrent) for cache in self.caches):
            # Such a snapshot is as large as dozens of pages, and would crowd them out.
            static = memory.total - self.scratch_bytes
            if options.mem_fraction_static:
                static = min(static, int(options.mem_fraction_static * memory.total))
            room = int(RECURRENT_SPARE_SHARE * (static - self.weight_bytes - self.state_bytes))
            self.spare_snapshots = min(self.spare_snapshots, max(room // self.snapshot_bytes, 1))
            self.pages_per_snapshot = max(PAGES_PER_SNAPSHOT, self.snapshot_bytes // self.page_bytes)
        self.page_bytes += math.ceil(self.snapshot_bytes / self.pages_per_snapshot)
        self.state_bytes += self.spare_snapshots * self.snapshot_bytes

    def pool_tokens(self) -> int:
        """Raises a ValueError if there is no room for the pool, or for the one that was asked for."""
        most_pages = self._most_pages()
        default = min(self.useful_tokens, self._default_pages(most_pages) * PAGE_SIZE)
        if self.options.max_total_tokens is None:
            return default
        if _pages(self.useful_tokens) <= most_pages:
            return self.useful_tokens
        if self.wanted.pages <= most_pages:  # What does not fit could only have held cached prefixes.
            return max(self.running_tokens, default)
        if most_pages == self._addressable_pages():
            why = "since a pool's rows are numbered in 32 bits"
        else:
            why = f"which is what fits in {format_bytes(self.memory.free)} after {self._summary()}"
        refuse("max_total_tokens", self.options.max_total_tokens, f"at most {most_pages * PAGE_SIZE}, {why}")

    def snapshots(self, pages: int) -> int:
        if not self.snapshot_bytes:
            return 0
        return min(pages, self.spare_snapshots + pages // self.pages_per_snapshot)

    def describe(self, limits: SchedulerConfig) -> str:
        pool = format_bytes(limits.pages * self.page_bytes)
        text = f"{self._summary()}, pool of {limits.pages * PAGE_SIZE} tokens {pool}"
        if limits.snapshots:
            snapshots = format_bytes(limits.snapshots * self.snapshot_bytes)
            text += f"; state and pool include {limits.snapshots} snapshots {snapshots}"
        return text

    def _summary(self) -> str:
        weights = format_bytes(self.weight_bytes)
        state = format_bytes(self.state_bytes)
        scratch = format_bytes(self.scratch_bytes)
        text = f"weights {weights}, state of {self.wanted.slots} requests {state}, scratch {scratch}"
        if self.options.mem_fraction_static:
            text += f", with mem_fraction_static={self.options.mem_fraction_static}"
        return text

    def _pages_within(self, static_bytes: int) -> int:
        """The pool's pages, if weights and caches may take `static_bytes`."""
        return (static_bytes - self.weight_bytes - self.state_bytes) // self.page_bytes - 1

    def _most_pages(self) -> int:
        free = format_bytes(self.memory.free)
        if self.weight_bytes > self.memory.free:
            raise ValueError(
                f"the weights need {format_bytes(self.weight_bytes)} and the device has {free} free; use more devices "
                "(tp_size, ep_size), or fewer layers with hf_overrides={'num_hidden_layers': 4}"
            )
        pages = self._pages_within(self.memory.free - self.scratch_bytes)
        if pages < 1:
            sharers = self.options.dp_size if self.options.enable_dp_attention else 1
            raise ValueError(
                f"no room is left for a cache pool in {free}, after {self._summary()}; use a chunked_prefill_size "
                f"below {self.wanted.chunk * sharers} or a max_running_requests below {self.wanted.slots * sharers}"
            )
        if self.options.mem_fraction_static:
            pages = min(pages, self._pages_by_fraction(self.options.mem_fraction_static))
        return min(pages, self._addressable_pages())

    def _pages_by_fraction(self, fraction: float) -> int:
        pages = self._pages_within(int(fraction * self.memory.total))
        if pages < 1:
            least_bytes = self.weight_bytes + self.state_bytes + 2 * self.page_bytes + 1
            least = math.ceil(1000 * least_bytes / self.memory.total) / 1000
            refuse("mem_fraction_static", fraction, f"at least {least}, to leave a cache pool after {self._summary()}")
        return pages

    def _addressable_pages(self) -> int:
        """Rows are numbered in 32 bits, and the layers of a stack share a pool."""
        pages = MAX_POOL_TOKENS // PAGE_SIZE
        for cache in self.caches:
            blocks = (MAX_ROWS - cache.kind.format.align) // (cache.layers * cache.kind.block_rows) - 1
            if cache.kind.paged:
                pages = min(pages, blocks)
            elif cache.kind.in_snapshots and self.snapshot_bytes:
                pages = min(pages, (blocks - self.spare_snapshots) * self.pages_per_snapshot)
        return pages

    def _default_pages(self, most_pages: int) -> int:
        pages = most_pages
        if not self.options.mem_fraction_static:
            # Programs are compiled for a pool's size, so it must not follow small changes in free memory.
            dropped = max(self.memory.free.bit_length() - FREE_BITS, 0)
            free = self.memory.free >> dropped << dropped
            left = self._pages_within(free - self.scratch_bytes)
            pages = min(pages, max(1, int(POOL_SHARE * left)))
        if self.memory.on_cpu:
            least_tokens = max(CPU_LEAST_TOKENS, self.options.context_length or 0)
            pages = min(pages, max(CPU_POOL_BYTES // self.page_bytes, _pages(least_tokens)))
        return pages


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
