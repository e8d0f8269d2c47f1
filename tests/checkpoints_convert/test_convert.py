"""The converter: what it writes, what it refuses, and that nothing is lost."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from checkpoints_convert import conversion, convert, converted
from checkpoints_convert.__main__ import main
from checkpoints_convert.destination import Destination
from dsa_jax import LLM
from tests.support import raw_checkpoints as raw
from tests.support.reference_models import BFLOAT16, FIXTURES, QUANTISED, load_model, raw_config, weights_of

V32, V4, FROZEN = FIXTURES / "v32-fp8", FIXTURES / "v4-fp4", FIXTURES / "converted-1"
E8M0 = ml_dtypes.float8_e8m0fnu


@pytest.fixture
def small_pieces(monkeypatch):
    """Pieces of matrices then start inside blocks of scales, and stacks have several."""
    monkeypatch.setattr("checkpoints_convert.tensors.PIECE_BYTES", 20_000)


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copytree(FROZEN, tmp_path / "old"))


def restored(folder):
    """By Orbax alone, under the source's names."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(folder / "weights")
    tensors = {name: array for name, array in arrays.items() if ".stacked." not in name}
    for name in arrays.keys() - tensors.keys():
        tensors |= {name.replace("stacked", str(expert)): matrix for expert, matrix in enumerate(arrays[name])}
    return tensors


def first_layer(family):
    return {name: tensor for name, tensor in raw.read(family).items() if raw.by_layer(name) in ("top", "layer-0")}


def failure(*arguments):
    """The one line that the command ends with."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert re.fullmatch("error: [^\n]+", stop.value.code)
    return stop.value.code


@pytest.mark.parametrize("family", QUANTISED)
def test_every_bit_is_kept_the_mtp_blocks_too(tmp_path, family, small_pieces):
    result = convert(FIXTURES / family, tmp_path / "new" / "out", verify=True)
    raw.assert_same_bits(restored(result), raw.read(family))
    raw.assert_same_bits(weights_of(load_model(result)), weights_of(load_model(family)))
    assert not any(str(tmp_path).encode() in data for data in raw.files_of(result).values())
    size = sum(map(len, raw.files_of(result).values()))
    assert size <= 1.1 * (FIXTURES / family / "model.safetensors").stat().st_size


@pytest.mark.parametrize("family", ["v3", "v4/modules"])
def test_what_transformers_saves(tmp_path, family):
    result = convert(FIXTURES / family, tmp_path, layers=2)
    raw.assert_same_bits(weights_of(load_model(result)), weights_of(load_model(family, num_hidden_layers=2)))


def test_version_1_stays_readable():
    """The fixture is v4-fp4's first layer. It must never be written again."""
    raw.assert_same_bits(restored(FROZEN), first_layer("v4-fp4"))
    raw.assert_same_bits(weights_of(load_model(FROZEN)), weights_of(load_model(V4, num_hidden_layers=1)))


@pytest.mark.parametrize("family", ["glm-fp8", "v4-fp4"])
def test_expanding(tmp_path, family, small_pieces):
    tensors = first_layer(family)
    for name in [name for name in tensors if name.endswith((".scale", "_scale_inv"))]:
        module = name.rpartition(".")[0]
        tensors[f"{module}.weight"] = raw.matrix(tensors, module).astype(np.float32).astype(ml_dtypes.bfloat16)
        del tensors[name]
    result = convert(FIXTURES / family, tmp_path, layers=1, dtype="bfloat16")
    raw.assert_same_bits(restored(result), tensors)
    config = json.loads((result / "config.json").read_text())
    assert "quantization_config" not in config
    assert (config["num_hidden_layers"], config["num_nextn_predict_layers"]) == (1, 0)
    assert weights_of(load_model(result, BFLOAT16))["layers.0.attention.q_b_proj.weight"].dtype == ml_dtypes.bfloat16


def test_a_hub_cache_with_extra_files_and_only_its_first_shards(tmp_path, capsys):
    blobs, source = raw.write(tmp_path / "blobs", "v32-fp8", shard_of=raw.by_layer), tmp_path / "a snapshot [1]"
    (blobs / "layer-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (source / "encoding").mkdir(parents=True)
    for file in blobs.iterdir():
        (source / file.name).symlink_to(file)
    kept = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md", "encoding/encoding_dsv32.py"]
    for name in *kept, "modeling_deepseek.py", "pytorch_model.bin":
        (source / name).write_text(f"raise SystemExit({name!r})")
    before = raw.files_of(source)
    main([str(source), str(tmp_path / "out"), "--layers", "1"])
    assert "Converting: 100%" in capsys.readouterr().err
    written = {name: data for name, data in raw.files_of(tmp_path / "out").items() if not name.startswith("weights")}
    assert written.keys() == {*kept, "config.json", "dsa_jax.json"}
    assert all(written[name] == before[name] for name in kept)
    assert raw.files_of(source) == before
    assert "layer-1.safetensors is a Git LFS pointer" in failure(source, tmp_path / "all")


O_PROJ, EXPERT = "model.layers.0.self_attn.o_proj", "layers.1.ffn.experts"
INT8 = {f"{O_PROJ}.weight": np.zeros((160, 48), "i1")}
BAD = {
    "matrix": ("v32-fp8", {f"{O_PROJ}.weight": None}, f"{O_PROJ}.weight is missing"),
    "scale": ("v32-fp8", {f"{O_PROJ}.weight_scale_inv": None}, f"{O_PROJ}.weight_scale_inv is missing"),
    "norm": ("v32-fp8", {"model.layers.1.self_attn.indexer.k_norm.bias": None}, "k_norm.bias is missing"),
    "head": ("v4-fp4", {"head.weight": None}, "tensor head.weight is missing"),
    "router": ("v4-fp4", {"layers.1.ffn.gate.bias": None}, "layers.1.ffn.gate.bias is missing"),
    "hash table": ("v4-fp4", {"layers.0.ffn.gate.tid2eid": None}, "tensor layers.0.ffn.gate.tid2eid "),
    "expert": ("v4-fp4", {f"{EXPERT}.1.w2.weight": None}, f"{EXPERT}.1.w2.weight is missing"),
    "last scale": ("v4-fp4", {f"{EXPERT}.3.w2.scale": None}, f"{EXPERT}.3.w2.scale is missing"),
    "last expert": (
        "v4-fp4",
        {f"{EXPERT}.3.w2.weight": None, f"{EXPERT}.3.w2.scale": None},
        f"{EXPERT}.3.w2.weight is missing",
    ),
    "bias": ("v32-fp8", {f"{O_PROJ}.bias": np.zeros(160, "f4")}, f"{O_PROJ}.bias is unexpected"),
    "block int8": ("v32-fp8", INT8, f"{O_PROJ}.weight (I8) is of an unsupported quantisation"),
    "other blocks": (
        "v4-fp4",
        {"layers.0.attn.wkv.scale": np.ones((2, 3), E8M0)},
        "wkv.scale has shape [2, 3], not [1, 2]",
    ),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_tensors_are_named_by_both_readers(tmp_path, fault):
    family, tensors, message = BAD[fault]
    source = raw.write(tmp_path / "source", family, tensors)
    assert message in failure(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match=re.escape(message)):
        LLM(source)


@pytest.mark.parametrize(
    "section",
    [
        {"quant_method": "gptq"},
        {"version": "gemv", "quant_method": "awq"},
        {"transform_config": {"config_groups": {"R4": {}}}, "quant_method": "compressed-tensors"},
        {"weight_block_size": [64, 64], "quant_method": "fp8"},
    ],
    ids=str,
)
def test_other_quantisations_in_the_config(tmp_path, section):
    source = raw.write(tmp_path / "source", "v32-fp8", quantization_config=section)
    message = "config.json: quantization_config.{}={!r} is an unsupported quant".format(*next(iter(section.items())))
    assert message in failure(source, tmp_path / "out")
    with pytest.raises(ValueError, match=re.escape(message)):
        LLM(source)


def test_a_cut_off_shard(tmp_path):
    shard = raw.write(tmp_path / "source", "v32-fp8") / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "model.safetensors is cut off" in failure(shard.parent, tmp_path / "out")


def test_a_newer_format_version(old):
    manifest = old / "dsa_jax.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="dsa_jax.json has format version 2, and this dsa-jax reads up to 1"):
        LLM(old)
    assert "has format version 2" in failure(V4, old, "--force")


@pytest.mark.parametrize("damage", ["lost", "cut", "flipped"])
def test_a_damaged_chunk_is_never_loaded(old, damage):
    chunk = old / "weights" / "head.weight" / "0.0"
    data = chunk.read_bytes()
    chunk.unlink() if damage == "lost" else chunk.write_bytes(data[:-9] if damage == "cut" else b"?" + data[1:])
    with pytest.raises(ValueError, match="^[^\n]*tensor head.weight cannot be read[^\n]*$"):
        load_model(old)
    assert "tensor head.weight cannot be read" in failure(V4, old, "--verify")


def test_verifying_a_converted_checkpoint(old, tmp_path, capsys):
    main([str(V4), str(old), "--verify"])
    assert "matches its source" in capsys.readouterr().out
    changed = raw.read("v4-fp4")["layers.0.ffn.experts.2.w1.weight"].copy()
    changed[-1, -1] ^= 1
    source = raw.write(tmp_path / "source", "v4-fp4", {"layers.0.ffn.experts.2.w1.weight": changed})
    assert "tensor layers.0.ffn.experts.stacked.w1.weight differs" in failure(source, old, "--verify")
    (source / "tokenizer.json").write_text("{}")
    assert "tokenizer.json is missing or differs" in failure(source, old, "--verify")
    assert raw.files_of(old) == raw.files_of(FROZEN)


def test_only_a_converted_checkpoint_is_replaced_and_only_by_force(old, tmp_path):
    source = raw.write(tmp_path / "source", "v32-fp8")
    other = raw.write(tmp_path / "other", "v32-fp8")
    inner = raw.write(old / "inner", "v32-fp8")
    (tmp_path / "link").symlink_to(source)
    before = raw.files_of(tmp_path)
    assert "exists already; use --force" in failure(source, old)
    assert "is not a converted checkpoint" in failure(source, other, "--force")
    assert "is not a folder" in failure(source, other / "config.json", "--force")
    assert "is not a converted checkpoint" in failure(source, tmp_path / "absent" / ".." / "other")
    assert "has a backslash" in failure(source, tmp_path / "other\\out")
    for src, dst in (source, source), (source, source / "out"), (source, tmp_path / "link"), (inner, old), (old, old):
        assert "overlaps the source" in failure(src, dst, "--force")
    assert raw.files_of(tmp_path) == before

    (old / "tokenizer.json").write_text("the old model's")
    convert(source, old, layers=1, force=True)
    raw.assert_same_bits(restored(old), first_layer("v32-fp8"))
    assert {path.name for path in old.iterdir()} == {"config.json", "dsa_jax.json", "weights", "inner"}


def test_force_keeps_notes_and_templates_that_the_new_checkpoint_lacks(old, tmp_path):
    source = raw.write(tmp_path / "source", "v32-fp8")
    theirs = {"README.md": "their card", "LICENSE": "terms"}
    mine = {"README.md": "my notes", "README.md.old": "earlier", "chat_template.jinja": "mine", "LICENSE": "terms"}
    for folder, files in (source, theirs), (old, mine):
        for name, text in files.items():
            (folder / name).write_text(text)
    convert(source, old, layers=1, force=True)
    kept = {"README.md.old": "earlier", "README.md.old1": "my notes", "chat_template.jinja.old": "mine"}
    texts = {path.name: path.read_text() for path in old.iterdir() if path.is_file() and path.suffix != ".json"}
    assert texts == theirs | kept


@pytest.mark.parametrize("linked", [False, True])
def test_force_leaves_other_files_in_the_encoding_folder(old, tmp_path, linked):
    source, mine = raw.write(tmp_path / "source", "v32-fp8"), tmp_path / "mine" if linked else old / "encoding"
    for file in source / "encoding" / "new.py", mine / "old.py", mine / "notes.txt":
        file.parent.mkdir(exist_ok=True)
        file.write_text(file.name)
    if linked:
        (old / "encoding").symlink_to(mine)
    convert(source, old, layers=1, force=True)
    assert raw.files_of(mine).keys() == ({"notes.txt", "old.py"} if linked else {"notes.txt", "old.py.old", "new.py"})
    assert (old / "encoding" / "new.py").read_text() == "new.py"


@pytest.mark.parametrize("step", ["contents_of", "_write"])
def test_files_that_appear_during_a_run_are_not_overwritten(tmp_path, monkeypatch, step):
    original, mine = getattr(conversion, step), tmp_path / "README.md"
    with monkeypatch.context() as patch:
        patch.setattr(conversion, step, lambda *arguments: mine.write_text("mine") and original(*arguments))
        assert "holds README.md" in failure(V32, tmp_path, "--layers", 1)
    assert "holds README.md" in failure(V32, tmp_path, "--layers", 1, "--force")
    assert mine.read_text() == "mine"
    mine.unlink()
    raw.assert_same_bits(restored(convert(V32, tmp_path, layers=1)), first_layer("v32-fp8"))


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_small_files_that_were_never_fetched(tmp_path, name):
    file = raw.write(tmp_path / "source", "v32-fp8") / name
    file.symlink_to("../blobs/gone")
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        LLM(file.parent)
    file.unlink()
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{name} is a Git LFS pointer" in failure(file.parent, tmp_path / "out")


def test_space_is_checked_first(old, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    assert "its disk has 0.0005 GB free" in failure(V32, tmp_path / "out")
    assert "the old checkpoint is kept" in failure(V32, old, "--force")
    assert not (tmp_path / "out").exists() and raw.files_of(old) == raw.files_of(FROZEN)


def test_a_killed_run_cannot_be_loaded_and_resumes(tmp_path, monkeypatch):
    source, out = raw.write(tmp_path / "source", "v32-fp8"), tmp_path / "out"
    code = """if True:
        import os, signal, sys
        from checkpoints_convert import __main__, converted
        write = converted.Array.write
        def dying(array, *piece):
            os.kill(os.getpid(), signal.SIGKILL) if "layers.1.mlp" in array.name else write(array, *piece)
        converted.Array.write = dying
        __main__.main(sys.argv[1:])
    """
    run = subprocess.run([sys.executable, "-c", code, source, out], cwd=FIXTURES.parents[1], capture_output=True)
    assert run.returncode == -signal.SIGKILL, run.stderr
    with pytest.raises(ValueError, match="out is an unfinished conversion"):
        LLM(out)
    assert "unfinished conversion of other files, or with other options" in failure(source, out, "--layers", 1)

    write, written = converted.Array.write, set()
    monkeypatch.setattr(converted.Array, "write", lambda array, *piece: written.add(array.name) or write(array, *piece))
    convert(source, out)
    assert "model.norm.weight" in written and "lm_head.weight" not in written
    raw.assert_same_bits(restored(out), raw.read("v32-fp8"))
    assert (out / "config.json").read_text() == json.dumps(raw_config("v32-fp8"))


@pytest.mark.parametrize("step", ["write", "config.json", "weights", "dsa_jax.json"])
def test_a_forced_run_that_stops_leaves_the_old_checkpoint_or_a_whole_new_one(old, monkeypatch, step):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        rename = Path.rename
        patch.setattr(Path, "rename", lambda path, to: stop() if to == old / step else rename(path, to))
        if step == "write":
            patch.setattr(converted.Array, "write", stop)
        convert(V32, old, layers=1, force=True)
    if step == "write":
        raw.assert_same_bits(restored(old), first_layer("v4-fp4"))
        assert converted.read_manifest(old) == converted.read_manifest(FROZEN)
    else:
        with pytest.raises(ValueError, match="is an unfinished conversion"):
            LLM(old)
        monkeypatch.setattr(converted.Array, "write", lambda *_: pytest.fail("finished work was lost"))
    raw.assert_same_bits(restored(convert(V32, old, layers=1, force=True)), first_layer("v32-fp8"))


def test_a_source_that_changed_is_not_resumed(tmp_path, monkeypatch):
    source, out = raw.write(tmp_path / "source", "v32-fp8"), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "publish", lambda *_: None)
        convert(source, out, layers=1)
    twin = raw.write(tmp_path / "twin", "v32-fp8", changed := {"model.norm.weight": np.ones(160, "f4")})
    os.utime(twin / "model.safetensors", ns=(0, (source / "model.safetensors").stat().st_mtime_ns))
    assert "discard it with --force" in failure(twin, out, "--layers", 1)
    raw.write(source, "v32-fp8", changed)
    assert "discard it with --force" in failure(source, out, "--layers", 1)
    raw.assert_same_bits(restored(convert(source, out, layers=1, force=True)), first_layer("v32-fp8") | changed)


def test_two_runs_cannot_share_a_destination(tmp_path):
    with Destination(tmp_path).claimed("a plan", force=False):
        assert "another run is writing" in failure(V32, tmp_path, "--force")
