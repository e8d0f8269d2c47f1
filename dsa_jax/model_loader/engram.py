"""Gives Engram layers what is not an ordinary weight: their tables on the host, and each token's key."""

import copy
import logging
import mmap
import weakref
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from checkpoints_convert import host_tables
from checkpoints_convert.listing import Listing
from checkpoints_convert.tensors import DTYPES, E8M0, FLOATS, Tensor
from dsa_jax.distributed.mesh import sharding
from dsa_jax.layers.engram import SCALE_BLOCK, Engram, HostEmbedding
from dsa_jax.model_loader import random_weights
from dsa_jax.model_loader.placement import from_host
from dsa_jax.model_loader.token_keys import read_token_keys
from dsa_jax.models import Model
from dsa_jax.worker import cuda_driver
from pallas_kernels.formats import FP8
from pallas_kernels.host_rows import HostTable, reads_in_place

logger = logging.getLogger(__name__)

RANDOM_EXPONENT = 122  # Random codes have a deviation of about 2^5.


def engrams(model: Model) -> list[Engram]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Engram)]


def tables(model: Model) -> list[HostTable]:
    return [part.table for engram in engrams(model) for part in engram.embed.parts]


def host_bytes(model: Model) -> int:
    """On each machine, however many devices and copies of the model it has."""
    return sum(table.rows * table.row_bytes for table in tables(model))


def match(model: Model, listing: Listing) -> Listing:
    """Checks the tables and the tokenizer, and gives the abstract `model` the tables' formats. Returns the rest."""
    rest = copy.copy(listing)
    rest.entries = dict(listing.entries)
    read_keys = cache(partial(read_token_keys, listing.folder, model.config.vocab_size))
    for engram in engrams(model):
        tensors = list(_take_tensors(engram, rest))
        engram.embed = HostEmbedding(*map(_abstract_table, tensors))
        engram.source.tensors = tensors
        engram.source.token_keys = read_keys(engram.config.keys)
    return rest


def quantise_as_published(model: Model) -> None:
    for engram in engrams(model):
        engram.embed = HostEmbedding.random(engram.config, FP8)


def load(model: Model, mesh: Mesh) -> None:
    """Maps what `match` found."""
    for engram in engrams(model):
        for part, tensor in zip(engram.embed.parts, engram.source.tensors, strict=True):
            part.table.pieces = host_tables.mapped(tensor)
        _place(engram, engram.source.token_keys, mesh)


def randomise(model: Model, mesh: Mesh, seed: int) -> None:
    for engram in engrams(model):
        generator = np.random.default_rng(random_weights.key(seed, f"layers.{engram.config.layer}.engram.embed"))
        for part in engram.embed.parts:
            part.table.pieces = [_random_piece(part.table, generator)] * part.table.piece_count
        _place(engram, np.arange(model.config.vocab_size, dtype=np.int32) % engram.config.keys, mesh)


def _take_tensors(engram: Engram, listing: Listing) -> Iterator[Tensor]:
    config = engram.config

    def take(part: str, width: int, dtypes: tuple[str, ...]) -> Tensor:
        name = f"layers.{config.layer}.engram.embed.{part}"
        if name not in listing.entries:
            listing.missing(name)
        tensor = listing.entries.pop(name).values
        if tensor.shape != (config.rows, width):
            tensor.refuse(f"has shape {list(tensor.shape)}, but the config calls for {[config.rows, width]}")
        if tensor.dtype not in dtypes:
            tensor.refuse(f"has type {tensor.dtype}, but must be one of {', '.join(dtypes)}")
        return tensor

    values = take("weight", config.head_dim, (*FLOATS, "F8_E4M3"))
    yield values
    if values.dtype not in FLOATS:
        yield take("scale", -(-config.head_dim // SCALE_BLOCK), E8M0)


def _abstract_table(tensor: Tensor) -> HostTable:
    rows, width = tensor.shape
    return HostTable(rows, width, DTYPES[tensor.dtype], host_tables.mapped_piece_rows(tensor))


def _random_piece(table: HostTable, generator: np.random.Generator) -> np.ndarray:
    memory = mmap.mmap(-1, table.piece_rows * table.row_bytes)  # Whole pages, since a page is locked only once.
    piece = np.frombuffer(memory, table.dtype).reshape(table.piece_rows, -1)
    if table.dtype == np.uint8:
        piece[:] = RANDOM_EXPONENT
    elif table.dtype == FP8:
        piece.view(np.uint8)[:] = generator.integers(0, 256, piece.shape, np.uint8) & 0xEF  # No NaN.
    else:
        piece[:] = generator.standard_normal(piece.shape, np.float32)
    return piece


def _place(engram: Engram, token_keys: np.ndarray, mesh: Mesh) -> None:
    everywhere = sharding(mesh, ())
    engram.token_keys.set_value(from_host(token_keys, everywhere))
    for part in engram.embed.parts:
        device = mesh.local_devices[0]
        if device.platform == "gpu" and reads_in_place(part.table, "auto"):
            page_lock(part.table, device.local_hardware_id)
        part.addresses.set_value(from_host(part.table.addresses(), everywhere))


def page_lock(table: HostTable, ordinal: int) -> None:
    """The GPUs can then read it at the host's own addresses. This reads all of a mapped file into memory."""
    locked: list[np.ndarray] = []
    weakref.finalize(table, _unlock, locked, ordinal).atexit = False
    try:
        for piece in {id(piece): piece for piece in table.pieces}.values():
            cuda_driver.page_lock(ordinal, piece.ctypes.data, piece.nbytes, read_only=not piece.flags.writeable)
            locked.append(piece)
    except cuda_driver.CudaError as error:
        size = table.rows * table.row_bytes / 1e9
        raise ValueError(
            f"an Engram table of {size:.3g} GB cannot be locked in the host's memory for the GPU: {error}; "
            "free that much memory, or put the checkpoint on a local disk or in /dev/shm"
        ) from None


def _unlock(pieces: list[np.ndarray], ordinal: int) -> None:
    for piece in pieces:
        cuda_driver.page_unlock(ordinal, piece.ctypes.data)
