"""Traces and lowers a program in a process of its own, which needs no GPU.

A forward pass takes many seconds of Python for each bucket, most of it in Pallas, so threads would only take turns.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import export
from jax.sharding import Mesh

from pallas_kernels import dispatch, gpus

# JAX does not promise these to other versions, and need not here.
CUSTOM_CALLS = "mosaic_gpu_v2", "AllocateBuffer", "ragged_all_to_all"
OWN_SETTINGS = "jax_platforms", "jax_default_device", "jax_num_cpu_devices", "jax_pjrt_client_create_options"
PARENTS_GPU = "the GPU"
CHILD = "from dsa_jax.worker.lowering import serve; serve()"


@dataclass(frozen=True)
class Job:
    make: Callable[[], tuple[Any, tuple]]  # Gives a jitted function and abstract arguments. It must pickle.
    gpu: gpus.Gpu | None
    compute_capability: tuple[int, int]  # The real one, even where `gpu` is made to seem older.
    settings: dict[str, Any]
    rejected: dict[str, str]


def lower_elsewhere(make: Callable[[], tuple[Any, tuple]], mesh: Mesh) -> tuple[export.Exported, list[dispatch.Choice]]:
    """Returns the program for the devices of `mesh`, and the back ends that its ops chose."""
    settings = {name: value for name, value in jax.config.values.items() if name not in OWN_SETTINGS}
    device = mesh.devices.flat[0]
    gpu = gpus.describe(device) if device.platform == "gpu" else None
    capability = gpus.compute_capability(device)
    job = Job(make, gpu, capability, settings | {"jax_export_ignore_forward_compatibility": True}, dispatch.REJECTED)
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(mesh.size),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-P", "-c", CHILD]
    run = subprocess.run(command, input=pickle.dumps(job), capture_output=True, env=environment)
    if run.returncode:
        reason = run.stderr.decode(errors="replace").strip()[-2000:]
        raise RuntimeError(f"a process that lowers a program ended with status {run.returncode}: {reason}")
    return pickle.loads(run.stdout)


def serve() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    for name, value in job.settings.items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    allowed = [export.DisabledSafetyCheck.custom_call(name) for name in CUSTOM_CALLS]
    dispatch.REJECTED.update(job.rejected)
    if job.gpu:
        gpus.GPUS[PARENTS_GPU] = job.gpu
    with dispatch.assume(PARENTS_GPU) if job.gpu else nullcontext(), dispatch.record() as choices:
        function, arguments = job.make()
        platform = "cuda" if job.gpu else "cpu"
        with gpus.lowering_for(job.compute_capability):
            exported = export.export(function, platforms=[platform], disabled_checks=allowed)(*arguments)
    pickle.dump((replace(exported, _get_vjp=None), choices), sys.stdout.buffer)
