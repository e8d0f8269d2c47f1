"""The defaults that depend on the model and the device."""

from dataclasses import dataclass

import numpy as np
import pytest

from dsa_jax.config.options import Options
from dsa_jax.config.parser import parse_config
from dsa_jax.distributed.mesh import Parallel, make_mesh
from dsa_jax.models.layout import choose
from dsa_jax.presets import PRESETS
from pallas_kernels import dispatch

HOSTS = {"nnodes": 2, "dist_init_addr": "127.0.0.1:5999"}


def chosen(name, chip="h200", **options):
    with dispatch.assume(chip):
        return choose(parse_config(PRESETS[name]), Options(**options))


@pytest.mark.parametrize(
    ("name", "options", "wins"),
    [
        ("DeepSeek-V3.2", {"tp_size": 8}, True),  # It saves 0.32 us a token and layer, and sends for 0.09.
        ("DeepSeek-V3.2", {"tp_size": 2}, False),  # 64 heads a device already fill the kernel.
        ("DeepSeek-V3.2", {"tp_size": 8, "context_length": 512}, False),
        ("DeepSeek-V3.2", {"tp_size": 8, **HOSTS}, False),
        ("DeepSeek-V3.2", {"tp_size": 16, "dp_size": 2, "enable_dp_attention": True, **HOSTS}, True),
        ("DeepSeek-V3.2", {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, False),
        ("DeepSeek-V3.2", {"tp_size": 8, "kernel_backend": "xla"}, False),
        ("DeepSeek-V3.2", {"tp_size": 8, "enable_dsa_prefill_context_parallel": False}, False),
        ("DeepSeek-V3.2", {"tp_size": 2, "enable_dsa_prefill_context_parallel": True}, True),
        ("DeepSeek-V4-Flash", {"tp_size": 4}, False),  # A query reads only about 400 rows.
        ("DeepSeek-V4-Flash", {"tp_size": 8}, True),
        ("GLM-5.2-FP8", {"tp_size": 8}, True),
    ],
)
def test_prefill_is_context_parallel_where_that_wins(name, options, wins):
    assert chosen(name, **options).context == ("round-robin-split" if wins else None)


def test_cards_on_pcie_do_not_send_their_queries():
    assert chosen("DeepSeek-V3.2", "l40s", tp_size=8).context is None
    assert chosen("DeepSeek-V3.2", "h20", tp_size=8).context is not None


def test_a_device_without_kernels_keeps_plain_tp(monkeypatch):
    monkeypatch.setattr(dispatch, "gpu_targets", list)
    assert choose(parse_config(PRESETS["DeepSeek-V3.2"]), Options(tp_size=8)) == Parallel(8)


@pytest.mark.parametrize(
    ("name", "options", "width"),
    [
        ("DeepSeek-V4-Pro", {"tp_size": 8}, 768),
        ("DeepSeek-V4-Pro", {"tp_size": 8, "ep_size": 1}, 384),
        ("DeepSeek-V4-Flash", {"tp_size": 8}, 256),
        ("DeepSeek-V3.2", {"tp_size": 32}, 256),
        ("DeepSeek-V3.2", {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, 2048),
        ("DeepSeek-V3.2", {"tp_size": 8, "dp_size": 8}, 256),
        ("tiny-v4", {"tp_size": 2}, 16),
    ],
)
def test_experts_are_cut_into_whole_tiles(name, options, width):
    assert PRESETS[name]["moe_intermediate_size"] // chosen(name, **options).size("expert_mlp") == width


@pytest.mark.parametrize(
    ("chip", "tp", "dp", "hosts", "ranks"),
    [("h200", 8, 8, 1, 8), ("h200", 16, 16, 2, 8), ("h200", 16, 16, 1, 8), ("h200", 16, 2, 2, 1)]
    + [("h200", 16, 4, 2, 2), ("h200", 16, 2, 4, 1), ("v6e", 16, 16, 4, 1)],
)
def test_the_ragged_exchange_crosses_no_network(chip, tp, dp, hosts, ranks):
    sizes = {"tp_size": tp, "dp_size": dp, "ep_size": tp, "enable_dp_attention": True}
    assert chosen("DeepSeek-V3.2", chip, **sizes, **HOSTS | {"nnodes": hosts}).ragged_ranks == ranks


@dataclass(frozen=True)
class Tpu:
    id: int
    coords: tuple[int, int, int]
    core_on_chip = 0
    process_index = 0
    platform = "tpu"
    device_kind = "TPU v5p"


def test_a_ranks_devices_follow_the_torus():
    """In a 4 x 4 x 2 slice, chips in order of id would give each pair half of a ring of four."""
    chips = [Tpu(number, (x, y, z)) for number, (z, y, x) in enumerate(np.ndindex(2, 4, 4))]
    pairs = make_mesh(Parallel(2, 16), chips).devices.reshape(16, 2)
    assert all(first.coords[:2] == second.coords[:2] for first, second in pairs)
    assert list(make_mesh(Parallel(1, 3), chips).devices.flat) == chips[:3]
