"""Compiled programs on disk, found without tracing them.

JAX's own cache is keyed by a lowered program, and tracing and lowering a whole model take far longer than loading it.
"""

import hashlib
import logging
import os
import pickle
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh
from jax.stages import Compiled

import pallas_kernels
from pallas_kernels import dispatch, gpus

logger = logging.getLogger(__name__)

_PACKAGES = Path(__file__).parents[1], Path(pallas_kernels.__file__).parent
_FILES = sorted(path for package in _PACKAGES for path in package.rglob("*.py"))
# As it is imported. Later, the files may no longer be the code that runs.
SOURCE = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES if path.is_file())).digest()


def environment(device: Any) -> tuple:
    """What every program depends on: our source, the libraries and their settings."""
    libraries = [version(name) for name in ("jax", "jaxlib", "flax")], device.client.platform_version
    settings = sorted(jax.config.values.items()), [os.environ.get(x) for x in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return SOURCE, libraries, settings, gpus.FORCED


def cache_folder() -> Path | None:
    """Beside JAX's cache. None if that is off or remote."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not jax.config.values["jax_enable_compilation_cache"] or not folder or "://" in str(folder):
        return None
    return Path(folder, "dsa-jax")


class ExecutableCache:
    """A program's key covers the environment, the devices, the rejected kernels, and `about`: all else it needs."""

    def __init__(self, folder: Path, mesh: Mesh, about: Any) -> None:
        self.folder, self.devices = folder, list(mesh.devices.flat)
        devices = dict(mesh.shape), [(device.id, device.device_kind) for device in self.devices]
        inputs = environment(self.devices[0]), devices, sorted(dispatch.REJECTED), about
        self.digest = hashlib.sha256(repr(inputs).encode())

    @staticmethod
    def beside_jaxs(mesh: Mesh, about: Any) -> "ExecutableCache | None":
        folder = cache_folder()
        return ExecutableCache(folder, mesh, about) if folder else None

    def has(self, key: Any) -> bool:
        return self._path(key).exists()

    def load(self, key: Any) -> Compiled | None:
        try:
            data, inputs, outputs = pickle.loads(zlib.decompress(self._path(key).read_bytes()))
            return deserialize_and_load(data, inputs, outputs, self.devices[0].client, self.devices)
        except Exception as error:
            logger.warning("%s cannot be loaded, so its program is compiled again: %s", self._path(key), error)
            return None

    def save(self, key: Any, program: Compiled) -> None:
        try:
            data = zlib.compress(pickle.dumps(serialize(program)), 1)
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete_on_close=False) as file:
                file.write(data)
                file.close()
                os.replace(file.name, self._path(key))  # So that no other process reads half of it.
        except Exception as error:  # Pickling a program that calls back into Python, for one.
            logger.warning("A compiled program will not be kept between runs: %s", error)

    def _path(self, key: Any) -> Path:
        digest = self.digest.copy()
        digest.update(repr(key).encode())
        return self.folder / digest.hexdigest()
