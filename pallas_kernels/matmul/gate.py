"""What lies between an MLP's two products, described so that a kernel for either can do it on the way."""

from typing import NamedTuple


class Gate(NamedTuple):
    """`rows.SwiGlu`, and then rounding to `QuantisedActivations` in blocks of 128."""

    limit: float | None
    ue8m0: bool
