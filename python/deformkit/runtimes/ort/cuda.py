"""onnxruntime's CUDA provider: whether it works here, and sessions on it."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from deformkit.core.errors import DeformkitError, MachineError
from deformkit.graph.dependence import Dependence
from deformkit.graph.editing import fix_names
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import SHAPE_READERS, node_label
from deformkit.operators import DOMAIN
from deformkit.runtimes.ort.channels_last import can_be_channels_last, make_channels_last
from deformkit.runtimes.ort.epilogues import fuse_epilogues
from deformkit.runtimes.ort.packages import REINSTALL, require_one_package
from deformkit.runtimes.ort.session import CPU_PROVIDER, Session, quiet_options
from deformkit.runtimes.ort.tensor_cores import shield_from_tf32

CUDA_PROVIDER = "CUDAExecutionProvider"
_INSTALL_LIBRARIES = "Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
_NODES_NAMED = 5
# Calls cuDNN, which onnxruntime loads only when a node needs it, and one of deformkit's kernels.
_TRIAL = f"""
<ir_version: 10, opset_import: ["" : 20, "{DOMAIN}" : 1]>
trial (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) <float[1, 1, 1, 1] two = {{2}}, int32[1, 1] shift = {{0}}> {{
    doubled = Conv(x, two)
    y = {DOMAIN}.TINShift(doubled, shift)
}}"""


@cache
def require_cuda(gpu_index: int | None) -> tuple[int, str]:
    """The index and the name of the GPU, once a small model has run on it. Otherwise a MachineError with the cure."""
    from deformkit.runtimes.cuda.driver import Gpu

    gpu = Gpu(gpu_index)
    if CUDA_PROVIDER not in ort.get_available_providers():
        require_one_package()
        raise MachineError(f"The installed onnxruntime runs only on the CPU. {REINSTALL}")
    with redirect_stdout(io.StringIO()) as complaints:
        ort.preload_dlls()
    if missing := [line for line in complaints.getvalue().splitlines() if line.startswith("Failed to load")]:
        raise MachineError(f"onnxruntime lacks CUDA's libraries ({missing[0]}). {_INSTALL_LIBRARIES}")
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
    try:
        trial = validated(Path("a trial model"), ir.from_proto(onnx.parser.parse_model(_TRIAL)))
        (y,) = CudaSession(trial, None, {"device_id": gpu.index}).run(None, {"x": x})
    except Exception as error:  # onnxruntime's share no base class
        remedy = f". {_INSTALL_LIBRARIES}" if "cudnn" in str(error).lower() else ""
        raise MachineError(f"onnxruntime can't use {gpu}: {error}{remedy}") from None
    if not np.array_equal(y, 2 * x):
        raise MachineError(f"onnxruntime gave a wrong result on {gpu}. {REINSTALL}")
    return gpu.index, str(gpu)


def usable_gpu(gpu_index: int | None) -> tuple[tuple[int, str] | None, list[str]]:
    """As `require_cuda`, or None with the reason why a GPU that is there can't be used."""
    try:
        from deformkit.runtimes.cuda.driver import Gpu

        Gpu(gpu_index)
    except MachineError:
        return None, []
    try:
        return require_cuda(gpu_index), []
    except DeformkitError as error:
        return None, [f"the GPU is not used. {error}"]


class CudaSession(Session):
    """A session on the CUDA provider, with TF32 off and convolutions channels last unless `settings` says otherwise.

    `settings` are the provider's options. `later` are the providers of the nodes that it lacks.
    """

    def __init__(
        self,
        source: ModelFile,
        options: ort.SessionOptions | None,
        settings: Mapping[str, Any],
        later: Sequence[Any] = (),
    ) -> None:
        source, options = source.copy(), options or quiet_options()
        fix_names(source.model)
        self._float_nodes = _float_nodes(source)
        has_tensor_cores = _is_on(settings.get("use_tf32")) or shield_from_tf32(source.model)
        is_last = has_tensor_cores and can_be_channels_last(source.model)  # it is the tensor cores' layout
        settings = {"prefer_nhwc": int(is_last), **settings, "use_tf32": int(has_tensor_cores)}
        if _is_on(settings["prefer_nhwc"]):
            fuse_epilogues(source.model)
            make_channels_last(source)
        fix_names(source.model)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        super().__init__(source, options, [(CUDA_PROVIDER, settings), *later])
        if CUDA_PROVIDER not in self.get_providers():
            raise MachineError(f"onnxruntime could not load its CUDA provider. {_INSTALL_LIBRARIES}")

    @property
    def nodes_on_cpu(self) -> list[str]:
        """Those that work on the model's data. onnxruntime keeps arithmetic on shapes there on purpose."""
        parts = (part for part in self.get_provider_graph_assignment_info() if part.ep_name == CPU_PROVIDER)
        names = {node.name for part in parts for node in part.get_nodes()}
        return [label for name, label in self._float_nodes.items() if name in names]

    @property
    def warnings(self) -> list[str]:
        if not (nodes := self.nodes_on_cpu):
            return []
        others = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
        return [
            f"onnxruntime has no CUDA kernel for {', '.join(nodes[:_NODES_NAMED])}{others} in these types or this "
            "opset, and copies their tensors to the CPU at each run"
        ]


def _is_on(option: Any) -> bool:
    return str(option).lower() in ("1", "true")


def _float_nodes(source: ModelFile) -> dict[str, str]:
    """By name, the label of each node that reads floats which are computed from the inputs' contents."""
    activations = Dependence(source.model.graph).activations
    floats = {value for value in activations if value.dtype is None or value.dtype.is_floating_point()}
    readers = (node for node in source.model.graph.all_nodes() if node.op_type not in SHAPE_READERS)
    return {str(node.name): node_label(node) for node in readers if floats.intersection(node.inputs)}
