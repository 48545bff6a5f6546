"""Run deformkit's CPU kernels inside onnxruntime: from libdeformkit_ort.so, or else as Python custom ops.

The Python ops of onnxruntime-extensions have a fixed input count, take no 16-bit floats and no list attributes, and
abort the process on an exception. So each node is replaced, in memory, by a call that has none of these needs.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from deformkit import callback_errors, native_libraries
from deformkit.errors import InputError, MachineError
from deformkit.files import PathLike
from deformkit.kernel import BoundKernel, Constants, Kernel, TensorSpec
from deformkit.model_file import REPLACE_UNKNOWN, CustomNode, ModelFile, load_model
from deformkit.operators import OPERATORS
from deformkit.ort_extensions import LIBRARY_PATH, PyCustomOpDef, onnx_op
from deformkit.shapes import known_profiles

Observer = Callable[[CustomNode, list[np.ndarray], np.ndarray], None]
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_CALL_DOMAIN = "ai.deformkit.python"
_FATAL_ONLY = 4
_SLICE_OPSET = 10  # the first in which a Slice's end is an input
_KEPT_BYTES = 1 << 19  # a smaller constant is copied in less time than its gate takes
_SPINNING = "session.intra_op.allow_spinning"
_NATIVE_PREFIX = "deformkit: "  # starts the messages of libdeformkit_ort.so
_REMEDIES = {
    "is not a registered function/op": REPLACE_UNKNOWN,
    "No Op registered": REPLACE_UNKNOWN,
    "Failed to allocate memory": "Give a smaller --shape",
}


def specs_of(arrays: Sequence[np.ndarray]) -> list[TensorSpec]:
    return [TensorSpec(ir.DataType.from_numpy(array.dtype), array.shape) for array in arrays]


@lru_cache(256)
def _bound(kernel: Kernel, *layouts: tuple[np.dtype, tuple[int, ...]]) -> BoundKernel:
    return kernel.bind([TensorSpec(ir.DataType.from_numpy(dtype), shape) for dtype, shape in layouts])


def run_kernel(
    kernel: Kernel, inputs: Sequence[np.ndarray], threads: int, constants: Constants | None = None
) -> np.ndarray:
    """Run a CPU kernel on row-major arrays."""
    bound = _bound(kernel, *[(array.dtype, array.shape) for array in inputs])
    output = np.empty(bound.output.shape, inputs[0].dtype)
    bound.run_cpu([array.ctypes.data for array in inputs], output.ctypes.data, threads, constants)
    return output


@dataclass
class _Call:
    node: CustomNode
    threads: int
    observer: Observer | None
    constants: Constants
    large_constants: list[int]  # positions of those that are not worth copying at each run
    kept: dict[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._dtypes = list(enumerate(dtype.numpy() for dtype in self.node.dtypes))

    def run(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        kept = self.kept
        inputs = [kept[i] if i in kept else arrays[i].astype(dtype, copy=False) for i, dtype in self._dtypes]
        if not kept:
            self.kept = {position: inputs[position] for position in self.large_constants}
        try:
            output = run_kernel(self.node.kernel, inputs, self.threads, self.constants)
        except InputError as error:
            raise InputError(f"Node {self.node.label}: {error}") from None
        if self.observer:
            self.observer(self.node, inputs, output)
        return output.astype(np.float32, copy=False)


class _Unlisted:
    """Spares an output the `.flatten().tolist()` of onnxruntime-extensions, whose C++ side takes an array as well."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape = array, array.shape

    def flatten(self) -> "_Unlisted":
        return self

    def tolist(self) -> np.ndarray:
        return self.array


_calls: WeakValueDictionary[int, _Call] = WeakValueDictionary()  # each lives as long as its session
_call_ids = count()
_libraries: WeakKeyDictionary[ort.SessionOptions, set[str]] = WeakKeyDictionary()


def _dispatch(*arrays: np.ndarray, call: int) -> tuple[_Unlisted, np.ndarray]:
    """Return the output and its shape, for a Reshape. On failure they disagree, so that onnxruntime stops the run."""
    try:
        output = _calls[call].run(arrays)
    except BaseException as error:
        callback_errors.report(error)
        return _Unlisted(np.empty(0, np.float32)), np.ones(1, np.int64)
    return _Unlisted(output), np.array(output.shape, np.int64)


for _count in range(1, max(len(operator.inputs) for operator in OPERATORS.values()) + 1):
    onnx_op(
        op_type=f"{_CALL_DOMAIN}::Call{_count}",
        inputs=[PyCustomOpDef.undefined] * _count,
        outputs=[PyCustomOpDef.dt_float, PyCustomOpDef.dt_int64],
        attrs={"call": PyCustomOpDef.dt_int64},
    )(_dispatch)


_OPEN, _CLOSED = (_Unlisted(np.array([end], np.int64)) for end in (2**60, 0))


@onnx_op(
    op_type=f"{_CALL_DOMAIN}::Gate",
    inputs=[PyCustomOpDef.dt_int64],
    outputs=[PyCustomOpDef.dt_int64],
    attrs={"call": PyCustomOpDef.dt_int64},
)
def _gate(_: np.ndarray, call: int) -> _Unlisted:
    """The end of the Slice that a call's large constants pass through, which closes once they have arrived.

    To read them from the file would miss the initializers that session options replace.
    """
    return _CLOSED if _calls[call].kept else _OPEN


def _call_for(node: CustomNode, model: ir.Model, threads: int, observer: Observer | None) -> _Call:
    # A run may feed an initializer that is also an input.
    fixed = {i: value for i, value in enumerate(node.node.inputs) if value is not None and not value.is_graph_input()}
    tensors = {i: ir.convenience.get_const_tensor(value) for i, value in fixed.items()}
    sizes = {i: tensor.nbytes for i, tensor in tensors.items() if tensor is not None}
    can_slice = model.opset_imports.get("", 0) >= _SLICE_OPSET
    large = [i for i, size in sizes.items() if can_slice and size >= _KEPT_BYTES]
    return _Call(node, threads, observer, Constants(sizes), large)


def _replace_with_call(call: _Call) -> None:
    node, tape, number = call.node.node, ir.tape.Tape(), next(_call_ids)
    _calls[number] = call
    inputs = [
        tape.op("Cast", [value], {"to": ir.DataType.FLOAT}) if dtype in HALF_TYPES else value
        for value, dtype in zip(node.inputs, call.node.dtypes, strict=True)
    ]
    if call.large_constants:
        start = tape.op("Constant", [], {"value": ir.tensor(np.zeros(1, np.int64))})
        end = tape.op("Gate", [start], {"call": number}, domain=_CALL_DOMAIN)
        for position in call.large_constants:
            inputs[position] = tape.op("Slice", [inputs[position], start, end])
    results = tape.op_multi_out(f"Call{len(inputs)}", inputs, {"call": number}, num_outputs=2, domain=_CALL_DOMAIN)
    output = tape.op("Reshape", results)
    if node.outputs[0].dtype in HALF_TYPES:
        output = tape.op("Cast", [output], {"to": node.outputs[0].dtype})
    for step, new_node in enumerate(tape.nodes):
        new_node.name = f"deformkit {call.node.label} {number}.{step}"
        for value in new_node.outputs:
            value.name = f"{new_node.name}.{value.index()}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [output])


@contextmanager
def translated_errors(model: object) -> Iterator[None]:
    """Turn onnxruntime's exceptions, which share no base class, into deformkit's."""
    try:
        yield
    except ort_errors.NotImplemented as error:
        raise MachineError(f"onnxruntime can't run {model} on this machine: {error}") from None
    except Exception as error:
        if type(error).__module__ != ort_errors.__name__:
            raise
        remedies = (f". {remedy}" for symptom, remedy in _REMEDIES.items() if symptom in str(error))
        raise InputError(f"onnxruntime refused {model}: {error}{next(remedies, '')}") from None


def quiet_options() -> ort.SessionOptions:
    """Session options that leave errors to the exceptions that carry them."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def _read_weights_in(folder: Path, options: ort.SessionOptions) -> None:
    # As bytes: the interpreter inside Triton takes file names for ASCII, whatever the locale.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.fsencode(folder))


def read_weights_beside(source: ModelFile, options: ort.SessionOptions) -> None:
    _read_weights_in(source.path.parent.resolve(), options)


def _stop_spinning(options: ort.SessionOptions) -> None:
    """onnxruntime's idle threads would hold the cores that a Python op's own threads need."""
    try:
        options.get_session_config_entry(_SPINNING)
    except RuntimeError:  # the user has not chosen
        options.add_session_config_entry(_SPINNING, "0")


def _prepare(options: ort.SessionOptions, folder: Path, library: str, has_python_ops: bool) -> ort.SessionOptions:
    _read_weights_in(folder, options)
    if has_python_ops:
        _stop_spinning(options)
    if library not in _libraries.setdefault(options, set()):  # a second registration is an error
        options.register_custom_ops_library(os.fsencode(library))
        _libraries[options].add(library)
    return options


@lru_cache(64)  # onnxruntime-extensions leaks a kilobyte each time that it is registered, so sessions share these
def _default_options(folder: Path, library: str, has_python_ops: bool) -> ort.SessionOptions:
    return _prepare(quiet_options(), folder, library, has_python_ops)


def _options_for(source: ModelFile, options: ort.SessionOptions | None, library: str) -> ort.SessionOptions:
    settings = (source.path.parent.resolve(), library, library == LIBRARY_PATH and bool(source.custom_nodes))
    return _default_options(*settings) if options is None else _prepare(options, *settings)


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with callback_errors.Watch():
            return method(*args, **kwargs)

    return run


class KernelSession(ort.InferenceSession):
    """A session that runs deformkit's nodes on its CPU kernels, as Python ops. It rewrites the graph of `source`."""

    def __init__(
        self,
        source: ModelFile,
        options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        observer: Observer | None = None,
    ) -> None:
        options = _options_for(source, options, LIBRARY_PATH)
        threads = options.intra_op_num_threads or len(os.sched_getaffinity(0))
        self._calls = [_call_for(node, source.model, threads, observer) for node in source.custom_nodes]
        for call in self._calls:
            _replace_with_call(call)
        source.model.opset_imports[_CALL_DOMAIN] = 1
        with callback_errors.Watch(), translated_errors(source.path):  # constant folding may run a kernel
            super().__init__(source.serialize(function_bodies=False), options, providers or ["CPUExecutionProvider"])

    run = _watched(ort.InferenceSession.run)
    run_with_ort_values = _watched(ort.InferenceSession.run_with_ort_values)
    run_with_iobinding = _watched(ort.InferenceSession.run_with_iobinding)


def _raising_refusals(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (ort_errors.InvalidArgument, RuntimeError) as error:  # the second comes from an I/O binding
            _, found, reason = str(error).partition(f"Status Message: {_NATIVE_PREFIX}")
            if found:
                raise InputError(reason) from None
            raise

    return run


class NativeSession(ort.InferenceSession):
    """A session that runs deformkit's nodes as the custom ops of libdeformkit_ort.so."""

    def __init__(
        self, source: ModelFile, options: ort.SessionOptions | None = None, providers: Sequence[Any] | None = None
    ) -> None:
        with translated_errors(source.path):
            options = _options_for(source, options, str(native_libraries.ONNXRUNTIME.require()))
            super().__init__(source.serialize(function_bodies=False), options, providers or ["CPUExecutionProvider"])

    run = _raising_refusals(ort.InferenceSession.run)
    run_with_ort_values = _raising_refusals(ort.InferenceSession.run_with_ort_values)
    run_with_iobinding = _raising_refusals(ort.InferenceSession.run_with_iobinding)


def ort_session(
    path: PathLike, options: ort.SessionOptions | None = None, providers: Sequence[Any] | None = None
) -> ort.InferenceSession:
    """Open an ONNX file in onnxruntime, with deformkit's CPU kernels in the place of its nodes' function bodies.

    Other projects' deformable nodes are adopted, as by `convert`. The kernels use `options.intra_op_num_threads`
    threads, or every core. `run` raises InputError if one of them refuses its inputs.
    """
    return open_session(load_model(path), options, providers)


def open_session(
    source: ModelFile, options: ort.SessionOptions | None = None, providers: Sequence[Any] | None = None
) -> ort.InferenceSession:
    """`ort_session` for a loaded model, which is used up."""
    # The passes run models, so they import this module.
    from deformkit.passes.adoption import foreign_nodes
    from deformkit.passes.pipeline import adopted

    # Another provider may have a DeformConv of its own, which deformkit's CPU kernel should not displace.
    if any(providers is None or node.op_type != "DeformConv" for node in foreign_nodes(source.model)):
        source, _ = adopted(source, known_profiles(source, None))
    session = NativeSession if native_libraries.ONNXRUNTIME.in_use() else KernelSession
    return session(source, options, providers)
