"""The real GPU compiler, through ptxas, on a machine with no GPU. `scripts/compile-kernels` shows what it needs."""

import os
import re
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.config import enable_compilation_cache
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels import dispatch
from pallas_kernels.gpus import GPUS, lowering_for

needs_cuda_plugin = pytest.mark.skipif(
    "CUDA_ROOT" not in os.environ or not find_spec("jax_cuda13_plugin"), reason="run by scripts/compile-kernels"
)


def target_config(card):
    """The figures that `Gpu` lacks are an H100's."""
    gpu = GPUS[card]
    major, minor = gpu.compute_capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {gpu.shared_bytes}
  shared_memory_per_core: {gpu.shared_bytes + 1024}
  core_count: {gpu.multiprocessors} fpus_per_core: 128 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.10.0"
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{card}"
"""


@dataclass
class Compiled:
    executable: jax.stages.Compiled
    spills: list[tuple[str, int]]  # Each Pallas kernel's name, and the bytes of registers that it stores to memory.

    @property
    def text(self):
        return self.executable.as_text()

    @property
    def temporary_bytes(self):
        return self.executable.memory_analysis().temp_size_in_bytes


@cache
def cards(card, count=1):
    config = target_config(card)
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices


h100s = partial(cards, "h100")


def h200s(count):
    """In hosts of 8. With less memory than a program needs, XLA would compute values twice to save some."""
    config = target_config("h200").replace("84942979072", "150109880320").replace("3352320000000", "4814304000000")
    topology = f"1x{-(-count // 8)}x{min(count, 8)}"
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=topology).devices


def compile_lowered(lowered, **options):
    """For a function lowered for `cards()`. A kernel that this process compiled before is missing from `spills`."""
    options["xla_gpu_cuda_data_dir"] = os.environ["CUDA_ROOT"]
    with tempfile.TemporaryDirectory() as folder:
        dump = {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_TO": folder}
        with mock.patch.dict(os.environ, dump), enable_compilation_cache(False):
            executable = lowered.compile(options)
        reports = "".join(path.read_text() for path in sorted(Path(folder).glob("*.ptxas")))
    found = re.findall(r"Function properties for (\w+)_mosaic_gpu_kernel\w*\s.*?(\d+) bytes spill stores", reports)
    return Compiled(executable, [(name, int(size)) for name, size in found])


def compile_for(card, function, *args, donate=(), **options):
    """`card` is one of `GPUS`, `args` are arrays or shapes, and `options` are XLA's.

    Use one card a process: Mosaic sets ptxas up once, for the first.
    """
    place = NamedSharding(Mesh(np.array(cards(card)), ("x",)), PartitionSpec())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), args)
    with dispatch.assume(card), lowering_for(GPUS[card].compute_capability):
        lowered = jax.jit(function, donate_argnums=donate).lower(*args)
    return compile_lowered(lowered, **options)


compile_for_h100 = partial(compile_for, "h100")
