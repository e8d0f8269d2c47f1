"""Every round of Sinkhorn's normalisation in one launch. A thread holds one token's matrix in its registers."""

from functools import partial

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.launch import launch
from pallas_kernels.simt import WARPGROUP, Ref


def obstacle(n: int) -> str | None:
    return f"matrices of {n} x {n} are larger than 8 x 8" if n > 8 else None


@partial(jax.jit, static_argnames=("rounds", "eps", "interpret"))
def sinkhorn(matrices: Array, rounds: int, eps: float, interpret: bool) -> Array:
    tokens, n, _ = matrices.shape
    by_token = pad_to(matrices, round_up(tokens, WARPGROUP), fill=1).transpose(1, 2, 0)

    def normalise_columns_and_transpose(matrix: list[list[Array]]) -> list[list[Array]]:
        columns = list(zip(*matrix, strict=True))
        factors = [1 / (sum(column[1:], column[0]) + eps) for column in columns]
        return [[x * factor for x in column] for column, factor in zip(columns, factors, strict=True)]

    def sinkhorn_kernel(source: Ref, out: Ref) -> None:
        mine, half_round = pl.ds(lax.axis_index("block") * WARPGROUP, WARPGROUP), normalise_columns_and_transpose
        first = half_round([[source[i, j, mine] for j in range(n)] for i in range(n)])
        for j, column in enumerate(lax.fori_loop(1, rounds, lambda _, x: half_round(half_round(x)), first)):
            for i, x in enumerate(column):
                out[i, j, mine] = x

    return launch(
        sinkhorn_kernel,
        by_token,
        out_type=jax.ShapeDtypeStruct(by_token.shape, by_token.dtype),
        blocks=by_token.shape[2] // WARPGROUP,
        interpret=interpret,
    ).transpose(2, 0, 1)[:tokens]
