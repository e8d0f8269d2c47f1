"""What the engine needs of a model."""

from abc import abstractmethod

from flax import nnx
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float, Int

from dsa_jax.attention.backend import AttentionBackend
from dsa_jax.config.model import Config
from dsa_jax.distributed import collectives
from dsa_jax.distributed.mesh import Parallel
from dsa_jax.kv_cache.specs import Cache
from dsa_jax.layers.linear import Float32Linear, Input
from dsa_jax.layers.norm import RmsNorm
from dsa_jax.layers.params import Precision, param
from dsa_jax.layers.stack import Layers, declared_caches
from dsa_jax.models.sizes import Sizes
from pallas_kernels.dispatch import Backend
from pallas_kernels.rows import Rows


class TiedHead(Float32Linear):
    """A head that is also the embedding table, whose rows are read as they are."""

    stays_quantised = False


class Model(nnx.Module):
    layers: Layers
    head: Float32Linear
    head_backend: Backend = "xla"  # The engine's programs use their own, which need no gradients.

    def __init__(self, config: Config, precision: Precision, parallel: Parallel) -> None:
        self.config = config
        self.precision = precision
        self.parallel = parallel
        self.norm = RmsNorm(config.hidden_size, config.eps)
        if config.tied_embeddings:
            self.head = TiedHead(config.hidden_size, config.vocab_size, precision.dtype, ["vocab"])
        else:
            self.embed = param((config.vocab_size, config.hidden_size), precision.dtype, ["vocab"], std=1.0)
            self.head = Float32Linear(config.hidden_size, config.vocab_size, precision.dtype, [parallel.head_axis])

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.config, self.precision, self.parallel)

    @abstractmethod
    def __call__(self, state: AttentionBackend) -> Float[Array, "tokens ... hidden"]:
        """The residual stream after the last layer. The head is apart, since most tokens need no logits."""

    def abstract_hidden(self, tokens: int) -> ShapeDtypeStruct:
        """What a call returns."""
        return ShapeDtypeStruct((tokens, self.config.hidden_size), self.precision.dtype)

    def logits(self, hidden: Float[Array, "tokens ... hidden"]) -> Float[Array, "tokens vocab"]:
        return self.unembedded(self.norm(hidden))

    def embedded(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        table = self.head.weight[...] if self.config.tied_embeddings else self.embed[...]
        if collectives.parts("vocab") == 1:
            return table[tokens]
        rows = tokens - collectives.index("vocab") * len(table)
        return collectives.all_reduce(
            table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False), "vocab"
        )

    def unembedded(
        self, x: Float[Array, "tokens hidden"], head: Float32Linear | None = None
    ) -> Float[Array, "tokens vocab"]:
        head = head or self.head
        if head.axes[0] == "vocab":  # Each DP rank has a whole head.
            return collectives.all_gather(head(Input(Rows(x, self.head_backend))), "vocab", 1)
        everyones = head(Input(Rows(collectives.all_gather(x, "peers"), self.head_backend)))
        return collectives.all_gather(collectives.all_to_all(everyones, "peers", split=0, join=1), "vocab", 1)

    def speculate(
        self, hidden: Float[Array, "tokens ... hidden"], state: AttentionBackend, *, drafted: bool = False
    ) -> Float[Array, "tokens ... hidden"]:
        """One step of the MTP block, from the forward pass's `hidden` or, if `drafted`, from the step before.

        `state.tokens` are the tokens that follow those of `hidden`. The result predicts the ones after them.
        """
        raise NotImplementedError

    def draft_logits(self, hidden: Float[Array, "tokens ... hidden"]) -> Float[Array, "tokens vocab"]:
        """The logits of what `speculate` returned."""
        raise NotImplementedError

    def caches(self) -> list[Cache]:
        """Every cache that a layer declares."""
        return [cache for _, _, cache in declared_caches(self)]

    def unstacked(self) -> "Model":
        """A copy with a module for each layer. It shares every array but the stacked ones."""
        copy = nnx.clone(self)
        copy.layers = copy.layers.unstacked()
        return copy
