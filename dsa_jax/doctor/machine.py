"""The libraries, the driver and the devices."""

import os
import platform
from importlib.metadata import distributions
from typing import Any

import jax
import numpy as np
from jax._src import hardware_utils  # JAX has no public way to see an accelerator that it cannot use.

from dsa_jax.config.options import Options
from dsa_jax.distributed import cluster
from dsa_jax.doctor.report import Outcome, judge
from dsa_jax.worker import cuda_driver, device_memory

PACKAGES = "dsa-jax", "jax", "flax", "libtpu", "nvidia-", "numpy", "ml-dtypes", "tokenizers"  # How their names begin.
# No others, which may hold secrets.
VARIABLES = "XLA_", "JAX_", "NCCL_", "LIBTPU_INIT_ARGS", "CUDA_VISIBLE_DEVICES", "DSA_JAX_GPU"


def software() -> dict[str, Any]:
    versions = {(package.name or "").lower().replace("_", "-"): package.version for package in distributions()}
    return {
        "python": platform.python_version(),
        "system": platform.platform(),
        "packages": {name: versions[name] for name in sorted(versions) if name.startswith(PACKAGES)},
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(VARIABLES)},
    }


def check_driver(options: Options) -> Outcome:
    """Starts JAX as an engine would."""
    cluster.check_pod(options)
    device_memory.start_jax(options)
    cluster.start_devices()
    device = jax.local_devices()[0]
    runtime = " ".join(device.client.platform_version.split())
    if device.platform == "cpu" and not jax.config.values["jax_platforms"] and (advice := _unused_accelerator()):
        return judge(False, f"JAX has only the CPU, but this machine has {advice}; or set JAX_PLATFORMS=cpu")
    if device.platform == "gpu" and cuda_driver.device_count():
        runtime += f", on a driver for CUDA {cuda_driver.cuda_version()}"
    return judge(True, f"JAX runs on the {device.platform.upper()} ({runtime})", platform=device.platform)


def _unused_accelerator() -> str | None:
    if cuda_driver.device_count():
        extra = "cuda" if float(cuda_driver.cuda_version()) >= 13 else "cuda12"
        return f"an NVIDIA GPU: pip install '.[{extra}]' in dsa-jax's folder"
    if hardware_utils.has_visible_nvidia_gpu():
        return "an NVIDIA GPU that CUDA does not show: check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return "a TPU: pip install '.[tpu]' in dsa-jax's folder"
    return None


def check_devices(options: Options) -> Outcome:
    """Each must give back the sum of what it is sent."""
    devices = jax.local_devices()
    needed = options.parallel.devices // options.nnodes
    numbers = np.arange(1024, dtype=np.int32)
    listed = [_describe(device) for device in devices]
    kinds = " and ".join(sorted({device.device_kind for device in devices}))
    found = f"{len(devices)} of {kinds}"
    if len(devices) < needed:
        return judge(False, f"{found}, but the mesh flags need {needed} on this host", devices=listed)
    # Only the mesh's, since other cards may be someone else's.
    if wrong := [device.id for device in devices[:needed] if jax.device_put(numbers, device).sum() != numbers.sum()]:
        return judge(False, f"{found}, of which {wrong} cannot add", devices=listed)
    return judge(True, found, devices=listed)


def _describe(device: Any) -> dict[str, Any]:
    about = {
        "id": device.id,
        "kind": device.device_kind,
        "bytes_limit": (device.memory_stats() or {}).get("bytes_limit"),
    }
    if device.platform == "gpu":
        about |= {"compute_capability": str(device.compute_capability), "multiprocessors": device.core_count}
    return about
