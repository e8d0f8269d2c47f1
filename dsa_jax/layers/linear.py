"""Products with one matrix, and the input that several of them share."""

from functools import cached_property

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.distributed.collectives import all_reduce
from dsa_jax.distributed.mesh import Axes
from dsa_jax.layers.matrix import Matrix
from pallas_kernels.formats import BLOCK, QuantisedActivations
from pallas_kernels.matmul.product import Normed, Product
from pallas_kernels.matmul.projections import project, project_and_round, project_in_parts
from pallas_kernels.rows import Norm, Rows


class Input:
    """Rows that matrices read. They are computed once and quantised once, however many do."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.backend = rows.backend
        self.dtype = rows.spec.dtype
        self.quantised: dict[bool, QuantisedActivations] = {}  # By whether the scales are UE8M0.
        self.products: dict[Linear, Array] = {}

    @cached_property
    def plain(self) -> Float[Array, "tokens inputs"]:
        return self.rows.array()

    def operand(self, matrix: Matrix) -> Array | QuantisedActivations:
        """As they enter a product: in E4M3 if the matrix's format has it so, except that float32 rounds nothing."""
        straddle = matrix.straddle if matrix.straddle and matrix.straddle.dim == -1 else None
        method = matrix.method
        if method is None or method.ue8m0 is None or self.dtype == jnp.float32:
            return straddle.inputs(self.plain) if straddle else self.plain
        ue8m0 = method.ue8m0
        block = method.rounding_block(self.backend)
        if straddle:
            return straddle.rounded(self.plain, ue8m0, block)
        if ue8m0 not in self.quantised and block == BLOCK:
            self.quantised[ue8m0] = self.rows.rounded(ue8m0)
        elif ue8m0 not in self.quantised:
            self.quantised[ue8m0] = QuantisedActivations.of(self.plain, ue8m0, block)
        return self.quantised[ue8m0]

    def origin(self, matrix: Matrix) -> Normed | None:
        """What `operand` is made from, if a norm and rounding are all it takes."""
        ue8m0 = matrix.method.ue8m0 if matrix.method else None
        if ue8m0 is None or matrix.straddle or callable(self.rows.start) or self.dtype != jnp.bfloat16:
            return None
        match self.rows.steps:
            case (Norm() as norm,) if norm.weight is not None:
                return Normed(self.rows.start, norm.weight, norm.eps, ue8m0)
        return None

    def feed(self, *linears: "Linear") -> "Input":
        """Make their products now, so that they can share a launch. Calling one then returns its own."""
        new = [linear for linear in linears if linear not in self.products]
        products = project([linear.product(self) for linear in new], self.backend)
        self.products.update(zip(new, products, strict=True))
        return self


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, axes: Axes = ()) -> None:
        super().__init__((outputs, inputs), dtype, axes)

    def product(self, x: Input) -> Product:
        return Product(x.operand(self), self.stored(), x.dtype, origin=x.origin(self))

    def __call__(self, x: Input, *, summed: bool = True) -> Float[Array, "tokens outputs"]:
        """Where the inputs are cut over devices, their products are added up, unless the caller will do it."""
        out = self.result(x.feed(self).products[self])
        return all_reduce(out, self.axes[-1]) if summed else out


class Float32Linear(Linear):
    """A product that is neither given rounded inputs nor rounded itself. No published model quantises these."""

    def product(self, x: Input) -> Product:
        return Product(x.plain, self.stored(), jnp.float32)

    def in_parts(self, x: Input) -> Float[Array, "parts tokens outputs"]:
        """They add up to the product. For a matrix that every device has whole."""
        return project_in_parts(self.product(x), x.backend)


class AbsorbedLinear(Linear):
    """MLA multiplies by each head's part of it, transposed, which no quantised kernel does."""

    stays_quantised = False


class GroupedLinear(Linear):
    """Each group of outputs reads its own inputs, which the official code does not round."""

    def product(self, x: Input) -> Product:
        weight = self.expanded(x.dtype) if self.straddle else self.stored()
        return Product(x.plain, weight, x.dtype, groups=x.plain.shape[1] // self.shape[1])

    def result(self, product: Array) -> Array:
        return product

    def feeding(self, reader: Matrix, x: Input) -> Input:
        """The product, as the input of `reader`."""
        ue8m0 = reader.method.ue8m0 if reader.method else None
        out, rounded = project_and_round(self.product(x), ue8m0, x.backend)
        result = Input(Rows(out, x.backend))
        if rounded and ue8m0 is not None:
            result.quantised[ue8m0] = rounded
        return result
