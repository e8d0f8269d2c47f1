"""How much of each device the engine has. Left alone, JAX would take only 75% of a GPU."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import xla_bridge  # JAX has no public way to ask whether it has started.

from dsa_jax.config.checks import refuse
from dsa_jax.config.options import Options
from dsa_jax.worker import cuda_driver

GIB = 2**30
# On a GPU, these lie outside JAX's allocator.
CONTEXT_BYTES = 600 * 2**20  # A CUDA context on an H100 or H200.
RUNTIME_BYTES = 3 * GIB  # Loaded kernels, CUDA graphs, and cuBLAS's handles.
NCCL_BYTES = 4 * GIB  # Each group of devices that exchanges data has its own buffers.
LEAST_SHARE = 0.75  # A small card cannot spare those amounts. This is JAX's own default.
GAPS = 16
GAP_BYTES = 2**19  # More than a small step's inputs, and less than its scratch.

FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
CLIENT_OPTIONS = "jax_pjrt_client_create_options"
ALREADY_STARTED = (
    "JAX fixed that limit when it was first used, so start the engine before any other use of JAX, "
    "or set XLA_CLIENT_MEM_FRACTION"
)
OTHERS_HOLD_IT = "the rest was in use when the engine started"


class DeviceMemory(NamedTuple):
    """One device's, before the weights are loaded."""

    total: int  # The whole device, of which `mem_fraction_static` is a share.
    free: int  # What JAX can still allocate.
    on_cpu: bool = False
    limited_by: str = ""  # Why `free` is less than it could be, for errors.


class UserFraction(NamedTuple):
    """The user's own setting of JAX's share of a GPU."""

    name: str
    value: float

    @property
    def cause(self) -> str:
        return f"{self.name}={self.value} sets that limit, so raise or unset it"


def format_bytes(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / 2**20:.1f} MiB"


def user_fraction() -> UserFraction | None:
    """The client options override the variables, as they do in JAX."""
    settings = {f"{CLIENT_OPTIONS}'s memory_fraction": _client_options().get("memory_fraction")}
    settings |= {name: os.environ.get(name) for name in FRACTION_VARIABLES}
    for name, setting in settings.items():
        if setting is None or setting == "":
            continue
        try:
            value = float(setting)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            refuse(name, setting, "a share of the card above 0, such as 0.9")
        return UserFraction(name, value)
    return None


def start_jax(options: Options) -> str:
    """Starts JAX with nearly all of each GPU, unless its limit is already set. Returns what set the limit."""
    if fraction := user_fraction():
        return fraction.cause
    if xla_bridge.backends_are_initialized():
        return ALREADY_STARTED
    shares = [_share_of_card(ordinal, options.parallel.devices) for ordinal in _mesh_cards(options)]
    if not shares:
        return ""
    before = jax.config.values[CLIENT_OPTIONS]
    jax.config.update(CLIENT_OPTIONS, _client_options() | {"memory_fraction": min(shares)})
    try:
        jax.devices()
    finally:
        jax.config.update(CLIENT_OPTIONS, before)
    return OTHERS_HOLD_IT


def measure(devices: Sequence[Any], options: Options, cause: str, gather: Callable[[Any], list[Any]]) -> DeviceMemory:
    """The fullest device of any host. `devices` are this host's, and `cause` is what `start_jax` returned."""
    if devices[0].platform == "cpu":
        each = [_host_memory(len(devices))]
    elif devices[0].platform == "gpu" and cuda_driver.device_count():
        each = [_gpu_memory(device, options.parallel.devices, cause) for device in devices]
    else:
        each = [_reported_memory(device) for device in devices]
    everywhere = [DeviceMemory(*memory) for host in gather(each) for memory in host]
    return min(everywhere, key=lambda memory: memory.free)


def leave_gaps(device: Any) -> list[jax.Array]:
    """Returns the arrays that keep the gaps apart, which the caller must hold.

    The allocator takes the smallest gap that fits. Without these, a step's small arrays can shift its scratch, and then
    XLA patches every kernel of its CUDA graphs, which can take the host longer than the step takes the card.
    """
    arrays = [jax.device_put(np.zeros(GAP_BYTES, np.uint8), device) for _ in range(2 * GAPS)]
    for gap in jax.block_until_ready(arrays)[::2]:
        gap.delete()
    return arrays[1::2]


def idle_card(total: int, mesh_devices: int) -> DeviceMemory:
    """What `measure` would find on a GPU that nothing else uses."""
    fraction = user_fraction()
    if fraction is None:
        return DeviceMemory(total, _default_limit(total - CONTEXT_BYTES, mesh_devices))
    limit = min(int(fraction.value * total), total - CONTEXT_BYTES)
    return DeviceMemory(total, limit, limited_by=_explain_limit(limit, total, mesh_devices, fraction.cause))


def _client_options() -> dict[str, Any]:
    options = jax.config.values[CLIENT_OPTIONS] or {}
    if isinstance(options, str):
        pairs = (pair.partition(":") for pair in options.split(";"))
        return {key: value for key, _, value in pairs}
    return dict(options)


def _mesh_cards(options: Options) -> list[int]:
    """The CUDA ordinals of this host's part of the mesh, if JAX will use CUDA."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return []
    ordinals = list(range(cuda_driver.device_count()))
    visible = _client_options().get("visible_devices")
    if xla_bridge.CUDA_VISIBLE_DEVICES.value != "all":
        visible = xla_bridge.CUDA_VISIBLE_DEVICES.value.split(",")
    if visible is not None:
        ordinals = [ordinal for ordinal in ordinals if ordinal in map(int, visible)]
    return ordinals[: options.parallel.devices // options.nnodes]


def _default_limit(free: int, mesh_devices: int) -> int:
    reserved = RUNTIME_BYTES
    if mesh_devices > 1:
        reserved += NCCL_BYTES
    return max(free - reserved, int(LEAST_SHARE * free))


def _share_of_card(ordinal: int, mesh_devices: int) -> float:
    return _default_limit(cuda_driver.free_bytes(ordinal), mesh_devices) / cuda_driver.total_bytes(ordinal)


def _explain_limit(limit: int, total: int, mesh_devices: int, cause: str) -> str:
    """Nothing, if the limit is about what the engine would choose on an idle card."""
    if limit >= _default_limit(total - 2 * CONTEXT_BYTES, mesh_devices):
        return ""
    return f"JAX may use only {format_bytes(limit)} of the card's {format_bytes(total)}: {cause}"


def _host_memory(devices: int) -> DeviceMemory:
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // devices
    return DeviceMemory(share, share, on_cpu=True)


def _gpu_memory(device: Any, mesh_devices: int, cause: str) -> DeviceMemory:
    total = cuda_driver.total_bytes(device.local_hardware_id)
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit")
    if not limit:  # The `platform` allocator has none, and asks the driver for each array.
        return DeviceMemory(total, _default_limit(cuda_driver.free_bytes(device.local_hardware_id), mesh_devices))
    return DeviceMemory(total, limit - stats["bytes_in_use"], False, _explain_limit(limit, total, mesh_devices, cause))


def _reported_memory(device: Any) -> DeviceMemory:
    """A device that does not report its memory gets a CPU's modest sizes."""
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit")
    if not limit:
        return _host_memory(jax.local_device_count())
    return DeviceMemory(limit, limit - stats["bytes_in_use"])
