"""The object between a layer's projections: it stores state and attends."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int

from dsa_jax.cache import Cache, Paged, Ring
from pallas_kernels.dispatch import Backend


class Groups(NamedTuple):
    """The compression groups that a step completes, padded to a fixed number."""

    rows: Float[Array, "groups lookback width"]  # Oldest first; zero before the request's first token.
    last_token: Int[Array, " groups"]  # The token of this step that completes each; -1 pads.
    last_position: Int[Array, " groups"]


class State(Protocol):
    """All that a layer knows of requests and history. The engine passes a `PagedState`."""

    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]  # False for padding.
    backend: Backend
    selections: dict[int, Int[Array, "tokens k"]]  # Filled by the layers that attend by top-k, in order.

    def store(
        self, cache: Cache[Paged], rows: Float[Array, "rows dim"], tokens: Int[Array, " rows"] | None = None
    ) -> None:
        """Keep a row for each of `tokens` (-1 pads), or for every token."""

    def group(self, cache: Cache[Ring], rows: Float[Array, "tokens width"], ratio: int) -> Groups:
        """Keep a row a token, and return the latest rows at every token that ends a group of `ratio`."""

    def select(
        self, cache: Cache[Paged], q: Float[Array, "tokens heads dim"], weights: Float[Array, "tokens heads"], k: int
    ) -> Int[Array, "tokens k"]:
        """The numbers, within its request, of the `k` visible entries that each token scores highest; -1 pads."""

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        *,
        scale: float,
        value_dim: int,
        entries: Cache[Paged] | None = None,
        selection: Int[Array, "tokens k"] | None = None,
        window: tuple[Cache[Ring], Float[Array, "tokens dim"]] | None = None,
        sink: Float[Array, " heads"] | None = None,
    ) -> Float[Array, "tokens heads value_dim"]:
        """One softmax over the selected `entries` (all visible ones with no selection) and a sliding window.

        `window` is the ring and this step's new rows, which are kept.
        """
