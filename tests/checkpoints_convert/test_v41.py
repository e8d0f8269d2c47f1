"""DeepSeek-V4.1's checkpoints: the published listing, conversion, and Engram's tables in either format."""

import json
import math
import os
import pickle
import shutil
from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest

from checkpoints_convert import convert, shards, tensors
from checkpoints_convert.completeness import check_complete
from checkpoints_convert.listing import Listing
from checkpoints_convert.quantisation import declared
from dsa_jax import models
from dsa_jax.config.parser import parse_config
from dsa_jax.model_loader import checkpoint, engram
from dsa_jax.presets import PRESETS
from pallas_kernels import dispatch
from pallas_kernels.host_rows import HostTable, reads_in_place
from tests.checkpoints_convert.test_published import formats, used
from tests.support import raw_checkpoints
from tests.support.published import ITEM_BYTES
from tests.support.reference_models import BFLOAT16, FIXTURES, FLOAT32, load_model, weights_of

H = 5120
V = 129280
TABLE = "layers.1.engram.embed"


def published_text():
    """Written out apart from the project's tables."""
    listed = {}

    def add(name, dtype, *shape):
        listed[name] = dtype, shape

    def fp8(name, rows, columns):
        add(f"{name}.weight", "F8_E4M3", rows, columns)
        add(f"{name}.scale", "F8_E8M0", rows // 32, columns // 32)

    def block(layer, experts):
        for part in "attn", "ffn":
            add(f"{layer}.{part}_norm.weight", "BF16", H)
            for name, shape in ("fn", (24, 4 * H)), ("base", (24,)), ("scale", (3,)):
                add(f"{layer}.hc_{part}_{name}", "F32", *shape)
        shapes = {"wq_a": (1280, H), "wq_b": (32768, 1280), "wkv": (512, H), "wo_a": (8192, 4096), "wo_b": (H, 8192)}
        for name, shape in shapes.items():
            fp8(f"{layer}.attn.{name}", *shape)
        add(f"{layer}.attn.q_norm.weight", "BF16", 1280)
        add(f"{layer}.attn.kv_norm.weight", "BF16", 512)
        add(f"{layer}.attn.attn_sink", "F32", 64)
        add(f"{layer}.ffn.gate.weight", "BF16", experts, H)
        for bias in "bias", "bias_vl":
            add(f"{layer}.ffn.gate.{bias}", "F32", experts)
        for part, rows, columns in ("w1", 2304, H), ("w3", 2304, H), ("w2", H, 2304):
            fp8(f"{layer}.ffn.shared_experts.{part}", rows, columns)
            for expert in range(experts):
                add(f"{layer}.ffn.experts.{expert}.{part}.weight", "I8", rows, columns // 2)
                add(f"{layer}.ffn.experts.{expert}.{part}.scale", "F8_E8M0", rows, columns // 32)

    for layer in range(40):
        block(f"layers.{layer}", 384)
    for layer in 2, 8, 14, 20:
        for name in ("wkv", "wgate") if layer < 20 else ("wkv",):
            add(f"layers.{layer}.attn.compressor.{name}.weight", "BF16", 512, H)
        add(f"layers.{layer}.attn.compressor.norm.weight", "BF16", 512)
        add(f"layers.{layer}.attn.indexer.wk.weight", "BF16", 128, 512)
        add(f"layers.{layer}.attn.indexer.k_norm.weight", "BF16", 128)
    for layer in 2, 8, 14, 20, 24, 28, 32, 36:
        fp8(f"layers.{layer}.attn.indexer.wq_b", 4096, 1280)
        add(f"layers.{layer}.attn.indexer.weights_proj.weight", "BF16", 32, H)
    for layer, rows in (1, 384_006_168), (14, 384_016_682):
        add(f"layers.{layer}.engram.embed.weight", "F8_E4M3", rows, 256)
        add(f"layers.{layer}.engram.embed.scale", "F8_E8M0", rows, 8)
        fp8(f"layers.{layer}.engram.wkv", 5 * H, 6144)
        for gain in "q_weight", "k_weight":
            add(f"layers.{layer}.engram.{gain}", "BF16", 4, H)
    for stage in range(3):
        block(f"mtp.{stage}", 128)
    fp8("mtp.0.main_proj", H, 3 * H)
    plain = {"embed": (V, H), "head": (V, H), "norm": (H,), "mtp.0.main_norm": (H,), "mtp.2.norm": (H,)}
    plain |= {f"mtp.2.markov_head.{name}": (V, 256) for name in ("embed", "head")}
    for name, shape in (plain | {"mtp.2.confidence_head.proj": (1, H + 256)}).items():
        add(f"{name}.weight", "BF16", *shape)
    return listed


def published_vision():
    shapes = {f"image_{name}": (H,) for name in ("start", "end", "newline")} | {"vision.norm.weight": (1024,)}
    with_bias = {"vision.patch_embed.proj": (1024, 588), "aligner.w1": (H, 9216), "aligner.w2": (H, H)}
    for block in (f"vision.blocks.{number}" for number in range(32)):
        with_bias |= {f"{block}.attn.wqkv": (3072, 1024), f"{block}.attn.wo": (1024, 1024)}
        weights = {"norm1": (1024,), "norm2": (1024,), "mlp.w1": (5632, 1024), "mlp.w2": (1024, 2816)}
        shapes |= {f"{block}.{name}.weight": shape for name, shape in weights.items()}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: ("BF16", shape) for name, shape in shapes.items()}


def totals(listed):
    return len(listed), sum(math.prod(shape) * ITEM_BYTES[dtype] for dtype, shape in listed.values())


@pytest.mark.ci
def test_the_published_listing(monkeypatch, tmp_path, deepseek_tokenizer_json):
    listed = published_text() | published_vision()
    assert totals(published_vision()) == (266, 970_536_960)
    assert totals(listed) == (96_085, 510_286_023_000)
    headers = {name: shards.ShardTensor(name, *stored, tmp_path, 0) for name, stored in listed.items()}
    monkeypatch.setattr(shards, "list_tensors", lambda *_: headers)
    shutil.copy(deepseek_tokenizer_json, tmp_path)
    for_text = {name: stored for name, stored in published_text().items() if not name.endswith("bias_vl")}
    raw = PRESETS["DeepSeek-V4.1-Flash"]
    config = parse_config(raw)

    everything = Listing(tmp_path, lambda name: True)
    check_complete(everything, config.model_type, config.num_layers)
    arrays = [tensor for entry in everything.entries.values() for tensor in entry.tensors]
    assert sum(array.nbytes for array in arrays) == totals(for_text)[1]
    assert max(array.nbytes // array.shape[0] * array.piece_rows() for array in arrays) < 2**25

    model = models.build(config, replace(BFLOAT16, fp8_cache=True), draft=True)
    found = checkpoint.match(model, checkpoint.survey(tmp_path, config, draft=True), declared(raw))
    on_host = [tensor.name for one in engram.engrams(model) for tensor in one.source.tensors]
    assert sorted(used(found) + on_host) == sorted(name for name in for_text if "confidence_head" not in name)
    assert engram.host_bytes(model) == 264 * (384_006_168 + 384_016_682)
    assert engram.engrams(model)[0].source.token_keys.max() + 1 == 99_092

    dummy = models.build(config, BFLOAT16, draft=True)
    checkpoint.quantise_as_published(dummy, declared(raw))
    assert formats(dummy) == formats(model)
    assert engram.host_bytes(dummy) == engram.host_bytes(model)


def write(folder, changes=None):
    raw_checkpoints.write(folder, "v41", changes)
    shutil.copy(FIXTURES / "v41" / "tokenizer.json", folder)
    return folder


@pytest.mark.ci
def test_a_quantised_table_is_mapped_from_either_format(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(864, 8)).astype(ml_dtypes.float8_e4m3fn)
    scales = (2.0 ** rng.integers(-9, 3, (864, 1))).astype(ml_dtypes.float8_e8m0fnu)
    source = write(tmp_path / "source", {f"{TABLE}.weight": values, f"{TABLE}.scale": scales})
    monkeypatch.setattr(tensors, "PIECE_BYTES", 2**11)
    cut = convert(source, tmp_path / "cut", layers=2, verify=True, progress=False)
    rows = rng.permutation(864).reshape(-1, 6)
    descriptors = len(os.listdir("/proc/self/fd"))
    loaded = [load_model(folder, num_hidden_layers=2) for folder in (source, cut)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # A real table has thousands of pieces.
    for model, pieces in zip(loaded, (1, 4), strict=True):
        embed = model.layers[1].engram.embed
        assert len(embed.values.table.pieces) == pieces
        assert not embed.values.table.pieces[0].flags.writeable
        found = jax.jit(lambda embed: embed(rows, "xla"))(embed)
        np.testing.assert_array_equal(found, (values.astype(np.float32) * scales.astype(np.float32))[rows])
    np.testing.assert_equal(*map(weights_of, loaded))
    assert json.loads((cut / "config.json").read_text())["text_config"]["num_hidden_layers"] == 2

    (cut / "weights" / f"{TABLE}.weight" / "2.0").write_bytes(b"short")
    with pytest.raises(ValueError, match=f"{TABLE}.weight is missing or cut off in 2.0"):
        load_model(cut)


def match(folder, **overrides):
    model = models.build(checkpoint.read_config(folder, overrides), FLOAT32)
    checkpoint.match(model, checkpoint.survey(folder, model.config), None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{TABLE}.weight": None}, f"{TABLE}.weight is missing"),
        ({f"{TABLE}.weight": np.zeros((863, 8), np.float32)}, r"\[863, 8\], but the config calls for \[864, 8\]"),
        ({f"{TABLE}.weight": np.zeros((864, 8), ml_dtypes.float8_e4m3fn)}, f"{TABLE}.scale is missing"),
        ({f"{TABLE}.scale": np.zeros((864, 1), np.uint8)}, f"{TABLE}.scale is unexpected"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        match(write(tmp_path, changes))


@pytest.mark.parametrize("name", ["layers.1.engram.q_weight", "layers.4.attn.indexer.wk.weight"])
def test_the_converter_misses_a_part_of_a_layer(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} is missing"):
        convert(write(tmp_path / "source", {name: None}), tmp_path / "out", progress=False)


def test_engram_needs_the_models_own_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="is not this model's tokenizer"):
        match(write(tmp_path), engram_compressed_vocab_size=50)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="Engram hashes tokens by their text"):
        match(tmp_path)


def test_a_process_that_lowers_programs_is_sent_no_table():
    model = load_model("v41", num_hidden_layers=1)
    (table,) = engram.tables(model)
    (sent,) = engram.tables(
        pickle.loads(pickle.dumps(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)))
    )
    assert table.pieces and not sent.pieces
    assert repr(sent) == repr(table)  # Which is part of a program's key on disk.


def test_a_gpu_calls_the_host_for_rows_that_its_kernel_cannot_read():
    """So their programs must be lowered in the engine's own process, which has the table."""
    with dispatch.assume("h100"):
        found = [reads_in_place(HostTable(9, width, np.dtype("u1"), 9), "auto") for width in (8, 2)]
    assert found == [True, False]
