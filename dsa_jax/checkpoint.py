"""Reads a checkpoint's config, and fills an abstract model from its tensors or at random."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from tqdm.auto import tqdm

from checkpoints_convert import weights
from checkpoints_convert.quantisation import Quantisation
from dsa_jax import random_weights
from dsa_jax.config import Config, MlaConfig
from dsa_jax.config_fields import Fields
from dsa_jax.config_parser import parse_config
from dsa_jax.layers.linear import Float32Linear, Linear
from dsa_jax.layers.matrix import Matrix
from dsa_jax.models import Model
from dsa_jax.sharding import sharding


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """config.json with `overrides` laid over it. generation_config.json may add end-of-sequence ids."""
    config = parse_config(_read_json(folder / "config.json"), overrides)
    generation = folder / "generation_config.json"
    if not generation.exists() or "eos_token_id" in (overrides or {}):
        return config
    more = Fields(_read_json(generation), f"{generation.name}: ").token_ids("eos_token_id")
    return replace(config, eos_token_ids=tuple(dict.fromkeys(config.eos_token_ids + more)))


def variables(model: Model) -> dict[str, nnx.Variable]:
    """The model's own variables, by dotted name."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}


def load(model: Model, folder: Path, mesh: Mesh, *, progress: bool = True) -> None:
    """Fill `model` from the safetensors in `folder`. All names and shapes are checked before any weight is read."""
    config, named = model.config, variables(model)
    shared = config.shared_indexers if isinstance(config, MlaConfig) else ()
    found = weights.match(
        folder,
        {name: _spec(variable) for name, variable in named.items()},
        model_type=config.model_type,
        layers=config.num_layers,
        shared_indexers={layer for layer, is_shared in enumerate(shared) if is_shared},
    )
    for name, variable in named.items():
        if _is_hash_table(variable) and (table := found[name].whole):
            weights.check_expert_ids(table, config.moe.experts)
    for name, variable in _with_progress(named, "Loading weights", progress):
        read: Any = found[name].read
        array = jax.make_array_from_callback(_spec(variable).shape, sharding(mesh, variable.axes), read)
        variable.set_value(array.block_until_ready())  # Or host copies would queue up behind the transfers.


def quantise_as_published(model: Model, quantisation: Quantisation) -> None:
    """Give an abstract model the formats that its family is published in, for random weights."""
    for matrix in _matrices(model).values():
        if not isinstance(matrix, Float32Linear):
            matrix.quantise("fp8" if isinstance(matrix, Linear) else quantisation.experts, quantisation.power_of_two)


def randomise(model: Model, mesh: Mesh, *, seed: int = 0, progress: bool = True) -> None:
    """Fill `model` with random weights, each of which depends only on `seed` and its name."""
    quantised = {name: matrix for name, matrix in _matrices(model).items() if matrix.quantised}
    for name, variable in _with_progress(variables(model), "Making random weights", progress):
        matrix = quantised.get(name.rpartition(".")[0])
        key, spec, place = random_weights.key(seed, name), _spec(variable), sharding(mesh, variable.axes)
        if _is_hash_table(variable):
            tokens, active = spec.shape
            array = jax.device_put(random_weights.hash_table(key, tokens, active, model.config.moe.experts), place)
        elif matrix is not None and variable is matrix.weight:
            array = random_weights.codes(key, spec, place)
        elif matrix is not None:
            array = random_weights.scales(key, spec, matrix.weight.std, place)
        else:
            array = random_weights.normal(key, spec, variable.mean, variable.std, place)
        variable.set_value(array)


def _matrices(model: Model) -> dict[str, Matrix]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_modules(model) if isinstance(node, Matrix)}


def _spec(variable: nnx.Variable) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(variable.get_value().shape, variable.get_value().dtype)


def _is_hash_table(variable: nnx.Variable) -> bool:
    return not isinstance(variable, nnx.Param)


def _with_progress(named: dict[str, nnx.Variable], title: str, show: bool) -> Iterator[tuple[str, nnx.Variable]]:
    sizes = [spec.size * spec.dtype.itemsize for spec in map(_spec, named.values())]
    with tqdm(total=sum(sizes), desc=title, unit="B", unit_scale=True, disable=not show) as bar:
        for item, size in zip(named.items(), sizes, strict=True):
            yield item
            bar.update(size)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        raw = json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(raw, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(raw).__name__}")
    return raw
