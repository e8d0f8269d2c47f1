"""Where state lives between steps. A cache is found by name and kind, never by its place in a list."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dsa_jax.batch import PAGE_SIZE
from dsa_jax.sharding import sharding, size
from pallas_kernels.arrays import round_up
from pallas_kernels.formats import Format, Stored


@dataclass(frozen=True)
class Paged:
    """One row for every `ratio` tokens, in pages that a request's page table lists."""

    ratio: int
    format: Format

    @property
    def rows_per_page(self) -> int:
        return PAGE_SIZE // self.ratio


@dataclass(frozen=True)
class Ring:
    """The last `lookback` rows of each request, the newest included, at `position % size`."""

    lookback: int
    format: Format
    spans_pages: bool = True  # If not, it holds nothing of use at a page boundary, and snapshots leave it out.
    spare: int = 0  # Rows more, so that drafts overwrite none that a rejection would need.

    @property
    def size(self) -> int:
        return self.lookback + self.spare


@dataclass(frozen=True)
class Cache[Kind: Paged | Ring]:
    """A layer's declaration of some state, and its key to that state."""

    name: str
    kind: Kind


@jax.tree_util.register_dataclass
@dataclass
class Caches:
    """The arrays of every declared cache. Outside `shard_map` each has a leading DP-rank axis."""

    arrays: dict[str, Stored]
    declared: tuple[Cache, ...] = field(metadata={"static": True})

    def __getitem__(self, cache: Cache) -> Stored:
        self._check(cache)
        return self.arrays[cache.name]

    def __setitem__(self, cache: Cache, value: Stored) -> None:
        self._check(cache)
        self.arrays[cache.name] = value

    def _check(self, cache: Cache) -> None:
        kind = next((known.kind for known in self.declared if known.name == cache.name), None)
        if kind is None:
            raise KeyError(f"no cache is named {cache.name!r}")
        if kind != cache.kind:
            raise TypeError(f"cache {cache.name!r} is {kind}, but was asked for as {cache.kind}")


def page_bytes(declared: Iterable[Cache]) -> int:
    """What one page costs, over all paged caches."""
    return sum(c.kind.rows_per_page * c.kind.format.row_bytes for c in declared if isinstance(c.kind, Paged))


def slot_bytes(declared: Iterable[Cache]) -> int:
    """What one running request costs, over all rings."""
    return sum(c.kind.size * c.kind.format.row_bytes for c in declared if isinstance(c.kind, Ring))


def allocate(declared: Iterable[Cache], mesh: Mesh, *, pages: int, slots: int) -> Caches:
    """Zeroed caches for every DP rank. The counts include the spare page 0 and slot 0."""
    declared = tuple(declared)
    arrays: dict[str, Stored] = {}
    for cache in declared:
        if cache.name in arrays:
            raise ValueError(f"two caches are named {cache.name!r}")
        kind = cache.kind
        rows = round_up(pages * kind.rows_per_page, kind.format.align) if isinstance(kind, Paged) else slots * kind.size
        arrays[cache.name] = tuple(
            jnp.zeros((size(mesh, "rank"), rows, *part.shape), part.dtype, device=sharding(mesh, ["rank"]))
            for part in kind.format.parts
        )
    return Caches(arrays, declared)
