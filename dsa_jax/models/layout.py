"""The layout of a model on its devices: what the options ask for, and defaults for what they leave open."""

import math
from dataclasses import replace

from dsa_jax.config.chips import CHIPS, Chip
from dsa_jax.config.model import Config
from dsa_jax.config.options import Options
from dsa_jax.distributed.mesh import Parallel, divisors
from dsa_jax.models.traffic import Traffic
from pallas_kernels.common.arrays import round_up
from pallas_kernels.dispatch import gpu, gpu_unsupported_reason, on_tpu, tpu_generation
from pallas_kernels.gpus import most_alike

LINKED_GPUS = 8  # The most that one board's switches join.
WHOLE_TILE = 256  # An expert cut otherwise loses the GPU's FP4 decode kernel, and is padded at every call on a TPU.
TYPICAL_POSITION = 8192  # Of a token in a prompt long enough for prefill's speed to matter.


def choose(config: Config, options: Options) -> Parallel:
    parallel = _with_links(options)
    if options.ep_size is None:
        parallel = replace(parallel, ep=expert_sets(config, parallel))
    if options.enable_dsa_prefill_context_parallel is None and _context_parallel_wins(config, parallel, options):
        parallel = replace(parallel, context=options.dsa_prefill_cp_mode)
    return parallel


def expert_sets(config: Config, parallel: Parallel) -> int:
    moe = config.moe
    if moe is None:
        return 1
    most = math.gcd(parallel.tp, moe.experts)
    if parallel.size("peers") > 1:  # Tokens must travel, and whole experts let each skip most devices.
        return most
    # The fewest that leave each device whole tiles, since more sets get less even loads.
    return next((ep for ep in divisors(most) if moe.width % (parallel.tp // ep * WHOLE_TILE) == 0), 1)


def _context_parallel_wins(config: Config, parallel: Parallel, options: Options) -> bool:
    """Whether a token and layer save more in the kernels than they spend on links, all at the chip's peak rates."""
    devices = parallel.size("heads")
    if devices == 1 or not config.latent_attention:
        return False
    chip = _chip_with_kernels(options)
    if chip is None:
        return False
    position = min(TYPICAL_POSITION, (options.context_length or config.max_positions) // 2)
    heads_paid_for = round_up(math.ceil(config.heads / devices), chip.head_tile)
    heads_saved = heads_paid_for - round_up(config.heads, chip.head_tile) / devices
    saved = 4 * heads_saved * config.query_dim * config.rows_read(position) / chip.flops
    if indexer := config.indexer:
        scoring = 2 * indexer.heads * indexer.dim * (position // config.index_ratio) / chip.quantised_flops
        saved += config.indexer_share * scoring * (devices - 1) / devices
    return saved > Traffic(config, parallel, chip).context_seconds()


def _chip_with_kernels(options: Options) -> Chip | None:
    if options.kernel_backend in ("xla", "reference") or options.dtype == "float32":
        return None
    if generation := tpu_generation():
        return CHIPS.get(generation)
    return None if gpu_unsupported_reason() else CHIPS[most_alike(gpu())]


def _with_links(options: Options) -> Parallel:
    parallel = options.parallel
    if on_tpu():  # Its own links join its hosts, but its compiler refuses a ragged exchange on some slices.
        return replace(parallel, ragged=False)
    on_a_host = parallel.devices // options.nnodes
    linked = on_a_host if on_a_host <= LINKED_GPUS else math.gcd(on_a_host, LINKED_GPUS)
    return parallel if linked == parallel.devices else replace(parallel, linked=linked)
