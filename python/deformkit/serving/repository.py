"""The layout of a model repository, which every later release must open.

    NAME/config.pbtxt               names the one version that it describes
    NAME/configs/before-N.pbtxt     what config.pbtxt was before version N was written
    NAME/N/                         model.onnx with any weights-I.bin, or model.plan; the libraries, or model.py
    NAME/warmup/N-I                 the warm-up data of version N's input I, unless that is zero

No file holds an absolute path, so a repository can be moved.
"""

import fcntl
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from deformkit.core import files, native_libraries
from deformkit.core.errors import InputError
from deformkit.graph.model_file import ModelFile

CONFIG = "config.pbtxt"
ONNX_FILE, ENGINE_FILE, PYTHON_FILE = "model.onnx", "model.plan", "model.py"
PYTHON_MODEL = b'"""Written by deformkit."""\n\nfrom deformkit.serving.backend import TritonPythonModel  # noqa: F401\n'
# Triton puts a model's name in URLs, and unquoted in a shell command.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")

Contents = Mapping[str, Path | bytes]


def model_name(path: files.PathLike, name: str | None) -> str:
    if name is None:
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", Path(path).stem).strip("_.-")[:128] or "model"
    if not _NAME.fullmatch(name):
        raise InputError(
            f"A model's name is up to 128 ASCII letters, digits, '_', '.' and '-', and starts with neither of the "
            f"last two, but got {name!r}"
        )
    return name


def onnx_files(source: ModelFile) -> Contents:
    """The model and its external data, under names of ours: the model's own might be model.py, or not be ASCII."""
    proto = ir.to_proto(source.model)  # the file at its path may be the one that it was converted from
    names: dict[Path, str] = {}
    allowed, folder = source.files, source.weights_folder
    for entry in _locations(proto):
        path = (folder / entry.value).resolve()
        if path not in allowed:
            raise InputError(f"{source.path} keeps a constant in {entry.value!r}. Save that one inside the model")
        entry.value = names.setdefault(path, f"weights-{len(names)}.bin")
    return {ONNX_FILE: proto.SerializeToString(), **{name: path for path, name in names.items()}}


def _locations(message: Message) -> Iterator[onnx.StringStringEntryProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _locations(child)


def add_version(folder: Path, contents: Contents, configure: Callable[[int], tuple[str, Contents]]) -> int:
    """Add a version to a model's folder, whole or not at all, and make it the one that is served.

    `configure` takes the version's number, and returns config.pbtxt and the warm-up files.
    """
    files.make_folder(folder)
    try:
        with files.writing(folder), _locked(folder), TemporaryDirectory(dir=folder, prefix=".deformkit-") as temporary:
            version, draft = _last_version(folder) + 1, Path(temporary)
            config, warm_up = configure(version)
            beside = {f"warmup/{name}": data for name, data in warm_up.items()}
            if (folder / CONFIG).exists():
                beside[f"configs/before-{version}.pbtxt"] = folder / CONFIG
            inside = {f"{version}/{name}": data for name, data in contents.items()}
            _write(draft, inside | beside | {CONFIG: config.encode()})
            for name in beside:
                (folder / name).parent.mkdir(exist_ok=True)
            # Until the last, the earlier version is the one served.
            files.move_all([(draft / name, folder / name) for name in (*beside, str(version), CONFIG)])
    finally:
        with suppress(OSError):
            folder.rmdir()  # an empty folder would be a broken model to Triton
    return version


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _last_version(folder: Path) -> int:
    """The highest number that any file still uses, even if its version was deleted."""
    names = (path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern))
    matches = (re.fullmatch(r"(\d+)|configs/before-(\d+)\.pbtxt|warmup/(\d+)-\d+", name) for name in names)
    return max((int(match[match.lastindex or 0]) for match in matches if match), default=0)


def _write(folder: Path, contents: Contents) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, bytes):
            (folder / name).write_bytes(data)
        else:
            shutil.copyfile(data, folder / name)


def server_command(repository: Path) -> str:
    """The shell command that serves the whole repository, from inside it, where its relative paths hold."""
    command = ["tritonserver", "--model-repository=."]
    # Plugins are server-wide, so one library serves all models. A later one opens an earlier one's engines.
    libraries = repository.glob(f"*/*/{native_libraries.TENSORRT_REGISTER.file_name}")
    if newest := max(libraries, key=lambda path: path.stat().st_mtime_ns, default=None):
        command.append(f"--backend-config=tensorrt,plugins={newest.relative_to(repository)}")
    return f"cd {shlex.quote(str(repository.absolute()))} && {shlex.join(command)}"
