"""The mesh, and the one table from logical axes to mesh axes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

type Axes = Sequence[str | None]

MESH_AXES = {"rank": "dp", "heads": "tp", "mlp": "tp", "vocab": "tp", "experts": "tp"}


def make_mesh() -> Mesh:
    """A mesh of the first device."""
    return Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("dp", "tp"))


def spec(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(axis and MESH_AXES[axis] for axis in axes))


def sharding(mesh: Mesh, axes: Axes) -> NamedSharding:
    return NamedSharding(mesh, spec(axes))
