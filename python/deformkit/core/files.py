"""Read and write users' files, without ever leaving half of one."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory

from deformkit.core.errors import InputError

PathLike = str | os.PathLike[str]


def read(path: PathLike, size: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path") from None


def require(path: PathLike) -> None:
    if not read(path, 1):
        raise InputError(f"{path} is empty. Copy or make it again")


def make_folder(path: PathLike) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make the folder {path}: {error.strerror}. Name another place") from None


def destination(path: PathLike) -> Path:
    """What writing `path` replaces. If that is a symbolic link, it is the link: others may share the file behind it."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


def weights_path(path: PathLike) -> Path:
    """Where a model that deformkit writes keeps the weights that are too large for its own file."""
    return Path(f"{destination(path)}.data")


def model_paths(path: PathLike) -> set[Path]:
    """The files that a model written to `path` would replace, or hide if a link is in its place."""
    return {Path(os.path.realpath(name)) for name in (path, weights_path(path))}


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Report an OSError in the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        # numpy reports a short write with no number.
        is_full = error.errno in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space there, or name another place" if is_full else "Name another place"
        raise InputError(f"Can't write {path}: {error.strerror or error}. {remedy}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block succeeds, and so do its weights."""
    target = destination(path)
    with writing(path):
        _require_plain(target)
        make_folder(target.parent)
        with TemporaryDirectory(dir=target.parent, prefix=".deformkit-") as folder:
            draft = Path(folder, target.name)
            try:
                yield draft
            except InputError as error:
                error.args = (str(error).replace(str(draft), str(path)),)
                raise
            moves = [(draft, target)]
            for new, old in (moves[0], (weights_path(draft), weights_path(target))):
                with suppress(OSError):  # there is none, or the file system has no modes
                    # A private file stays private. A cache's is read-only, which its replacement need not be.
                    new.chmod(stat.S_IMODE(old.stat().st_mode) | (stat.S_IWUSR if old.is_symlink() else 0))
            if weights_path(draft).exists():
                _require_plain(weights := weights_path(target))
                # The earlier graph leaves first, so that not even a kill leaves it beside the new weights.
                aside = [(old, Path(folder, f"{old.name}.earlier")) for old in (target, weights) if lexists(old)]
                moves = [*aside, (weights_path(draft), weights), *moves]
            move_all(moves)


def move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make every move, in order, or none. Only the last may replace a file."""
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        if moves[-1][0].exists():
            for source, target in reversed(moves):
                if not lexists(source):
                    target.replace(source)
        raise


def _require_plain(path: Path) -> None:
    # /dev/stdout is a link, and leads to a plain file if the shell redirects it.
    if path.parent == Path("/dev") or (path.exists() and not path.is_file()):
        raise InputError(f"Can't write {path}: it is not a plain file. Name a file")
