"""Lists the tensors in a folder of safetensors files from their headers, and maps one at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I64": np.dtype("<i8"),
    "I32": np.dtype("<i4"),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    file: Path
    offset: int

    def map(self) -> np.ndarray:
        """A read-only view of the file, whose pages leave this process when the view is dropped."""
        return np.memmap(self.file, DTYPES[self.dtype], "r", self.offset, self.shape)


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """An index that holds true leaves out stray files. With a stale one, or none, every file counts."""
    files = {file.name for file in folder.glob("*.safetensors") if not file.name.startswith(".")}
    if not files:
        raise ValueError(f'{folder} has no .safetensors files, the only weights read; load_format="dummy" needs none')
    index = _index(folder)
    # model.safetensors is never a stray: it may be a newer save than the shards.
    tensors = _read_headers(folder, files & {*index.values(), "model.safetensors"})
    return tensors if index and index.keys() <= tensors.keys() else _read_headers(folder, files)


def absent_shards(folder: Path) -> list[str]:
    """Files that the index lists and the folder lacks. That is no fault until a tensor is missed."""
    return sorted(name for name in set(_index(folder).values()) if not (folder / name).exists())


def _index(folder: Path) -> dict[str, str]:
    try:
        places = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return {tensor: Path(file).name for tensor, file in places.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}  # The headers say all that an index does.


def _read_headers(folder: Path, files: set[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in sorted(files):
        for tensor in _read_header(folder / file):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(f"{folder}: tensor {tensor.name} is in both {first.file.name} and {file}")
    return tensors


def _read_header(file: Path) -> list[Tensor]:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            start = stream.read(8)
            length = int.from_bytes(start, "little")
            text = stream.read(length if length <= MAX_HEADER_BYTES else 64)
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None
    if (start + text[:64]).startswith(b"version https://git-lfs"):
        raise ValueError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"{file} is not a safetensors file")
    if size < 8 + length:
        raise ValueError(f"{file} is cut off inside its header, at {size} bytes; fetch it again")

    tensors, needed = [], 0
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            begin, end = map(int, entry["data_offsets"])
            tensor = Tensor(name, str(entry["dtype"]), tuple(map(int, entry["shape"])), file, 8 + length + begin)
            dtype = DTYPES.get(tensor.dtype)
            if begin < 0 or (dtype is not None and end - begin != math.prod(tensor.shape) * dtype.itemsize):
                raise ValueError(f"the offsets of {name} do not fit its shape")
            tensors.append(tensor)
            needed = max(needed, 8 + length + end)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} has a damaged safetensors header: {error}") from None
    if size < needed:
        raise ValueError(f"{file} is cut off: it has {size} of {needed} bytes; fetch it again")
    return tensors
