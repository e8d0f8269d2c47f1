"""The object between a layer's projections: it stores state and attends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import set_current_trace, take_current_trace
from jaxtyping import Array, Bool, Float, Int

from dsa_jax.kv_cache.specs import Cache, Paged, Recurrent, SlidingWindow
from pallas_kernels import kda
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.dispatch import Backend
from pallas_kernels.rows import Rotate, Rows
from pallas_kernels.two_level import Blocks

type Layer = Callable[[Any, "AttentionBackend"], Any]


class Groups(NamedTuple):
    """The compression groups that a step completes, padded to a fixed number."""

    rows: Float[Array, "rows width"]
    # Each group's rows, oldest first; -1 before the request's first token.
    indices: Int[Array, "groups lookback"] | StackSlice
    last_token: Int[Array, " groups"]  # The token of this step that completes each; -1 pads.
    last_position: Int[Array, " groups"]


@dataclass(frozen=True)
class LayerLoop:
    """`period` layers from number `first` on, whose pattern comes `repeats` times in a row."""

    first: int
    period: int = 1
    repeats: int = 1
    selection_width: int = 0  # If any, layers reuse earlier selections, which must then travel between repeats.

    @property
    def body(self) -> range:
        """The layers of the first repeat. Weights and caches are kept under their numbers."""
        return range(self.first, self.first + self.period)

    def numbers(self, layer: int) -> range:
        """All the layers that `layer` of the body stands for."""
        return range(layer, self.first + self.period * self.repeats, self.period)


class AttentionBackend(ABC):
    """All that a layer knows of requests and history.

    `Rows` are vectors that are yet to be computed, so that computing, encoding and storing them can be one kernel.
    """

    defers_sums = False  # Whether layers may pass an `ExpertSum` on, whose form depends on the kernels that made it.

    def __init__(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"], real: Array, backend: Backend
    ) -> None:
        self.tokens = tokens
        self.positions = positions
        self.real: Bool[Array, " tokens"] = real  # False for padding.
        self.backend = backend
        self.ragged_ranks = 1  # As `dispatch_and_combine` takes it.
        self.layer = 0  # The number of the layer that is running.
        self.selection: Array | None = None  # The latest indexer's, for layers that have none of their own.
        self.candidates: Array | None = None  # The blocks to which an earlier indexer has limited later ones.
        self.upper: AttentionBackend | None = None  # For the first tokens, if only they need the upper layers.
        self.routed_experts: dict[int, Array] = {}  # What each layer's router chose.
        # By layer, [tokens, active] to use instead; -1 leaves a row alone.
        self.replayed_experts: dict[int, Array] = {}
        self._per_step: dict[Hashable, Any] = {}
        with take_current_trace() as trace:
            self._step_trace = trace

    def per_step[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """For what depends on the step alone. It is computed once, and ahead of any loop over layers."""
        if key not in self._per_step:
            with set_current_trace(self._step_trace):
                self._per_step[key] = make()
        return self._per_step[key]

    def run_layers[X](self, loop: LayerLoop, layer_at: Callable[[int, Array | int], Layer], x: X) -> X:
        """`layer_at` is given a layer of the loop's body and a repeat."""
        for repeat in range(loop.repeats):
            for number in loop.body:
                self.layer = loop.numbers(number)[repeat]
                x = layer_at(number, repeat)(x, self)
        return x

    def keep(self, cache: Cache[SlidingWindow], rows: Rows) -> None:  # noqa: B027
        """Keep a row a token, for a later step to read. A back end with no caches drops them."""

    def recur(self, cache: Cache[Recurrent], x: kda.Projections, weights: kda.Weights) -> Array:
        """Each head's output of Kimi delta attention. A back end with no caches starts from an empty state."""
        return kda.whole_sequence(x, weights)

    @abstractmethod
    def store(self, cache: Cache[Paged], rows: Rows, groups: Groups | None = None) -> None:
        """Keep a row for each of `groups`, or for every token."""

    @abstractmethod
    def group(self, cache: Cache[SlidingWindow], rows: Rows, ratio: int) -> Groups:
        """Keep a row a token, and return the latest rows at every token that ends a group of `ratio`."""

    @abstractmethod
    def select(
        self, cache: Cache[Paged], q: Rows, weights: Float[Array, "tokens heads"], k: int
    ) -> Int[Array, "tokens k"]:
        """The numbers, within its request, of the `k` visible entries that each token scores highest; -1 pads."""

    def select_two_level(
        self, cache: Cache[Paged], q: Rows, weights: Array, k: int, blocks: Blocks | None, candidates: Array | None
    ) -> tuple[Array, Array | None]:
        """`select` among `candidates`, which it also returns. Given only `blocks`, it finds them among all entries."""
        raise NotImplementedError(f"{type(self).__name__} cannot run DeepSeek-V4.1's indexer")

    @abstractmethod
    def attend(
        self,
        q: Rows,
        *,
        scale: float,
        value_dim: int,
        entries: Cache[Paged] | None = None,
        selection: Int[Array, "tokens k"] | None = None,
        window: tuple[Cache[SlidingWindow], Rows] | None = None,
        sink: Any = None,
        out_rope: Rotate | None = None,
    ) -> Rows:
        """One softmax over the selected `entries` (all visible ones with no selection) and a sliding window.

        `window` is the window's cache and this step's new rows, which are kept. `sink` has a logit for each head.
        `q` is [tokens, heads, dim]. Its last steps, and `out_rope` on the result, may be done by attention's kernel.
        """
