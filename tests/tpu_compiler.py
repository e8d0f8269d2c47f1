"""The real TPU compiler, which needs libtpu and no TPU."""

import math
import os
import re
from functools import cache
from importlib.util import find_spec

import jax
import pytest
from jax.experimental import topologies

from dsa_jax.sharding import make_mesh, sharding

TOPOLOGIES = {"v6e": "v6e:2x2", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "tpu7x": "tpu7x:2x2x1"}
HLO_TYPES = {"bfloat16": "bf16", "float32": "f32", "uint8": "u8", "uint16": "u16", "float8_e4m3fn": "f8e4m3fn"}
IN_PLACE = "parameter", "bitcast", "get-tuple-element", "dynamic-update-slice"

needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs the TPU compiler: pip install 'dsa-jax[tpu]'")
every_generation = pytest.mark.parametrize(
    "generation", [pytest.param(name, marks=[] if name == "v6e" else pytest.mark.slow) for name in TOPOLOGIES]
)


@cache
def devices_of(topology):
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # Its lock guards a chip, and would stop a second worker.
    return topologies.get_topology_desc(topology, "tpu").devices


def one_chip(generation):
    return make_mesh(devices=devices_of(TOPOLOGIES[generation]))


def compile_for(generation, function, *args, donate=()):
    """`args` are shapes."""
    mesh = one_chip(generation)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, [])), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, donate_argnums=donate).lower(*args).compile()


def kernels_in(compiled):
    return set(re.findall(r'%([a-z_]+)\S* = .*custom_call_target="tpu_custom_call"', compiled.as_text()))


def copies_of(compiled, arrays):
    """The instructions that make another array in HBM with the type and size of one of `arrays`."""
    wanted = {(HLO_TYPES[array.dtype.name], array.size) for array in arrays}
    text = re.sub(r"\n%fused_computation.*?\n}", "", compiled.as_text(), flags=re.DOTALL)
    found = []
    for line, name, dtype, shape, layout, op in re.findall(r"(%(\S+) = (\w+)\[([\d,]+)\](\S*) ([\w-]+)\(.*)", text):
        in_place = op in IN_PLACE or (op == "fusion" and '/scatter"' in line)
        staged = "S(1)" in layout or op == "copy-done"  # XLA moves small arrays to VMEM and back as they are.
        if (dtype, math.prod(map(int, shape.split(",")))) in wanted and not (in_place or staged):
            found.append(f"{name} = {dtype}[{shape}]{layout} {op}")
    return found
