"""On a kind of device that we have not run, each kernel must agree with the XLA path before a model may use it."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from dsa_jax.models import Model
from dsa_jax.worker.executable_cache import cache_folder, environment
from dsa_jax.worker.kernel_cases import NamedCase, Scale, kernel_cases
from pallas_kernels import dispatch

logger = logging.getLogger(__name__)

# With two tokens for each of Hopper's multiprocessors and more, a chunk takes the kernels' long-prompt forms.
SMALL = Scale(requests=5, chunk=272, context=512, experts=8, outputs=512, uneven=True)

_passed: set[str] = set()


def check_kernels(model: Model, mesh: Mesh, gather: Callable[[Any], list[Any]]) -> None:
    """From now on, an op whose kernel failed on any host takes the XLA path on all. `model` may be abstract."""
    failures = {} if dispatch.is_proven() else _failures(model, mesh.local_devices[0])
    for theirs in gather(failures):
        dispatch.REJECTED.update(theirs)


def one_line(error: Exception) -> str:
    """A compiler's message can hold a whole program."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def _failures(model: Model, device: Any) -> dict[str, str]:
    """Only passes are remembered between runs, since a failure's cause may go away."""
    failures = dict(dispatch.REJECTED)
    setting = environment(device), device.device_kind, model.config, model.precision, SMALL
    for named in kernel_cases(model, SMALL):
        key = hashlib.sha256(repr((setting, named.op, named.about)).encode()).hexdigest()
        record = _record_of(key, device)
        if named.op in failures or key in _passed or (record and record.exists()):
            continue
        with jax.default_device(device):
            failure = _failure(named)
        if failure:
            failures[named.op] = f"its kernel failed the start-up check ({named.about}): {failure}"
            logger.warning(
                "On this %s, %s takes the slower XLA path, because %s. "
                "Please report it, with the output of python -m dsa_jax.doctor --json",
                *(device.device_kind, named.op, failures[named.op]),
            )
            continue
        _passed.add(key)
        if record:
            with suppress(OSError):  # Then the next start checks again.
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()
    return failures


def _record_of(key: str, device: Any) -> Path | None:
    folder = cache_folder()
    return folder / f"{key}.passed" if folder and device.platform != "cpu" else None


def _failure(named: NamedCase) -> str | None:
    try:
        case = named.build()  # A card may be unable to read the host's memory.
        with dispatch.only(named.op):
            traced, choices = case.trace("auto")
        if all(choice.backend == "xla" for choice in choices):
            return None
        logger.info("Checking %s (%s), which has not run on this kind of device", named.op, named.about)
        found = jax.device_get(case.compile(traced)())
    except Exception as error:  # Pallas, Mosaic and XLA each raise their own kinds.
        return one_line(error)
    distance = case.distance(found, case.on_xla())
    if distance <= case.tolerance:
        return None
    return f"it differs from the XLA path by {distance:.2g}, where {case.tolerance:g} is allowed"
