"""Finds a checkpoint's folder, on disk or on the Hugging Face hub."""

import os
import re
from pathlib import Path

# Only the repository's top level, and no pickles or code.
SETTINGS = ["config.json", "generation_config.json"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
WEIGHTS = ["*.safetensors", "model.safetensors.index.json"]
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(model: str | os.PathLike, *, weights: bool = True) -> Path:
    """The local folder of `model`, a path or a hub id. Without `weights` the hub's shards are not fetched."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ValueError(f"model must be a folder or a hub id like deepseek-ai/DeepSeek-V3.2, not {model!r}")
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"model {path} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not HUB_ID.fullmatch(model):
        raise ValueError(f"model folder {path} does not exist, and its name is not a hub id (owner/name)")
    return _download(model, SETTINGS + TOKENIZER + (WEIGHTS if weights else []))


def _download(repo: str, patterns: list[str]) -> Path:
    import huggingface_hub  # Slow to import, and most runs never need it.

    try:
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client lets through the errors of whichever HTTP library it uses.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"model {repo} is not a folder, and fetching it from the hub failed: {reason}") from error
