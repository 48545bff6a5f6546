"""Read and write users' files, without ever leaving half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from deformkit.errors import InputError

PathLike = str | os.PathLike[str]


def read(path: PathLike, size: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}") from None


def require(path: PathLike) -> None:
    if not read(path, 1):
        raise InputError(f"{path} is empty")


def make_folder(path: PathLike) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make the folder {path}: {error.strerror}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Can't write {path}: it is not a plain file")
    make_folder(target.parent)
    try:
        with TemporaryDirectory(dir=target.parent, prefix=".deformkit-") as folder:
            draft = Path(folder, target.name)
            yield draft
            draft.replace(target)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}") from None
