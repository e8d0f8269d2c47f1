"""Finds a checkpoint's folder, on disk or on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from checkpoints_convert import converted, names, shards
from checkpoints_convert.files import COMPANIONS, check_fetched, check_space, companions, one_line
from checkpoints_convert.quantisation import SUPPORTED

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(
    model: str | os.PathLike,
    *,
    weights: bool = True,
    layers: int | None = None,
    mtp: int | None = None,
    copy_to: Path | None = None,
) -> Path:
    """The local folder of `model`, a path or a hub id.

    From the hub come the small files and, with `weights`, the shards that the first `layers` need, and those of the
    MTP block that follows `mtp` layers. `copy_to` is a folder that must have room for them too.
    """
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ValueError(f"model must be a folder or a hub id like deepseek-ai/DeepSeek-V3.2, not {model!r}")
    path = Path(os.path.expanduser(model))
    if path.exists():
        _check(path)
        return path
    if not isinstance(model, str) or not HUB_ID.fullmatch(model):
        raise ValueError(f"model folder {path} does not exist, and its name is not a hub id (owner/name)")
    folder = Path(_hub(model, allow_patterns=[*COMPANIONS, shards.INDEX, converted.MANIFEST]))
    _check(folder)
    return _fetch_weights(model, folder, layers, mtp, copy_to) if weights else folder


def _check(path: Path) -> None:
    """Faults that would otherwise be reported as a missing config.json, or taken for an absent file."""
    gguf = path if path.suffix == ".gguf" and path.is_file() else min(path.glob("*.gguf"), default=None)
    if converted.is_ours(path):
        converted.read_manifest(path)
    elif gguf and not any(path.glob("*.safetensors")):
        raise ValueError(f"{gguf} is GGUF, an unsupported quantisation format; in safetensors, {SUPPORTED}")
    elif not path.is_dir():
        raise ValueError(f"model {path} is a file; give the folder that holds config.json")
    for file in companions(path):
        if file.suffix not in ("", ".md"):  # A model runs without its licence and its notes.
            check_fetched(file)


def _fetch_weights(repo: str, folder: Path, layers: int | None, mtp: int | None, copy_to: Path | None) -> Path:
    def fetch(**patterns: list[str]) -> Path:
        # A snapshot's folder is named after its commit, so every file comes from the same one.
        request = {"revision": folder.name, **patterns}
        if files := _sizes(repo, request):
            whole = sum(file.file_size or 0 for file in files)
            new = sum(file.file_size or 0 for file in files if file.will_download)
            if new:
                check_space((folder, new), *([(copy_to, whole)] if copy_to else []))
        return Path(_hub(repo, **request))

    if (folder / converted.MANIFEST).exists():
        return fetch(allow_patterns=[f"{converted.WEIGHTS}/*"])

    def wanted(name: str) -> bool:
        return layers is None or not names.is_past(name, layers) or bool(mtp and names.in_mtp(name, mtp))

    needed = sorted({file for name, file in shards.read_index(folder).items() if wanted(name)})
    if not all((folder / file).exists() for file in needed):
        fetch(allow_patterns=needed)
    if needed and all((folder / file).exists() for file in needed):
        return folder
    return fetch(allow_patterns=["*.safetensors"], ignore_patterns=["*/*"])  # The index is absent or stale.


def _sizes(repo: str, request: dict[str, Any]) -> list[Any]:
    try:
        return _hub(repo, dry_run=True, **request)
    except ValueError:  # With no hub to ask, the download itself takes what is cached, or says what is wrong.
        return []


def _hub(repo: str, **request: Any) -> Any:
    import huggingface_hub  # Slow to import, and most runs never need it.

    try:
        return huggingface_hub.snapshot_download(repo, **request)
    except Exception as error:  # The hub's client lets through the errors of whichever HTTP library it uses.
        reason = one_line(error)
        raise ValueError(f"model {repo} is not a folder, and fetching it from the hub failed: {reason}") from error
