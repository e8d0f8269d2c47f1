"""Matches a checkpoint's tensors to a model's weights from headers alone, and then reads each weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from checkpoints_convert import names
from checkpoints_convert.shards import Tensor, absent_shards, list_tensors

FLOATS, INTEGERS = ("F32", "BF16", "F16"), ("I64", "I32")


class Spec(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclass(frozen=True)
class Weight:
    """One of the model's arrays: a whole tensor, or for each expert some tensors whose rows are joined."""

    spec: Spec
    whole: Tensor | None = None
    experts: tuple[tuple[Tensor, ...], ...] = ()

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        """A copy of the block `index`, in the model's type. Only that block's tensors are touched."""
        if self.whole:
            return np.array(self.whole.map().reshape(self.spec.shape)[index], self.spec.dtype)
        shape = [len(range(size)[part]) for size, part in zip(self.spec.shape, index, strict=True)]
        block = np.empty(shape, self.spec.dtype)
        for matrix, parts in zip(block, self.experts[index[0]], strict=True):
            matrix[...] = np.concatenate([part.map() for part in parts], dtype=block.dtype, casting="unsafe").reshape(
                self.spec.shape[1:]
            )[index[1:]]
        return block


def match(
    folder: Path, specs: Mapping[str, Spec], *, model_type: str, layers: int, shared_indexers: set[int]
) -> dict[str, Weight]:
    """Where each of `specs` is. Every tensor that is not known to be unused must fit exactly one."""
    tensors = list_tensors(folder)
    left = {name: tensor for name, tensor in tensors.items() if not names.is_unused(name, layers, shared_indexers)}
    for tensor in left.values():
        if tensor.dtype.startswith(("F8_E4", "F8_E5", "F4", "I8", "U8")):
            raise ValueError(
                f"{tensor.file}: tensor {tensor.name} is quantised ({tensor.dtype}); "
                "FP8 and FP4 weights cannot be loaded yet, only float32, bfloat16 and float16"
            )
    # Any set of names is taken for any tensor. The commonest comes first, and spells the ones that are missing.
    namings = sorted(names.namings(model_type, specs), key=lambda naming: -sum(naming.whole(w) in left for w in specs))
    stacked = not any(".experts.0." in name for name in left)

    def take(spellings: list[str], shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        found = [left.pop(name) for name in spellings if name in left]
        if not found:
            hint = f"; the index lists {absent[0]}, which is not there" if (absent := absent_shards(folder)) else ""
            raise ValueError(f"{folder}: tensor {spellings[0]} is missing{hint}")
        if len(found) > 1:
            raise ValueError(f"{folder}: tensors {found[0].name} and {found[1].name} are the same weight")
        _check(found[0], shape, dtype)
        return found[0]

    weights = {}
    for weight, spec in specs.items():
        wholes = [naming.whole(weight) for naming in namings]
        by_expert = [naming.by_expert(weight, spec.shape[0]) for naming in namings]
        if not by_expert[0] or stacked or any(name in left for name in wholes):
            weights[weight] = Weight(
                spec,
                whole=take(
                    wholes,
                    spec.shape if len(spec.shape) < 4 else (spec.shape[0], 2 * spec.shape[2], spec.shape[3]),
                    spec.dtype,
                ),
            )
            continue
        shape = spec.shape[-2:]
        experts = tuple(
            tuple(take(list(spellings), shape, spec.dtype) for spellings in zip(*expert, strict=True))
            for expert in zip(*by_expert, strict=True)
        )
        weights[weight] = Weight(spec, experts=experts)
    if left:
        name, *others = sorted(left)
        more = f", nor for {len(others)} more" if others else ""
        raise ValueError(f"{left[name].file}: tensor {name} is unexpected: the config has no place for it{more}")
    return weights


def check_expert_ids(table: Tensor, experts: int) -> None:
    """Checked as stored, since narrowing to 32 bits could bring a bad id into range."""
    ids = table.map()
    if len(bad := ids[(ids < 0) | (ids >= experts)]):
        raise ValueError(f"{table.file}: tensor {table.name} routes to expert {bad[0]}, but there are only {experts}")


def _check(tensor: Tensor, shape: tuple[int, ...], dtype: np.dtype) -> None:
    where = f"{tensor.file}: tensor {tensor.name}"
    if tensor.shape != shape:
        raise ValueError(f"{where} has shape {list(tensor.shape)}, but the config calls for {list(shape)}")
    allowed = INTEGERS if dtype.kind == "i" else FLOATS
    if tensor.dtype not in allowed:
        raise ValueError(f"{where} has type {tensor.dtype}, but must be one of {', '.join(allowed)}")
