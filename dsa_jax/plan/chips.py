"""A number of chips of one kind, in a shape."""

import math
import os
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from jax.experimental import topologies

from dsa_jax.config.checks import check_number, refuse
from dsa_jax.config.chips import CHIPS, GIB, Chip
from dsa_jax.worker.device_memory import DeviceMemory, idle_card
from pallas_kernels.dispatch import TPUS

MOST_CHIPS = 256
MOST_GIB = 4096


def _from_cloud_name(text: str) -> str:
    """Colab and Google Cloud call a flat slice by its number of chips, as in "v6e-1"."""
    found = re.fullmatch(r"(v5e|v6e)-([0-9]+)", text)
    if not found:
        return text
    slices = {str(usual.chips): str(usual) for usual in Topology(found[1], "1x1").usual()}
    if found[2] not in slices:
        refuse("topology", text, f"a slice of {', '.join(slices)} chips")
    return slices[found[2]]


@dataclass(frozen=True)
class Topology:
    kind: str
    shape: str
    device_gib: float | None = None  # In place of the chip's own memory.

    @classmethod
    def parse(cls, text: str, device_gib: float | None = None) -> "Topology":
        kind, _, shape = _from_cloud_name(str(text).lower()).partition(":")
        if kind not in CHIPS:
            refuse("topology", text, f"CHIP:SHAPE, such as 'v6e:4x4' or 'h100:8', where CHIP is {', '.join(CHIPS)}")
        if device_gib is not None:
            check_number("device_memory", device_gib, 1, MOST_GIB)
        topology = cls(kind, shape, device_gib)
        usual = CHIPS[kind].shapes
        if not re.fullmatch("x".join([r"[1-9][0-9]{0,5}"] * len(usual[0].split("x"))), shape):
            refuse("topology", text, f"a shape such as '{kind}:{usual[3]}'")
        if topology.chips > MOST_CHIPS:
            refuse("topology", text, f"at most {MOST_CHIPS} chips, such as '{kind}:{usual[-1]}'")
        if topology.tpu and topology.chips > 1 and (topology.sides[0] % 2 or topology.sides[1] % 2):
            refuse("topology", text, f"one chip, or whole boards of 2x2, such as '{kind}:{usual[3]}'")
        return topology

    def __str__(self) -> str:
        return f"{self.kind}:{self.shape}"

    @property
    def chip(self) -> Chip:
        chip = CHIPS[self.kind]
        return chip._replace(memory=self.device_gib * GIB) if self.device_gib else chip

    @property
    def tpu(self) -> bool:
        return self.kind in TPUS

    @property
    def sides(self) -> list[int]:
        return list(map(int, self.shape.split("x")))

    @property
    def chips(self) -> int:
        return math.prod(self.sides)

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    def memory(self, mesh_devices: int) -> DeviceMemory:
        """What the engine would find on each device, in this environment."""
        total = int(self.chip.memory)
        if self.tpu:
            return DeviceMemory(total, total)
        return idle_card(total, mesh_devices)

    def usual(self) -> list["Topology"]:
        return [replace(self, shape=shape) for shape in self.chip.shapes]

    def compile_only_devices(self) -> list[Any]:
        if not find_spec("libtpu"):
            raise ValueError(
                f"compiling for {self} needs libtpu, the TPU compiler: pip install '.[tpu]' in dsa-jax's folder, "
                "or use --compile-layers 0 to plan by arithmetic"
            )
        # Its lock guards a chip, and none is used. Without the other two it prints errors about not finding one.
        quiet = {
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": "v6e-4",
        }
        added = quiet.keys() - os.environ.keys()
        os.environ.update({name: quiet[name] for name in added})
        try:
            board = (1, 1, 1) if self.chips == 1 else (2, 2, 1)
            return topologies.get_topology_desc(str(self), "tpu", chips_per_host_bounds=board).devices
        finally:
            for name in added:
                del os.environ[name]
