"""An ONNX model as a `Runtime`."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from deformkit.core.files import PathLike
from deformkit.core.shapes import Profile, Shape, require_multiples
from deformkit.graph.model_file import ModelFile, load_model, validated
from deformkit.graph.profiles import noted_multiples, noted_profiles
from deformkit.graph.queries import extents, operator_name
from deformkit.runtimes.base import CPU, CUDA, Arrays, Replay, Runtime, Settings
from deformkit.runtimes.ort.cuda import CudaSession, require_cuda, usable_gpu
from deformkit.runtimes.ort.profiling import profile, profile_on_gpu
from deformkit.runtimes.ort.session import Session, quiet_options, translated_errors

if TYPE_CHECKING:
    from deformkit.runtimes.ort.cuda_graph import BoundSession

_ERRORS_ONLY = 3
_BFLOAT16 = ir.DataType.BFLOAT16


def open_file(path: PathLike, settings: Settings) -> Runtime:
    return OrtRuntime(load_model(path), settings)


class OrtRuntime(Runtime):
    """On a GPU, a model whose input shapes are fixed runs as a CUDA graph if it can be one."""

    source: ModelFile

    def __init__(self, source: ModelFile, settings: Settings) -> None:
        self.source, self.path, self.tf32, self._settings = source, source.path, settings.tf32, settings
        model, nodes = source.model, list(source.model.graph.all_nodes())
        self.inputs, self.outputs = source.inputs, {str(value.name): value for value in model.graph.outputs}
        custom = (operator_name(node) for node in nodes if node.domain or not onnx.defs.has(node.op_type))
        self.custom_nodes = dict(Counter(custom))
        self.description = f"ONNX opset {model.opset_imports.get('')}, {len(nodes)} nodes"
        if model.producer_name:
            self.description += f", from {model.producer_name} {model.producer_version or ''}".rstrip()
        self._warnings: dict[str, None] = {}

    @cached_property
    def profiles(self) -> list[Profile]:  # type: ignore[override]
        return noted_profiles(self.source)

    @cached_property
    def _gpu(self) -> tuple[int, str] | None:
        """Its index and its name."""
        ort.set_default_logger_severity(_ERRORS_ONLY)  # the CUDA provider warns there of what no user can change
        if self._settings.device:
            return require_cuda(self._settings.gpu_index) if self._settings.device == CUDA else None
        gpu, warnings = usable_gpu(self._settings.gpu_index)
        self._warnings |= dict.fromkeys(warnings)
        return gpu

    @property
    def device(self) -> str:
        return CUDA if self._gpu else CPU

    @property
    def name(self) -> str:
        return f"onnxruntime on {self._gpu[1] if self._gpu else 'the CPU'}"

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def output_shapes(self) -> dict[str, Shape | None]:
        # onnxruntime gives a scalar and a tensor of unknown rank the same empty shape.
        inferred = {
            output.name: tuple(extent if isinstance(extent, int) else -1 for extent in output.shape)
            for output in (self._bound.session if self._bound else self._session).get_outputs()
        }
        return {name: inferred[name] or extents(value) for name, value in self.outputs.items()}

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        if self._bound:
            return self._named(self._bound.run(_without_bf16(feed)))
        with translated_errors("these inputs"):
            return self._named(self._session.run(None, _without_bf16(feed)))

    def _named(self, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: array.astype(_BFLOAT16.numpy()) if value.type == ir.TensorType(_BFLOAT16) else array
            for (name, value), array in zip(self.outputs.items(), arrays, strict=True)
        }

    def replay(self, feed: Arrays) -> Replay:
        # Bound inputs do not pass through Session.run, which checks this.
        require_multiples({name: array.shape for name, array in feed.items()}, noted_multiples(self.source))
        feed = _without_bf16(feed)
        if not self._gpu:
            return Replay(partial(self._session.run, None, feed), False, self.run(feed))
        bound = self._bind(self._runnable(feed))
        return Replay(bound.launch, bound.is_cuda_graph, self._named(bound.run(feed)))

    def layer_times(self, feed: Arrays, runs: int) -> dict[str, list[float]]:
        if self._gpu:
            return profile_on_gpu(self._runnable(feed), self._provider_settings, _without_bf16(feed), runs)
        return profile(lambda options: Session(self._runnable(), options), _without_bf16(feed), runs)

    @property
    def _provider_settings(self) -> dict[str, int]:
        assert self._gpu
        return {"device_id": self._gpu[0], "use_tf32": int(self.tf32)}

    def _options(self) -> ort.SessionOptions:
        options = quiet_options()
        options.intra_op_num_threads = self._settings.threads
        return options

    def _on_gpu(self, source: ModelFile, settings: Mapping[str, Any]) -> CudaSession:
        session = CudaSession(source, self._options(), {**self._provider_settings, **settings})
        self._warnings |= dict.fromkeys(session.warnings)
        return session

    @cached_property
    def _session(self) -> Session:
        return self._on_gpu(self._runnable(), {}) if self._gpu else Session(self._runnable(), self._options())

    @cached_property
    def _bound(self) -> "BoundSession | None":
        is_fixed = all(value.shape is not None and value.shape.is_static() for value in self.inputs.values())
        return self._bind(self._runnable()) if is_fixed and self._gpu else None

    def _bind(self, source: ModelFile) -> "BoundSession":
        from deformkit.runtimes.ort.cuda_graph import BoundSession

        return BoundSession(source, self._provider_settings["device_id"], self._on_gpu)

    def _runnable(self, feed: Arrays | None = None) -> ModelFile:
        """The model, at the shapes of `feed` if there is one, so that onnxruntime folds what follows from them."""
        model = self.source.model.clone()
        for value in model.graph.inputs:
            if feed and value.name in feed:
                value.shape = ir.Shape(feed[str(value.name)].shape)
        _pass_bf16_as_fp32(model.graph)
        return validated(self.path, model)


def _without_bf16(feed: Arrays) -> Arrays:
    return {name: a.astype(np.float32) if a.dtype == _BFLOAT16.numpy() else a for name, a in feed.items()}


def _pass_bf16_as_fp32(graph: ir.Graph) -> None:
    """numpy arrays can't carry bf16 into or out of onnxruntime."""
    for index, inner in enumerate(graph.outputs):
        if inner.type == ir.TensorType(_BFLOAT16) and inner.producer():
            graph.outputs[index] = outer = _stand_in(inner)
            graph.append(ir.node("Cast", [inner], {"to": ir.DataType.FLOAT}, outputs=[outer]))
    for index, inner in enumerate(graph.inputs):
        if inner.type == ir.TensorType(_BFLOAT16) and not inner.is_initializer():
            graph.inputs[index] = outer = _stand_in(inner)
            graph.insert_before(graph[0], ir.node("Cast", [outer], {"to": _BFLOAT16}, outputs=[inner]))


def _stand_in(value: ir.Value) -> ir.Value:
    name, value.name = value.name, f"{value.name}.deformkit.bf16"
    return ir.val(name, ir.DataType.FLOAT, value.shape)
