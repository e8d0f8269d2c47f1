"""The chips that can be planned for, their published limits, and the shapes that they come in."""

from typing import NamedTuple

GIB = 2**30
NETWORK_BYTES_PER_SECOND = 50e9  # Between hosts, with an adapter of 400 Gbit/s for each GPU.


class Chip(NamedTuple):
    """The limits are those of one device. docs/planning.md names their sources."""

    memory: float  # For a GPU, as CUDA reports it, which is a little less than nvidia-smi lists.
    bytes_per_second: float
    flops: float
    quantised_flops: float  # On a TPU or an A100, our kernels multiply in bfloat16.
    link_bytes_per_second: float  # What it can send over all its links: half of the published two-way rate.
    head_tile: int  # Fewer heads cost our attention kernel as much as this many.
    shapes: list[str]  # The usual ones, smallest first.
    devices: int = 1


_FLAT = ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]
_SOLID = ["2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8"]
_CARDS = ["1", "2", "4", "8", "16", "32", "64", "128"]
CHIPS = {
    "v5e": Chip(15.75 * GIB, 819e9, 197e12, 197e12, 200e9, 128, _FLAT),
    "v5p": Chip(95.73 * GIB, 2765e9, 459e12, 459e12, 600e9, 128, _SOLID),
    "v6e": Chip(31.24 * GIB, 1638e9, 918e12, 918e12, 400e9, 128, _FLAT),
    "tpu7x": Chip(94.74 * GIB, 7380e9 / 2, 2307e12 / 2, 2307e12 / 2, 600e9 / 2, 128, _SOLID, devices=2),
    "a100": Chip(79.1 * GIB, 2039e9, 312e12, 312e12, 300e9, 16, _CARDS),
    "l40s": Chip(44.3 * GIB, 864e9, 362e12, 733e12, 32e9, 16, _CARDS),
    "rtx4090": Chip(23.5 * GIB, 1008e9, 165.2e12, 330.3e12, 32e9, 16, _CARDS),
    "h20": Chip(95.0 * GIB, 4000e9, 148e12, 296e12, 450e9, 64, _CARDS),
    "h100": Chip(79.2 * GIB, 3350e9, 989.5e12, 1979e12, 450e9, 64, _CARDS),
    "h200": Chip(139.8 * GIB, 4800e9, 989.5e12, 1979e12, 450e9, 64, _CARDS),
    "b200": Chip(178.3 * GIB, 8000e9, 2250e12, 4500e12, 900e9, 16, _CARDS),
    "rtx5090": Chip(31.3 * GIB, 1792e9, 209.5e12, 419e12, 64e9, 16, _CARDS),
}
