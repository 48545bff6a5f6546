"""An onnxruntime session in which deformkit's kernels take the place of its nodes' function bodies."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from deformkit.core import native_libraries
from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import require_multiples
from deformkit.graph.model_file import REPLACE_UNKNOWN, ModelFile
from deformkit.graph.profiles import noted_multiples
from deformkit.graph.queries import values
from deformkit.runtimes.user_libraries import custom_op_libraries

CPU_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4
_NATIVE_PREFIX = "deformkit: "  # starts the messages of libdeformkit_ort.so
_REMEDIES = {
    "is not a registered function/op": REPLACE_UNKNOWN,
    "No Op registered": REPLACE_UNKNOWN,
    "Failed to allocate memory": "Give a smaller --shape",
}
_GPU_FAILURES = ("CUDA failed", "CUDA failure", "CUDA error", "CUBLAS failure")
_registered: WeakSet[ort.SessionOptions] = WeakSet()


@contextmanager
def translated_errors(model: object) -> Iterator[None]:
    """Turn onnxruntime's exceptions, which share no base class, into deformkit's."""
    try:
        yield
    except Exception as error:
        # An I/O binding and a provider that fails to start raise a plain RuntimeError.
        if type(error).__module__ != ort_errors.__name__ and type(error) is not RuntimeError:
            raise
        if isinstance(error, ort_errors.NotImplemented) or any(sign in str(error) for sign in _GPU_FAILURES):
            raise MachineError(f"onnxruntime can't run {model} on this machine: {error}") from None
        remedies = (f". {remedy}" for symptom, remedy in _REMEDIES.items() if symptom in str(error))
        raise InputError(f"onnxruntime refused {model}: {error}{next(remedies, '')}") from None


def quiet_options() -> ort.SessionOptions:
    """Session options that leave errors to the exceptions that carry them."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def trial_options() -> ort.SessionOptions:
    """For a session that runs a few times, in turn with numpy and with other sessions."""
    options = quiet_options()
    options.enable_cpu_mem_arena = False  # it would keep each session's largest run
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def prepare_for(source: ModelFile, options: ort.SessionOptions, *libraries: Path) -> None:
    """Tell a session where the model's weights are, and give it these libraries of operators and the user's."""
    if options not in _registered:  # a second registration is an error
        for library in dict.fromkeys([*map(Path.resolve, libraries), *custom_op_libraries.get()]):
            options.register_custom_ops_library(os.fsencode(library))
        _registered.add(options)
    # As bytes: the interpreter inside Triton takes file names for ASCII, whatever the locale.
    folder = os.fsencode(source.weights_folder)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)


def _raising_refusals(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (ort_errors.InvalidArgument, RuntimeError) as error:  # the second comes from an I/O binding
            _, found, reason = str(error).partition(f"Status Message: {_NATIVE_PREFIX}")
            if found:
                raise (MachineError if any(sign in reason for sign in _GPU_FAILURES) else InputError)(reason) from None
            raise

    return run


class Session(ort.InferenceSession):
    """It never moves to the CPU after a provider's failure, as onnxruntime's own sessions do."""

    def __init__(
        self, source: ModelFile, options: ort.SessionOptions | None = None, providers: Sequence[Any] | None = None
    ) -> None:
        options, self._multiples = options or quiet_options(), noted_multiples(source)
        with translated_errors(source.path):
            prepare_for(source, options, native_libraries.ONNXRUNTIME.require())
            model = source.serialize(function_bodies=False)
            providers = providers or [CPU_PROVIDER]
            # On the CPU, onnxruntime 1.32 crashes in this fusion on some fp16 models, such as ALIKED.
            has_fp16 = any(value.dtype == ir.DataType.FLOAT16 for value in values(source.model))
            disabled = ["MatmulTransposeFusion"] * (has_fp16 and providers[0] == CPU_PROVIDER)
            super().__init__(model, options, providers, enable_fallback=False, disabled_optimizers=disabled)

    def _require_multiples(self, feed: Mapping[str, Any]) -> None:
        limited = {name: feed[name] for name in self._multiples if name in feed}
        shapes = {name: x.shape() if isinstance(x, ort.OrtValue) else np.shape(x) for name, x in limited.items()}
        require_multiples(shapes, self._multiples)

    @_raising_refusals
    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        self._require_multiples(input_feed)
        return super().run(output_names, input_feed, run_options)

    @_raising_refusals
    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        self._require_multiples(input_dict_ort_values)
        return super().run_with_ort_values(output_names, input_dict_ort_values, run_options)

    run_with_iobinding = _raising_refusals(ort.InferenceSession.run_with_iobinding)
