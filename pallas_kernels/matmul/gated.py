"""An MLP's first two products with its `Gate`, in one launch. Where no kernel takes them, they are done apart."""

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.matmul import sm90, sm90_kernel

# Its kernels take the rows, the matrices of the gate and of the other factor, and the `Gate`.
GATED = FusedOp(
    "matmul",
    Implementation("sm90", sm90.gated_matmul, sm90_kernel.gate_unsupported_reason, when=sm90.gate_is_faster),
)
