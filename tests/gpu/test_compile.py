"""Every Hopper kernel compiles through ptxas at the published models' shapes, and keeps its values in registers."""

import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.paging import Pages
from pallas_kernels.common.stacks import read
from pallas_kernels.formats import Fp8Rows, IndexKeys, Plain
from pallas_kernels.indexer import select
from pallas_kernels.indexer.gather import plan_gather
from pallas_kernels.indexer.selection import SCORE_BYTES
from pallas_kernels.routing import Rule
from pallas_kernels.rows import Norm, Pool, Rotate, Rows
from pallas_kernels.sparse_attention import Source, attend, sm90_backward
from pallas_kernels.sparse_attention.unpacking import UNPACK
from pallas_kernels.weight_only import Int4
from tests.kernels import stacked
from tests.kernels.stacked import BF16, F32, Op, layer_of, spec
from tests.support.gpu_compiler import compile_for_h100, needs_cuda_plugin

pytestmark = [needs_cuda_plugin, pytest.mark.slow]

LAYERS = 3
POOL_ROWS = 2**24
ALLOWED_SPILLS = {}  # In bytes.
if jax.__version_info__ >= (0, 12):
    ALLOWED_SPILLS["sparse_attention_kernel"] = 4  # With two sources. This has not been timed.


def integers(*shape):
    return spec(jnp.int32, *shape)


def pool_of(layout):
    return tuple(spec(part.dtype, POOL_ROWS, *part.shape) for part in layout.parts)


def pages_of(tokens, size):
    return Pages(integers(64, 512), integers(tokens), size, decode=tokens <= 64)


def rope(tokens):
    return Rotate(spec(F32, tokens, 32), spec(F32, tokens, 32), interleaved=True, first=False)


def selection(tokens, heads, page, k):
    def function(inputs, _):
        q, pool, weights, lengths, pages = inputs
        return select(q, *pool, weights, lengths, k, pages=pages, plan=plan_gather(pages, lengths, "auto"))

    q = spec(jnp.uint8, tokens, heads, 128)
    pool = pool_of(IndexKeys(128, fp8=True))
    return Op(function, (q, pool, spec(F32, tokens, heads), integers(tokens), pages_of(tokens, page)), None)


def attention(tokens, heads, layout, page, k, unpacked=False):
    def function(inputs, sink):
        q, sources, rotate = inputs
        rows = Rows(q, "auto").then(Norm(None, 1e-6), rotate) if rotate else q
        return attend(rows, sources, scale=0.1, value_dim=512, sink=sink, out_rope=rotate)

    def source(layout, indices, pages=None):
        return Source(*pool_of(layout), layout, indices, integers(tokens), pages)

    wide = Plain(layout.dim, BF16)
    indices = integers(tokens, k) if k else None
    sources = [source(one, indices, pages_of(tokens, page)) for one in ([layout, wide] if unpacked else [layout])]
    q = spec(BF16, tokens, heads, layout.dim)
    if layout.dim != 512:
        return Op(function, (q, sources, None), None)
    window = source(wide if unpacked else layout, integers(tokens, 128))
    return Op(function, (q, [window, *sources], rope(tokens)), spec(F32, heads))


def unpacking(layout):
    def function(inputs, _):
        pool, *pages = inputs
        return UNPACK.kernel(layout, backend="auto")(pool, layout, 64, *pages)

    return Op(function, (*pool_of(layout), integers(1024), integers(1)), None)


def attention_backward(heads, dim):
    def function(inputs, _):
        return sm90_backward.backward(*inputs, scale=0.1, interpret=False)

    source = Source(spec(BF16, 2**15, dim), Plain(dim, BF16), integers(4096, 2048), integers(4096))
    by_head = spec(F32, 4096, heads)
    return Op(function, (spec(BF16, 4096, heads, dim), source, by_head, spec(BF16, 4096, heads, 512), by_head), None)


def cache_write(tokens, layout, lookback=0, spans=1):
    def function(inputs, weight):
        start, rotate, pool, rows = inputs
        return Rows(start, "auto").then(Norm(weight, 1e-6), rotate).put(layout, pool, rows)

    start = spec(BF16, tokens, layout.dim)
    if lookback:
        start = Pool(spec(F32, 2**16, 2 * spans * layout.dim), integers(tokens, lookback), spans, BF16)
    return Op(function, (start, rope(tokens), pool_of(layout), integers(tokens)), spec(F32, layout.dim))


def rope_in_place(tokens):
    def function(inputs, _):
        x, rotate = inputs
        return Rows(x, "auto").then(rotate).array()

    return Op(function, (spec(BF16, tokens, 64, 512), rope(tokens)), None)


def index_queries(tokens):
    def function(inputs, _):
        q, rotate = inputs
        return Rows(q, "auto").then(rotate).encode(IndexKeys(128, fp8=True))

    return Op(function, (spec(BF16, tokens, 64, 128), rope(tokens)), None)


V4_ROWS = Fp8Rows(512, 64, 64)
V32_ROWS = Fp8Rows(576, 64, 128)
AWQ = Int4(128, "float16", zero_points=True)
EVERY_TYPE = ("fp8", "bf16", "f32")

# For each kernel, cases that take it. Between them they reach its main tile shapes.
KERNELS = {
    "streamed_matmul": {
        "1 row": stacked.projections(EVERY_TYPE, 1, 1024, 4096),
        "16 rows": stacked.projections(["fp8", "fp8_32"], 16, 32768, 1024),
        "256 rows": stacked.projections(["fp8", "fp8_32", "bf16"], 256, 1024, 4096),
        "groups": stacked.grouped_projection(8, 8, 8192, 4096),
        "groups in blocks of 32": stacked.grouped_projection(64, 8, 8192, 4096, "fp8_32"),
        "512 rows in groups": stacked.grouped_projection(512, 8, 8192, 4096),
        "512 rows in groups and blocks of 32": stacked.grouped_projection(512, 8, 8192, 4096, "fp8_32"),
    },
    "few_rows_matmul": {
        "other formats": stacked.projections(["f32", "int8", "fp8_channel"], 8, 1280, 5120),
        "64 rows of float32": stacked.projections(["f32"], 64, 1024, 4096),
        "64 rows of int8": stacked.projections(["int8"], 64, 576, 6144),
    },
    "decoded_matmul": {
        "int8": stacked.dense("int8", 8192, 6144, 16384),
        "FP8": stacked.dense("fp8_channel", 64, 2048, 6144),
        "AWQ": stacked.dense(AWQ, 9, 576, 7168),
    },
    "grouped_decoded_matmul": {
        f"{name} {tokens}": stacked.experts(kind, tokens, 256, 8, 6144, 2048)
        for name, kind in [("NVFP4", "nvfp4"), ("int8", "int8"), ("AWQ", AWQ), ("W4A16", Int4(32))]
        for tokens in (300, 1024, 8192)
    },
    "portable_matmul": {"AWQ": stacked.dense(AWQ, 1, 576, 7168)},
    "portable_routed_matmul": {"NVFP4": stacked.experts("nvfp4", 64, 256, 8, 6144, 2048)},
    "scaled_matmul_kernel": {
        "128 rows": stacked.dense("fp8", 128, 576, 7168),
        "8192 rows": stacked.dense("fp8", 8192, 7168, 18432),
        "96 outputs a tile": stacked.dense("fp8", 1000, 1536, 7168),
        "gated": stacked.gate_and_up("fp8", 8192, 2048, 4096),
        "V4.1 gated": stacked.gate_and_up("fp8_32", 256, 2304, 5120),
        "V4.1 decode": stacked.dense("fp8_32", 64, 5120, 8192),
        "V4.1 on 4 devices": stacked.dense("fp8_32", 1, 5120, 576),
        "V4.1": stacked.dense("fp8_32", 8192, 32768, 1280),
    },
    "grouped_scaled_matmul": {
        "V3.2": stacked.grouped("fp8", 65536, (256, 2, 2048, 7168)),
        "V3.2 decode": stacked.grouped("fp8", 512, (256, 7168, 2048)),
        "V4-Flash": stacked.grouped("fp4", 49152, (256, 2, 2048, 4096)),
        "V4-Flash short": stacked.grouped("fp4", 3072, (256, 4096, 2048)),
    },
    "grouped_matmul_kernel": {
        "GLM-5": stacked.grouped("bf16", 65536, (256, 6144, 2048)),
        "GLM-4.7-Flash": stacked.grouped("bf16", 256, (64, 2, 1536, 2048)),
    },
    "routed_matmul_kernel": {
        "V4-Flash 1": stacked.experts("fp4", 1, 256, 6, 4096, 2048),
        "V4-Flash 4": stacked.experts("fp4", 4, 256, 6, 4096, 2048),
        "V4-Pro on 8 devices": stacked.experts("fp4", 8, 192, 6, 7168, 768),
        "GLM-5 in int8": stacked.experts("int8", 8, 256, 8, 6144, 2048),
        "V3.2": stacked.experts("fp8", 8, 256, 8, 7168, 2048),
        "GLM-4.7-Flash": stacked.experts("bf16", 1, 64, 4, 2048, 1536),
    },
    "routed_matmul_streamed": {
        "V4-Flash 128": stacked.experts("fp4", 128, 256, 6, 4096, 2048),
        "V4-Flash": stacked.experts("fp4", 256, 64, 6, 4096, 2048),
        "V4.1": stacked.experts("fp4", 384, 64, 6, 5120, 2304),
        "V4-Pro": stacked.experts("fp4", 4096, 384, 6, 7168, 3072),
    },
    "expert_rows": {
        "V4-Flash": stacked.experts("fp4", 8192, 256, 6, 4096, 2048),
        "GLM-4.7-Flash": stacked.experts("bf16", 64, 64, 4, 2048, 1536),
    },
    "routing": {
        "V4-Pro": stacked.routing(64, 384),
        "V3.2": stacked.routing(64, 256, Rule(8, "sigmoid", True, 2.5, 8, 4)),
    },
    "hyper_connection_cluster": {
        "V4-Flash": stacked.hyper_connection(1, 4096),
        "V4-Pro after experts": stacked.hyper_connection(8, 7168, 6),
    },
    "hyper_connection": {"V4-Pro": stacked.hyper_connection(512, 7168)},
    "hyper_connection_post": {
        "V4-Flash": stacked.hyper_connection(8192, 4096),
        "GLM-5.3-Flash after experts": stacked.hyper_connection(8192, 4096, 8),
    },
    "hyper_connection_shares": {"V4.1-Flash": stacked.hyper_connection(64, 5120)},
    "rows_Norm": {"V3.2": stacked.norm(64, 7168)},
    "rows_Gated": {"V4": stacked.gated(64, 4, 1024)},
    "rows_rope": {"V4": rope_in_place(64)},
    "rows_Rotate_IndexKeys": {"V4": index_queries(64)},
    "rows_Norm_Rotate_Fp8Rows": {"V4": cache_write(64, V4_ROWS)},
    "rows_Pool_Norm_Rotate_Fp8Rows": {"V4": cache_write(64, V4_ROWS, lookback=128)},
    "rows_Pool_Norm_Rotate_IndexKeys": {"V4": cache_write(64, IndexKeys(128, fp8=True), lookback=8, spans=2)},
    "index_logits_decode": {"V4-Flash": selection(64, 64, 64, 512), "GLM-5": selection(1, 32, 256, 2048)},
    "index_logits_prefill": {"V4-Pro": selection(8192, 64, 64, 1024), "GLM-5": selection(512, 32, 256, 2048)},
    "sparse_attention_backward_kernel": {"V3.2": attention_backward(128, 576), "V4": attention_backward(64, 512)},
    "unpack_entries": {"V4": unpacking(V4_ROWS)},
    "sparse_attention_pipelined": {
        "V4-Flash": attention(8192, 64, V4_ROWS, 64, 512, unpacked=True),
        "V4-Flash drafts": attention(256, 64, V4_ROWS, 64, 512),
        "V4-Pro 32 heads": attention(64, 32, Plain(512, BF16), 64, 1024),
    },
    "sparse_attention_spread": {
        "V4-Flash": attention(1, 64, V4_ROWS, 64, 512),
        "V4-Flash C128 8 heads": attention(1, 8, V4_ROWS, 2, None),
    },
    "sparse_attention_kernel": {
        "V3.2": attention(64, 128, V32_ROWS, 256, 2048),
        "GLM-5": attention(8192, 64, V32_ROWS, 256, 2048, unpacked=True),
        "GLM-4.7-Flash": attention(8192, 20, Plain(576, BF16), 256, None),
    },
}
CASES = [pytest.param(kernel, op, id=f"{kernel}-{name}") for kernel in KERNELS for name, op in KERNELS[kernel].items()]


def compile_layer(op):
    def function(inputs, stacks, layer):
        return op.function(inputs, layer_of(stacks, layer))

    return compile_for_h100(function, op.inputs, stacked.stacked(op.weights, LAYERS), integers())


@pytest.mark.parametrize(("kernel", "op"), CASES)
def test_it_compiles_without_spills_or_copies_of_weights(kernel, op):
    compiled = compile_layer(op)
    assert kernel in dict(compiled.spills)
    assert [(name, size) for name, size in compiled.spills if size > ALLOWED_SPILLS.get(name, 0)] == []
    assert xla_ops_on_stacks(compiled.text) == []


def xla_ops_on_stacks(text):
    """The instructions that read the arguments `stacks` or `layer`, other than kernels and those that move nothing."""
    watched = set()
    tuples = {}
    found = []
    for line in text[text.index("\nENTRY") :].splitlines()[2:]:
        instruction = re.match(r"\s*(?:ROOT )?(%\S+) = .*? ([a-z-]+)\((.*?)\)(?:, index=(\d+)|,|$)", line)
        if not instruction:
            continue
        name, opcode, arguments, index = instruction.groups()
        operands = re.findall(r"%[\w.-]+", arguments)
        if opcode == "parameter" and name.startswith(("%stacks", "%layer")):
            watched.add(name)
        elif opcode == "tuple":
            tuples[name] = operands
        elif opcode == "opt-barrier" and operands[0] in tuples:
            tuples[name] = tuples[operands[0]]
        elif opcode == "get-tuple-element" and operands[0] in tuples:
            if tuples[operands[0]][int(index)] in watched:
                watched.add(name)
        elif watched.intersection(operands):
            if opcode in ("bitcast", "opt-barrier"):
                watched.add(name)
            elif opcode != "custom-call":
                found.append(name)
    return found


def test_an_xla_op_on_a_stack_is_found():
    op = Op(lambda x, weight: x + read(jax.lax.optimization_barrier(weight)), spec(F32, 512), spec(F32, 512))
    assert xla_ops_on_stacks(compile_layer(op).text) != []


def test_no_slice_is_fused_into_a_kernel_that_works_in_place():
    """XLA's fusion would give the result memory of its own, of which the kernel writes only a part."""

    def rotate(x, angles, whole):
        rotated = Rows(x[:, :4], "gpu").then(Rotate(angles, angles, True, False)).array()
        return jax.lax.dynamic_update_slice(whole, rotated, (1, 0, 0))

    text = compile_for_h100(rotate, spec(BF16, 1, 8, 128), spec(F32, 1, 16), spec(BF16, 3, 4, 128)).text
    assert "mosaic_gpu" in text and "kind=kCustom" not in text


def test_tiles_of_scores_take_turns_where_kernels_may_run_side_by_side():
    def choose(q, keys, scales, weights, lengths, table, requests):
        return select(q, keys, scales, weights, lengths, 2048, pages=Pages(table, requests, 256), plan=None)

    tokens, entries = 1024, 2**20
    per_token = spec(jnp.int32, tokens)
    keys = spec(jnp.uint8, entries, 128), spec(F32, entries)
    inputs = spec(jnp.uint8, tokens, 32, 128), *keys, spec(F32, tokens, 32), per_token, spec(jnp.int32, 8, 4096)
    compiled = compile_for_h100(choose, *inputs, per_token, xla_gpu_command_buffer_scheduling_mode="CONCURRENT")
    assert compiled.temporary_bytes < 2 * SCORE_BYTES


def test_a_spill_is_found():
    """A block of 1,024 threads has 64 registers for each."""

    def hoard(x, out):
        first = 128 * simt.thread_id()
        values = lanes.load(x, first, 128)
        total = lanes.across(jax.lax.add, sum(values[1:], values[0]), lanes.WARP)
        lanes.store(out, first, [value * total for value in values], True)

    def function(x):
        return launch(hoard, x, out_type=spec(F32, *x.shape), blocks=1, warpgroups=8)

    ((name, size),) = compile_for_h100(function, spec(F32, 1024 * 128)).spills
    assert name == "hoard" and size > 0
