"""The folder that a conversion fills. The new checkpoint grows in a subfolder, and moves up only when it is whole."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO

from checkpoints_convert.converted import MANIFEST, UNFINISHED, WEIGHTS, check_path, read_manifest
from checkpoints_convert.files import CONFIG, companions
from checkpoints_convert.shard_writer import write_file

logger = logging.getLogger(__name__)

PLAN = "plan"  # Identifies the source and the options of an unfinished conversion.
PUBLISHING = "publishing"  # While it is there, files beside the staging folder are a conversion's, manifest or not.
# What `force` discards.
REPLACED = {WEIGHTS, CONFIG, "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
REPLACED |= {"special_tokens_map.json", "added_tokens.json"}
HARMLESS = "lost+found", ".DS_Store"  # A folder with only these counts as empty.


def local_folder(dst: object) -> Path:
    if not isinstance(dst, str | os.PathLike) or dst == "" or "://" in str(dst):
        raise ValueError(f"the destination must be a local folder, not {dst!r}")
    folder = Path(dst).expanduser()
    return folder.resolve() if ".." in folder.parts else folder  # `absent/../taken` would look new until it is made.


def check_apart(folder: Path, source: Path, files: Iterable[Path] = ()) -> None:
    """`files` are the source's, which may be links."""
    ours, theirs = folder.resolve(), source.resolve()
    if ours.is_relative_to(theirs) or any(path.resolve().is_relative_to(ours) for path in (source, *files)):
        raise ValueError(f"{folder} overlaps the source {source}, which is never written to; choose another")


@contextmanager
def locked(path: Path, folder: Path) -> Iterator[IO[str]]:
    """Opens a file in the staging folder of `folder`, which no other run can then take."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {folder}") from None
        yield file


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staging = self.folder / UNFINISHED
        check_path(self.folder)

    @property
    def whole(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def check_ours(self, replace: bool) -> None:
        """`replace` allows a whole converted checkpoint. Nothing allows overwriting anything else."""
        if self.whole:
            read_manifest(self.folder)
            if not replace:
                raise ValueError(f"{self.folder} exists already; use --force to replace it, or --verify to check it")
        elif self.folder.exists(follow_symlinks=False) and not self.folder.is_dir():
            raise ValueError(f"{self.folder} exists and is not a folder; choose another")
        elif self.folder.exists() and not (self.staging / PUBLISHING).exists():
            if (self.staging / PLAN).exists():  # Files that came since it began matter only if they are in the way.
                others = {path.relative_to(self.folder).as_posix() for path in checkpoint_paths(self.folder)}
            else:
                others = set(os.listdir(self.folder)) - {UNFINISHED, *HARMLESS}
            if others:
                raise ValueError(
                    f"{self.folder} exists, holds {min(others)} and is not a converted checkpoint, "
                    "so not even --force overwrites it; move that away, or choose an empty or new folder"
                )

    def staged_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.staging.rglob("*") if file.is_file())

    @contextmanager
    def claimed(self, plan: str, force: bool) -> Iterator[None]:
        """Hold the staging folder against other runs. What an earlier run with the same `plan` wrote is kept."""
        self.check_ours(force)  # Again, since fetching the source may have taken hours.
        with locked(self.staging / PLAN, self.folder) as file:
            file.seek(0)
            if (earlier := file.read()) not in ("", plan) and not force:
                raise ValueError(
                    f"{self.folder} holds an unfinished conversion of other files, or with other options; "
                    "repeat that command to finish it, or discard it with --force"
                )
            self._undo_publishing()
            if earlier != plan:
                remove(self.staging / WEIGHTS)
                file.truncate(0)
                file.write(plan)
                file.flush()
            for path in self.staging.iterdir():
                if path.name not in (PLAN, WEIGHTS):
                    remove(path)
            for path in self.staging.glob(f"{WEIGHTS}/*/*.__lock"):  # Chunks that were being written.
                path.unlink()
            (self.staging / WEIGHTS).mkdir(exist_ok=True)
            yield
        if (self.staging / PUBLISHING).exists():  # Only now, since NFS cannot remove a folder with an open file.
            remove(self.staging)

    def stage(self, name: str, content: bytes) -> None:
        write_file(self.staging / name, content)

    def publish(self, force: bool) -> None:
        """The folder has no manifest while it is changed, so it cannot be loaded as a mixture of old and new."""
        self.check_ours(force)
        self.stage(PUBLISHING, b"")
        set_aside(checkpoint_paths(self.folder), self.folder, self.staging)
        remove(self.folder / MANIFEST)
        self._clear()
        for path in *checkpoint_paths(self.staging), self.staging / MANIFEST:
            place = self.folder / path.relative_to(self.staging)
            place.parent.mkdir(exist_ok=True)
            path.rename(place)

    def _undo_publishing(self) -> None:
        """After a run that was killed in `publish`, weights with no manifest are the old ones or the only new ones."""
        if not self.whole and (self.staging / PUBLISHING).exists():
            if (self.folder / WEIGHTS).exists() and not (self.staging / WEIGHTS).exists():
                (self.folder / WEIGHTS).rename(self.staging / WEIGHTS)
            self._clear()

    def _clear(self) -> None:
        for path in checkpoint_paths(self.folder):
            remove(path)


def checkpoint_paths(folder: Path) -> list[Path]:
    """What is there under a checkpoint's names. A linked subfolder stands for its files, which are someone else's."""
    files = {file.parent if file.parent != folder and file.parent.is_symlink() else file for file in companions(folder)}
    return [path for path in (*sorted(files), folder / WEIGHTS) if path.exists(follow_symlinks=False)]


def set_aside(paths: Iterable[Path], folder: Path, staging: Path) -> None:
    """Notes, templates and encoders may be the user's own work, and nothing tells those from a source's."""
    for path in paths:
        name = path.relative_to(folder).as_posix()
        if name in REPLACED or path.is_symlink() or _same_bytes(path, staging / name):
            continue
        names = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
        kept = path.rename(next(free for free in names if not free.exists(follow_symlinks=False)))
        logger.warning("%s is not the new checkpoint's, and is kept as %s", path, kept.name)


def _same_bytes(old: Path, new: Path) -> bool:
    return old.is_file() and new.is_file() and old.read_bytes() == new.read_bytes()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
