"""An op's implementations in order of preference, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Backend, Choice
from pallas_kernels.gpus import PORTABLE_SHARED_BYTES, TARGETS


@dataclass(frozen=True)
class Implementation:
    """One row of an op's table. Each of its functions takes the op's arguments."""

    target: str  # The instructions that it needs, as one of `gpus.TARGETS`, or else "tpu", "xla" or "reference".
    run: Callable[..., Any]
    unsupported_reason: Callable[..., str | None] = lambda *_: None
    when: Callable[..., bool] = lambda *_: True  # Other arguments are better served elsewhere, which is not recorded.
    interpretable: bool = False  # Then `run` also takes `interpret`.
    shared_bytes: int = PORTABLE_SHARED_BYTES  # The least that a block must be allowed. Hopper's kernels have Hopper's.

    @property
    def backend(self) -> Any:
        return "gpu" if self.target in TARGETS else self.target


def _gpu_kernels(table: Sequence[Implementation]) -> list[Implementation]:
    """With no GPU in sight they are an H100's, so that one can be lowered or interpreted anywhere."""
    gpu = dispatch.gpu()
    return [row for row in table if row.target in gpu.targets and row.shared_bytes <= gpu.shared_bytes]


def _first_supported(
    op: str, kernels: Sequence[Implementation], args: tuple, interpret: bool
) -> Implementation | str | None:
    """Or else why the last one cannot run, or None if none is meant for these arguments."""
    reason = None
    for kernel in kernels:
        if not kernel.when(*args):
            continue
        reason = kernel.unsupported_reason(*args) or dispatch.withheld_reason(op)
        if not reason and interpret and not kernel.interpretable:
            reason = "it has inline PTX, which Pallas cannot interpret"
        if not reason:
            return kernel
    return reason


def _supported(kernel: Implementation) -> str:
    device = dispatch.tpu_generation() or TARGETS[kernel.target]
    return f"{device} and a supported shape"


class Op:
    """An op that honours `backend`. Its table ends with the rows "xla" and "reference"."""

    def __init__(self, name: str, *table: Implementation) -> None:
        self.name = name
        self.table = table

    def __call__(self, *args: Any, backend: Backend, interpret: bool = False) -> Any:
        dispatch.check_backend(backend)
        chosen, reason = self._choose(backend, args, interpret)
        dispatch.note(Choice(self.name, chosen.backend, reason))
        if chosen.interpretable:
            return chosen.run(*args, interpret=interpret)
        return chosen.run(*args)

    def _rows(self, target: str) -> list[Implementation]:
        return [row for row in self.table if row.target == target]

    def _choose(self, backend: Backend, args: tuple, interpret: bool) -> tuple[Implementation, str]:
        if backend in ("xla", "reference"):
            return self._rows(backend)[0], "asked for"
        xla = self._rows("xla")[0]
        if backend == "tpu" or (backend == "auto" and dispatch.tpu_generation()):
            found = _first_supported(self.name, self._rows("tpu"), args, interpret) or dispatch.NO_TPU_KERNEL
        elif backend == "auto" and (reason := dispatch.gpu_unsupported_reason()):
            return xla, reason
        else:
            kernels = _gpu_kernels(self.table)
            found = _first_supported(self.name, kernels, args, interpret) or "it has no kernel for this GPU"

        if isinstance(found, Implementation):
            return found, _supported(found) if backend == "auto" else "asked for"
        if backend == "auto" or found == dispatch.NO_TPU_KERNEL:
            return xla, found
        raise ValueError(f"{self.name} cannot use the {backend!r} back end: {found}; use 'xla' or 'auto'")


class FusedOp:
    """GPU kernels that each stand for several of XLA's ops. These are shortcuts, so no back end insists on one."""

    def __init__(self, name: str, *table: Implementation) -> None:
        self.name = name
        self.table = table

    def kernel(self, *args: Any, backend: Backend) -> Callable[..., Any] | None:
        """What to run on these arguments, if anything. On a GPU the choice is recorded."""
        on_gpu = backend == "gpu" or (backend == "auto" and not dispatch.gpu_unsupported_reason())
        if not on_gpu:
            return None
        found = _first_supported(self.name, _gpu_kernels(self.table), args, interpret=False)
        if isinstance(found, Implementation):
            dispatch.note(Choice(self.name, "gpu", _supported(found)))
            return found.run
        if found:
            dispatch.note(Choice(self.name, "xla", found))
        return None
