"""Write a model, with its weights beside it if one file can't hold them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from deformkit.core import files
from deformkit.graph.model_file import ModelFile, load_model
from deformkit.graph.weights import tensors

_LARGEST_INLINE_WEIGHTS = 1 << 30  # half of what a protobuf holds, so that there is room for them in fp32


def save(model: ir.Model, path: files.PathLike, external: bool = False) -> None:
    """Write one file, or put the weights in a second one if they are too large for that, or if `external`."""
    with files.replacing(path) as draft:
        if not external and sum(tensor.nbytes for tensor in tensors(model)) <= _LARGEST_INLINE_WEIGHTS:
            ir.save(ir.external_data.load_to_model(model), draft, format="protobuf")
        else:
            ir.save(model, draft, format="protobuf", external_data=files.weights_path(draft).name)


def serializable(source: ModelFile) -> AbstractContextManager[ModelFile]:
    """`source`, or a temporary file of it if the passes have loaded more weights than a protobuf holds."""
    inline = (tensor.nbytes for tensor in tensors(source.model) if not isinstance(tensor, ir.ExternalTensor))
    return temporary_file(source) if sum(inline) > _LARGEST_INLINE_WEIGHTS else nullcontext(source)


@contextmanager
def temporary_file(source: ModelFile) -> Iterator[ModelFile]:
    with TemporaryDirectory(prefix="deformkit-") as folder:
        save(source.model, Path(folder, source.path.name))
        yield load_model(Path(folder, source.path.name))
