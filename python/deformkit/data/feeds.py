"""The inputs of a check: the user's own arrays, and seeded ones for the rest."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike
from deformkit.core.shapes import Profile
from deformkit.data.images import Images, is_image_path, read_batches
from deformkit.graph.memory import HOST_SHARE, host_limit
from deformkit.graph.model_file import ModelFile

_HOW_TO_WRITE = "numpy.savez(path, NAME=array)"
_Source = PathLike | Mapping[str, Any] | Images
Inputs = _Source | Sequence[_Source] | None


def load_feeds(inputs: Inputs, source: ModelFile, profiles: Sequence[Profile]) -> list[dict[str, np.ndarray]]:
    """The user's data in the model's types, as a dict for each run, which may lack some inputs."""
    dtypes = {name: numeric_dtype(value).numpy() for name, value in source.inputs.items()}
    arrays: dict[str, np.ndarray] = {}
    batches: dict[str, list[np.ndarray]] = {}
    for part in _parts(inputs):
        given = [*arrays, *batches]
        if isinstance(part, Images):
            name, found = read_batches(part, source.inputs, profiles[0] if profiles else {})
            batches[name], names = [_convert(name, batch, dtypes[name]) for batch in found], [name]
        else:
            arrays |= (read := read_arrays(part, dtypes))
            names = list(read)
        if twice := set(given).intersection(names):
            raise InputError(f"Input {min(twice)!r} is given twice. Leave it out of one of the --inputs")
    runs = max(map(len, batches.values()), default=int(bool(arrays)))
    return [arrays | {name: found[run % len(found)] for name, found in batches.items()} for run in range(runs)]


def stored_arrays(inputs: Inputs) -> dict[str, np.ndarray]:
    """The arrays among `inputs` in their own types, for a model that has no ONNX graph to give it others."""
    parts = (part for part in _parts(inputs) if isinstance(part, str | os.PathLike | Mapping))
    found = [item for part in parts for item in (part if isinstance(part, Mapping) else _read_npz(part)).items()]
    return {name: _as_array(name, item) for name, item in found}


def input_files(inputs: Inputs) -> set[Path]:
    """Every file that `inputs` names, so that a command can refuse to write over one."""
    named = (part.files if isinstance(part, Images) else [part] for part in _parts(inputs))
    return {Path(path).resolve() for paths in named for path in paths if isinstance(path, str | os.PathLike)}


def _parts(inputs: Inputs) -> list[Any]:
    """Bare image paths become one `Images`."""
    parts: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]
    images, others = list[Any](), list[Any]()
    for part in parts:
        (images if isinstance(part, str | os.PathLike) and is_image_path(part) else others).append(part)
    return [*others, Images(images)] if images else others


def read_arrays(inputs: PathLike | Mapping[str, Any] | None, dtypes: Mapping[str, np.dtype]) -> dict[str, np.ndarray]:
    """The arrays of an .npz file or a dict, each converted to the type that `dtypes` gives its name."""
    if not isinstance(inputs, str | os.PathLike | Mapping | None):
        raise InputError(f"Pass the inputs as an .npz file, or as a dict with keys among {list(dtypes)}")
    arrays = {} if inputs is None else inputs if isinstance(inputs, Mapping) else _read_npz(inputs)
    if unknown := [name for name in arrays if name not in dtypes]:
        raise InputError(
            f"The model has no input {unknown[0]!r}. Its inputs are {list(dtypes)}: "
            f"name each array after one, as in {_HOW_TO_WRITE}"
        )
    return {name: _convert(name, array, np.dtype(dtypes[name])) for name, array in arrays.items()}


def _read_npz(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > host_limit():
                raise InputError(f"{path} unpacks to more than {HOST_SHARE}. Save a smaller batch")
            arrays = {
                member.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(member), allow_pickle=False)
                for member in members
            }
    except InputError:
        raise
    except Exception as error:  # zipfile, its decompressors and numpy's header parser each have kinds of their own
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Can't read {path}: {error.strerror}. Check the path") from None
        cause = "holds pickled objects" if "pickle" in str(error) else "is no .npz file, or is damaged or cut short"
        raise InputError(f"{path} {cause}. It must hold plain arrays, as {_HOW_TO_WRITE} writes them") from None
    if not arrays:
        raise InputError(f"{path} holds no arrays. Write it with {_HOW_TO_WRITE}")
    return arrays


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """As numpy.savez, which takes some names for its own options."""
    with ZipFile(path, "x") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def numeric_dtype(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise InputError(f"{value.name!r} is of type {value.type}, and only tensors of numbers are checked or served")
    return value.type.dtype


def _as_array(name: str, item: Any) -> np.ndarray:
    try:
        return np.asarray(item)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"Input {name!r} must be something that numpy.asarray takes: {error}") from None


@np.errstate(all="ignore")
def _convert(name: str, item: Any, dtype: np.dtype) -> np.ndarray:
    array = _as_array(name, item)
    bfloat16 = ir.DataType.BFLOAT16.numpy()
    if array.dtype == np.dtype("V2"):  # how numpy saves it
        array = array.view(bfloat16)
    if array.dtype in (dtype, bfloat16) or array.dtype.kind in "biuf":
        converted = array.astype(dtype, order="C", copy=False)
        is_exact = dtype.kind in "biu"
        if np.array_equal(converted, array) if is_exact else np.array_equal(np.isinf(converted), np.isinf(array)):
            return converted
    raise InputError(f"Input {name!r} must be {dtype}, which its {array.dtype} values do not fit. Save it as {dtype}")
