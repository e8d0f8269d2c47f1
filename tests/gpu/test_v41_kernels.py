"""DeepSeek-V4.1's Hopper kernels: they compile with no spills on any machine, and match their references on one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from checkpoints_convert import host_tables
from checkpoints_convert.shards import ShardTensor
from dsa_jax.model_loader.engram import page_lock
from pallas_kernels.checks import attention, fused, scaled_rows
from pallas_kernels.checks.attention import Entries, Queries
from pallas_kernels.checks.two_level import two_level_case
from pallas_kernels.common.paging import Pages
from pallas_kernels.host_rows import HostTable, read_rows
from pallas_kernels.scaled_rows import Fp4Keys, Fp4Rows, MxFp8Rows
from pallas_kernels.two_level import Blocks, select_two_level
from tests.gpu.test_compile import ALLOWED_SPILLS
from tests.kernels.backends import needs_gpu
from tests.support.gpu_compiler import compile_for_h100, needs_cuda_plugin

KEYS = Fp4Keys(128)
BLOCKS = Blocks(8, 96)
DECODE = Queries(5, 2048, decode=True, uneven=True)
PREFILL = Queries(160, 2048, decode=False, uneven=True)


def attention_case(queries):
    window = attention.window_source(queries, MxFp8Rows(512), 128)
    entries = attention.paged_source(queries, Entries(Fp4Rows(512), 2, 128), 512)
    return attention.attention_case([window, entries], 64, 512, jnp.bfloat16, has_sink=True, stacked=True)


def cases_of(queries):
    return {
        "attention": partial(attention_case, queries),
        "one level": partial(two_level_case, queries, Entries(KEYS, 2, 128), 32, 512),
        "finding candidates": partial(two_level_case, queries, Entries(KEYS, 1, 256), 32, 512, BLOCKS),
        "within candidates": partial(two_level_case, queries, Entries(KEYS, 1, 256), 32, 512, BLOCKS, within=True),
        "late gates": partial(fused.hyper_connections_case, queries.tokens, late=True, hidden=5120),
    }


CASES = {f"{name}, decode": case for name, case in cases_of(DECODE).items()}
CASES |= {f"{name}, prefill": case for name, case in cases_of(PREFILL).items()}
CASES["window write"] = partial(fused.cache_write_case, 160, MxFp8Rows(512))
for layout in MxFp8Rows(512), Fp4Rows(512), KEYS:
    CASES[f"rounding to {type(layout).__name__}"] = partial(scaled_rows.encoding_case, 37, layout)
CASES["ragged norm"] = partial(scaled_rows.ragged_norm_case, 5, rounded=False)
CASES["ragged norm, rounded"] = partial(scaled_rows.ragged_norm_case, 5, rounded=True)


@needs_cuda_plugin
@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, "host rows"])
def test_it_compiles_with_no_spills(name):
    if name == "host rows":
        function = partial(read_rows, HostTable(10**8, 256, np.dtype("u1"), 2**16))
        arguments = np.zeros((1526, 2), np.uint32), np.zeros((64, 24), np.int32)
    else:
        case = CASES[name]()
        function, arguments = partial(case.function, backend="gpu"), case.args
    compiled = compile_for_h100(function, *arguments)
    assert "mosaic_gpu" in compiled.text
    assert [(kernel, size) for kernel, size in compiled.spills if size > ALLOWED_SPILLS.get(kernel, 0)] == []


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_it_matches_its_reference(name):
    case = CASES[name]()
    traced, choices = case.trace("auto")
    assert {choice.backend for choice in choices} == {"gpu"}
    assert case.error(case.compile(traced)()) <= case.tolerance


@needs_gpu
def test_a_step_with_a_chunk_and_decoding_requests_selects_exactly():
    """Products of small whole numbers are exact, so both kernels must break every tie as the reference does."""
    rng = np.random.default_rng(0)
    requests = np.repeat([0, 1, 2, 3, 0], [1, 3, 40, 20, 6])
    lengths = np.concatenate([[2000], [7, 8, 9], 1500 + np.arange(40), 1 + np.arange(20), [0] * 6]).astype(np.int32)
    pages = Pages(jnp.asarray(1 + rng.permutation(32).reshape(4, 8)), jnp.asarray(requests), 256)
    scales = 2.0 ** rng.integers(0, 3, (33 * 256, 4)).repeat(32, 1)
    keys = KEYS.encode(jnp.asarray(rng.integers(-3, 4, scales.shape) * scales))
    q = jnp.asarray(rng.integers(-1, 2, (len(lengths), 32, 128)), jnp.bfloat16)
    weights = jnp.asarray(rng.integers(-1, 2, (len(lengths), 32)), jnp.float32)

    @partial(jax.jit, static_argnums=0)
    def both_levels(backend, q, keys):
        select = partial(select_two_level, pages=pages, blocks=BLOCKS, backend=backend)
        first, candidates = select(q, keys, KEYS, weights, lengths, 512)
        second, _ = select(-q, keys, KEYS, weights, lengths, 512, candidates=candidates)
        return jnp.sort(first), candidates, jnp.sort(second)

    np.testing.assert_equal(*jax.device_get([both_levels(backend, q, keys) for backend in ("gpu", "reference")]))


@needs_gpu
def test_the_gpu_reads_what_the_host_would_send():
    case = scaled_rows.host_rows_case(160, partial(page_lock, ordinal=0))
    assert case.error(case.compile(case.trace("gpu")[0])()) == 0


@needs_gpu
@pytest.mark.parametrize(("offset", "width"), [(0, 256), (4099, 256), (6, 8)])
def test_the_gpu_reads_a_mapped_file(tmp_path, offset, width):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, (3000, width), np.uint8)
    table = HostTable(len(values), width, values.dtype, piece_rows=1024)
    for start in range(0, len(values), table.piece_rows):
        piece = values[start : start + table.piece_rows]
        file = tmp_path / str(start)
        file.write_bytes(bytes(offset) + piece.tobytes())
        table.pieces += host_tables.mapped(ShardTensor("table", "U8", piece.shape, file, offset))
    page_lock(table, jax.devices()[0].local_hardware_id)
    rows = np.array([0, 1023, 1024, 2999, *rng.integers(0, 3000, 68)], np.int32).reshape(3, 24)
    found = jax.jit(partial(read_rows, table, backend="gpu"))(table.addresses(), rows)
    np.testing.assert_array_equal(found, values[rows])
