"""The rows that attention reads, and its sink."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.common.paging import Pages
from pallas_kernels.common.stacks import Weight, read
from pallas_kernels.formats import Format


def sink_logits(sink: Weight | None, heads: int) -> Float[Array, " heads"]:
    if sink is None:
        return jnp.full(heads, -jnp.inf, jnp.float32)
    return read(sink).astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Source:
    """Token t reads the entries `indices[t, :lengths[t]]`, or with no indices the first `lengths[t]` entries.

    An entry is a row, or with `pages` an entry of the token's request. One that is out of range, like -1, is padding.
    """

    rows: Array
    format: Format = field(metadata={"static": True})
    indices: Any  # [tokens, slots], as an array or a `StackSlice`; or None.
    lengths: Int[Array, " tokens"]
    pages: Pages | None = None

    @property
    def entries(self) -> int:
        return self.pages.capacity if self.pages else self.rows.shape[0]

    @property
    def slots(self) -> int:
        """The most rows that a token reads."""
        return self.entries if self.indices is None else self.indices.shape[1]

    def read(self, slots: Int[Array, " n"]) -> tuple[Float[Array, "tokens n dim"], Bool[Array, "tokens n"]]:
        """Each token's rows in `slots`, and which are real."""
        entries = slots[None]
        if self.indices is not None:
            entries = read(self.indices).at[:, slots].get(mode="fill", fill_value=-1)
        real = (slots < self.lengths[:, None]) & (entries >= 0) & (entries < self.entries)
        rows = jnp.where(real, self.pages.rows(entries) if self.pages else entries, 0)
        # Padding may point at NaN, which a zero weight would not cancel.
        return jnp.where(real[..., None], self.format.decode((self.rows[rows],)), 0), real
