"""Writes a Hugging Face folder. It grows in a subfolder, and config.json, without which nothing loads, comes last."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from checkpoints_convert import converted, shards
from checkpoints_convert.destination import HARMLESS, checkpoint_paths, local_folder, locked, remove, set_aside
from checkpoints_convert.files import CONFIG, check_space
from checkpoints_convert.shard_writer import write_file, write_shards
from checkpoints_convert.tensors import Tensor, progress_bar

STAGING = ".unfinished-save"
LOCK = "lock"
PUBLISHING = ".publishing"  # Beside the staging folder, while the files there are a mixture of old and new.
# In the staging folder. With the first, its files are whole and checked; with the second, the old ones have gone too.
READY, CLEARED = "ready", "cleared"


class Export:
    def __init__(self, folder: str | os.PathLike, force: bool) -> None:
        """`force` allows replacing a Hugging Face checkpoint. Nothing allows overwriting anything else."""
        self.folder = local_folder(folder)
        self.force = force
        self._staging = self.folder / STAGING

    @property
    def whole(self) -> bool:
        return (self.folder / CONFIG).exists() and any(self.folder.glob("*.safetensors"))

    def check(self) -> None:
        folder = self.folder
        if folder.exists(follow_symlinks=False) and not folder.is_dir():
            raise ValueError(f"{folder} exists and is not a folder; choose another")
        others = set(os.listdir(folder)) - {STAGING, *HARMLESS} if folder.exists() else set()
        if not others:
            return
        if converted.is_ours(folder) or not (self.whole or PUBLISHING in others):
            raise ValueError(
                f"{folder} exists, holds {min(others)} and is not a Hugging Face checkpoint, "
                "so not even force overwrites it; choose an empty or new folder"
            )
        if not self.force:
            raise ValueError(f"{folder} exists already; use force=True, or --force, to replace it")

    def finish_stopped_run(self) -> None:
        """If one was killed while it moved its files in."""
        if (self._staging / READY).exists():
            with self._claimed():
                pass

    def write(
        self,
        tensors: Sequence[Tensor],
        small_files: Mapping[str, bytes],
        progress: bool = True,
        verify: Callable[[Path], None] | None = None,
    ) -> None:
        """`verify` is given the new files before they replace anything."""
        self.check()
        size = sum(tensor.nbytes for tensor in tensors) + sum(map(len, small_files.values()))
        kept = "the old checkpoint is kept until the new one is whole, so remove it first, or " if self.whole else ""
        with self._claimed():
            check_space((self.folder, size + size // 100), advice=f"{kept}free some space, or choose another disk")
            with progress_bar(tensors, "Writing", progress) as bar:
                write_shards(tensors, self._staging, bar.update)
            for name, content in small_files.items():
                write_file(self._staging / name, content)
            if verify:
                verify(self._staging)
            self._publish()

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        with locked(self._staging / LOCK, self.folder):
            self._move_in()  # What a killed run had ready may be the only weights.
            self._empty_staging()
            try:
                yield
            except BaseException:
                if not (self._staging / READY).exists():
                    self._empty_staging()
                raise
        remove(self._staging)  # Only now, since NFS cannot remove a folder with an open file.

    def _empty_staging(self) -> None:
        for path in self._staging.iterdir():
            if path.name != LOCK:
                remove(path)

    def _publish(self) -> None:
        self.check()  # Again, since writing may have taken hours.
        (self.folder / PUBLISHING).touch()
        try:
            (self._staging / READY).touch()
            self._move_in()
        except KeyboardInterrupt:  # The old checkpoint may have gone, and only renaming is left.
            self._move_in()
            raise

    def _move_in(self) -> None:
        """It goes on from wherever it was stopped."""
        folder = self.folder
        if not (self._staging / READY).exists():
            return
        if not (self._staging / CLEARED).exists():
            self._clear()
            (self._staging / CLEARED).touch()
        new = [*_weight_files(self._staging), *_small_paths(self._staging)]
        for path in sorted(new, key=lambda path: path.name == CONFIG):
            place = folder / path.relative_to(self._staging)
            place.parent.mkdir(exist_ok=True)
            path.rename(place)
        remove(folder / PUBLISHING)
        remove(self._staging / READY)

    def _clear(self) -> None:
        folder = self.folder
        remove(folder / CONFIG)
        for path in _weight_files(folder):
            remove(path)

        def in_the_way() -> list[Path]:
            """A loader would take, say, model-ema.safetensors for a shard."""
            strays = [file for file in folder.glob("*.safetensors") if shards.is_standard(file.name)]
            return [*strays, *_small_paths(folder)]

        set_aside(in_the_way(), folder, self._staging)
        for path in in_the_way():
            remove(path)


def check_finished(folder: Path) -> None:
    if (folder / PUBLISHING).exists() and not (folder / CONFIG).exists():
        raise ValueError(f"{folder} was stopped in the middle of a save; move the files in {STAGING} up, or save again")


def _small_paths(folder: Path) -> list[Path]:
    return [path for path in checkpoint_paths(folder) if path != folder / converted.WEIGHTS]


def _weight_files(folder: Path) -> list[Path]:
    """Those of the checkpoint in `folder`, and not, say, an adapter that lies beside them."""
    listed = {*shards.read_index(folder).values(), shards.SINGLE}
    files = [
        file for file in folder.glob("*.safetensors") if file.name in listed or shards.NUMBERED.fullmatch(file.name)
    ]
    return [*files, *(file for name in shards.INDEXES for file in folder.glob(name))]
