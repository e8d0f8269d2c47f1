"""The choice of a back end, and what a caller is told about bad arguments."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
from pallas_kernels import dispatch, gpus
from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.common.launch import launch
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import FP8
from pallas_kernels.indexer import select
from pallas_kernels.rows import Rows
from tests.kernels.backends import lower_for_cuda

Q, KV, INDICES = np.ones((2, 8, 512), jnp.bfloat16), np.ones((5, 512), jnp.bfloat16), np.zeros((2, 3), int)


def attention(q=Q, kv=KV, indices=INDICES, **options):
    return pk.sparse_attention(q, kv, indices, **{"scale": 1.0, "value_dim": 512} | options)


@pytest.fixture
def install_gpu(monkeypatch):
    def install(compute_capability, core_count=132):
        attributes = {"compute_capability": compute_capability, "core_count": core_count}
        device = SimpleNamespace(platform="gpu", device_kind="some GPU", **attributes)
        monkeypatch.setattr(dispatch, "_default_device", lambda: device)

    return install


@pytest.mark.parametrize(
    ("compute_capability", "q", "backend", "reason"),
    [
        ("9.0", Q, "gpu", "Hopper"),
        ("9.0", Q[:, :5], "gpu", "Hopper"),
        ("9.0", Q.astype(np.float32), "xla", "float32"),
        ("gfx942", Q, "xla", "need an NVIDIA GPU"),
        ("7.5", Q, "xla", "from Ampere on, and the device is some GPU"),
    ],
)
def test_auto_says_why(install_gpu, compute_capability, q, backend, reason):
    install_gpu(compute_capability)
    with dispatch.record() as choices:
        jax.eval_shape(lambda: attention(q))
    (choice,) = choices
    assert choice[:2] == ("sparse_attention", backend) and reason in choice.reason


@pytest.mark.parametrize(
    ("compute_capability", "size", "expected"),
    [("9.0", 1, "sm90"), ("9.0", 5, "sm80"), ("9.0", 9, "xla"), ("8.0", 1, "sm80"), ("7.5", 1, "xla")],
)
def test_a_gpu_takes_the_first_kernel_that_it_can_run(install_gpu, compute_capability, size, expected):
    install_gpu(compute_capability)
    op = Op(
        "example",
        Implementation("sm90", lambda size: "sm90", lambda size: "over 4" if size > 4 else None),
        Implementation("sm80", lambda size: "sm80", lambda size: "over 8" if size > 8 else None),
        Implementation("xla", lambda size: "xla"),
    )
    assert op(size, backend="auto") == expected


@pytest.mark.parametrize(("card", "expected"), [("a100", "large"), ("b200", "large"), ("rtx5090", "small")])
def test_a_kernel_is_offered_only_where_its_shared_memory_fits(card, expected):
    op = Op(
        "example",
        Implementation("sm90", lambda: "Hopper's"),
        Implementation("sm80", lambda: "large", shared_bytes=128 * 1024),
        Implementation("sm80", lambda: "small"),
        Implementation("xla", lambda: "xla"),
    )
    with dispatch.assume(card):
        assert op(backend="auto") == expected


@pytest.mark.parametrize(
    ("words", "barriers", "needed"),
    [([25344], 0, 101392), ([24844, 4], 0, 101392), ([25088], 127, 101384)],
    ids=["all of it, with none for Mosaic", "two arrays that fit only if packed", "barriers"],
)
def test_a_kernel_that_takes_too_much_shared_memory_is_named(words, barriers, needed):
    def greedy(x, out, *scratch):
        pass

    def run():
        scratch = [plgpu.SMEM((count,), jnp.int32) for count in words] + [plgpu.Barrier()] * barriers
        return launch(greedy, KV, out_type=jax.typeof(KV), blocks=1, scratch_types=scratch)

    with dispatch.assume("rtx4090"), pytest.raises(ValueError, match=f"greedy needs {needed} bytes.* 101376"):
        jax.eval_shape(run)


def test_rows_of_576_fit_hopper_with_their_barriers():
    q, kv = np.ones((200, 64, 576), jnp.bfloat16), np.ones((5, 576), jnp.bfloat16)
    with dispatch.assume("h100"):
        assert "sparse_attention_kernel" in str(jax.make_jaxpr(attention)(q, kv, np.zeros((200, 3), int)))


def test_indices_reach_a_kernel_as_words_in_64_bit_mode():
    seen = []

    def body(indices, out):
        seen.append(indices.dtype)

    with jax.enable_x64():
        jax.eval_shape(lambda: launch(body, jnp.arange(4), out_type=jax.typeof(KV), blocks=1))
    assert seen == [jnp.int32]


@pytest.mark.parametrize(("forced", "has_fp8"), [("sm80", False), ("sm89", True)])
def test_a_hopper_can_be_held_to_the_portable_kernels(monkeypatch, install_gpu, forced, has_fp8):
    install_gpu("9.0", core_count=114)
    monkeypatch.setattr(gpus, "FORCED", forced)
    gpu = dispatch.gpu()
    assert (gpu.targets, gpu.multiprocessors, gpu.shared_bytes) == (["sm80"], 114, 101376)
    assert (gpu.has_fp8, gpu.largest_cluster, gpu.has_bf16_arithmetic) == (has_fp8, 1, False)


@pytest.mark.parametrize(("card", "cluster"), [("h100", "(16,)"), ("h20", "(8,)"), ("rtx5090", "()")])
def test_one_long_row_takes_no_larger_cluster_than_the_card_can_place(card, cluster):
    scores = jax.ShapeDtypeStruct((1, 2**18), jnp.float32)
    with dispatch.assume(card):
        traced = jax.make_jaxpr(lambda scores: pk.top_k(scores, np.array([2**18]), 512))(scores)
    assert f"cluster={cluster}," in str(traced)


@pytest.mark.parametrize(
    ("compute_capability", "core_count", "name"),
    [("9.0", 114, "h100"), ("9.0", 78, "h20"), ("8.6", 82, "rtx4090"), ("10.3", 160, "b200"), ("12.1", 48, "rtx5090")],
)
def test_an_unlisted_gpu_is_likened_to_its_kin(install_gpu, compute_capability, core_count, name):
    install_gpu(compute_capability, core_count)
    assert gpus.most_alike(dispatch.gpu()) == name


def test_gradients_on_the_gpu_back_end_need_no_hopper():
    with dispatch.assume("a100"), dispatch.record() as choices:
        jax.eval_shape(jax.grad(lambda q: attention(q, backend="gpu").sum().astype(float)), Q)
    assert {choice[:2] for choice in choices} >= {("sparse_attention", "gpu"), ("sparse_attention_backward", "xla")}


def test_persistent_kernels_have_a_block_for_each_multiprocessor_of_the_device(install_gpu):
    def grid(tokens):
        q = np.ones((tokens, 8, 512), jnp.bfloat16)
        traced = jax.make_jaxpr(lambda: attention(q, indices=np.zeros((tokens, 3), int)))()
        return re.search(r"grid=\((\d+),\)", str(traced))[1]

    install_gpu("9.0", core_count=78)
    assert grid(201) == "78"
    with dispatch.assume("h100"):
        assert grid(201) == "132"


@pytest.mark.parametrize("backend", ["reference", "xla", "gpu", "tpu"])
def test_indices_carry_no_gradient(backend):
    """Only traced, since most kernels cannot run here."""
    q, keys = Q[..., :128].astype(FP8), np.ones((64, 128), FP8)
    lengths, pages = np.array([5, 3]), Pages(jnp.zeros((1, 1), jnp.int32), jnp.zeros(2, jnp.int32), 64)

    def logits(weights):
        return pk.index_logits(q, keys, np.ones(64), weights, lengths, backend=backend)

    def loss(weights):
        direct = pk.top_k(weights, lengths, 2, backend=backend)
        scored = pk.top_k(logits(weights), lengths, 2, backend=backend)
        paged = select(q, keys, jnp.ones(64), weights, jnp.asarray(lengths), 2, pages=pages, backend=backend)
        return jnp.take_along_axis(weights, direct + scored + paged, axis=1).sum()

    weights = jnp.ones((2, 8))
    assert jax.eval_shape(jax.grad(loss), weights).shape == (2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(q=Q.astype(np.float32), backend="gpu"), "float32.*use 'xla'"),
        (lambda: attention(backend="cuda"), "'cuda' is unknown"),
        (lambda: attention(indices=np.zeros((2, 2**15), int), backend="tpu"), "32768 indices.*use 'xla'"),
        (lambda: attention(q=Q[0]), r"q must be \[tokens, heads, dim\]"),
        (lambda: attention(kv=KV[:, :64]), "kv has dim=64"),
        (lambda: attention(kv=KV[:0]), "kv has no rows"),
        (lambda: attention(indices=INDICES * 1.0), "indices must hold integers"),
        (lambda: attention(value_dim=513), "value_dim must be from 1 to dim=512"),
        (lambda: attention(sink=np.zeros(3)), "sink has heads=3"),
        (lambda: attention(q=Q.astype(int)), "must hold floats"),
        (lambda: jax.jit(lambda scale: attention(scale=scale))(1.0), "pass a Python float"),
        (lambda: pk.top_k(KV, np.ones(5, int), 2, backend="gpu", interpret=True), "cannot interpret"),
        (lambda: pk.top_k(KV, np.ones(5, int), 0), "k must be at least 1"),
        (lambda: pk.top_k(KV, np.ones(5, int), 4096, backend="gpu"), "k=4096 is over 2048"),
        (lambda: pk.top_k(KV, np.ones(4, int), 1), "lengths has tokens=4"),
        (lambda: pk.index_logits(Q, KV, np.ones(5), np.ones((2, 7)), np.ones(2, int)), "weights has heads=7"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_assumed_device_decides_even_for_a_function_that_was_traced_before():
    function = jax.jit(lambda: (attention(), Rows(jnp.ones((2, 128), jnp.bfloat16), "auto").rounded(True)))
    for device, backends, vmem in (
        ("v6e", ["tpu"], 128),
        ("h100", ["gpu", "gpu"], 64),
        ("v5p", ["tpu"], 64),
    ):
        with dispatch.assume(device), dispatch.record() as choices:
            function.trace()
            assert dispatch.tpu_vmem_bytes() == vmem * 2**20
        assert [choice.backend for choice in choices] == backends
    assert [choice.reason for choice in choices] == ["v5p and a supported shape"]
    with pytest.raises(ValueError, match="'v2' is unknown; use one of v5e"):
        dispatch.assume("v2")


@pytest.mark.parametrize("generation", dispatch.TPUS)
def test_the_abstract_mesh_names_the_generation(generation):
    device = jax.sharding.AbstractDevice(dispatch.TPUS[generation][0], 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)):
        assert dispatch.tpu_generation() == generation
        assert dispatch.tpu_vmem_bytes() == pltpu.get_tpu_info().vmem_capacity_bytes


def test_tpu_kernels_lower_in_64_bit_mode():
    def pipeline(q, keys, latent_q, kv):
        lengths = np.array([5, 3])
        scores = pk.index_logits(q, keys, np.ones(5), np.ones((2, 8)), lengths)
        return attention(latent_q, kv, pk.top_k(scores, lengths, np.int64(2)))

    device = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.enable_x64(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        lowered = jax.jit(pipeline).trace(Q, KV, Q, KV).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 3


def test_integers_of_any_width_keep_their_values():
    ones = np.ones((1, 1, 8)), np.ones((300, 8)), np.ones(300), np.ones((1, 1))
    assert pk.index_logits(*ones, np.array([100], np.uint8))[0, 99] == 8
    assert pk.top_k(np.array([[1.0, 2]]), [2**63 - 1], np.int64(1)).tolist() == [[1]]
    assert not attention(indices=INDICES + 2**32 + 1).any()


def test_the_default_device_decides():
    with jax.default_device(jax.devices("cpu")[0]):
        assert "the device is cpu" in dispatch.gpu_unsupported_reason()


@pytest.mark.parametrize("x64", [False, True])
def test_gpu_kernels_lower_in_64_bit_mode_and_under_vmap(x64):
    def pipeline(q, keys, latent_q, kv):
        lengths = np.array([5, 3])
        scores = pk.index_logits(q, keys, np.ones(5), np.ones((2, 8)), lengths, backend="gpu")
        return attention(latent_q, kv, pk.top_k(scores, lengths, np.int64(2), backend="gpu"), backend="gpu")

    args = [x[None] for x in (Q[..., :128].astype(FP8), KV[:, :128].astype(FP8), Q, KV)]
    with jax.enable_x64(x64):
        assert lower_for_cuda(jax.vmap(pipeline), *args).count("mosaic_gpu_v2") == 3
