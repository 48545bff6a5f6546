"""The CUDA driver calls that deformkit makes, with errors as exceptions."""

import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from deformkit.core.errors import InputError, MachineError

try:
    from cuda.bindings import driver as cuda
except ImportError as error:
    raise MachineError(f"Using a GPU needs cuda-bindings ({error}). Run: pip install 'cuda-bindings>=13'") from None

LEGACY_STREAM = 1  # CU_STREAM_LEGACY, where libraries work unless told otherwise


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call the driver, and return its result if it has one."""
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise MachineError(f"The GPU failed: {function.__name__} returned {status.name}")
    return results[0] if results else None


def release_with(owner: object, function: Callable[[Any], Any], handle: Any) -> None:
    # At exit the context may be gone, and the driver frees everything anyway.
    weakref.finalize(owner, function, handle).atexit = False


class Gpu:
    """A device and its context, which is current inside a `with` block.

    The default is the calling thread's current context, as torch or pycuda left it, or else the first device.
    """

    def __init__(self, index: int | None = None) -> None:
        try:
            call(cuda.cuInit, 0)
        except RuntimeError as error:
            reason = error if isinstance(error, MachineError) else "no NVIDIA driver is installed"
            raise MachineError(f"This machine has no usable GPU ({reason})") from None
        self._context = call(cuda.cuCtxGetCurrent)
        if index is not None or not int(self._context):
            count = call(cuda.cuDeviceGetCount)
            if not 0 <= (index or 0) < count:
                raise InputError(f"There is no GPU {index}: this machine has {count}")
            self._context = call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, index or 0))
        with self:
            self._device = call(cuda.cuCtxGetDevice)
        self.index = int(self._device)

    def __enter__(self) -> "Gpu":
        call(cuda.cuCtxPushCurrent, self._context)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        cuda.cuCtxPopCurrent()

    def __str__(self) -> str:
        name = call(cuda.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode()
        attribute = cuda.CUdevice_attribute
        major = call(cuda.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._device)
        minor = call(cuda.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._device)
        return f"{name} (compute capability {major}.{minor})"

    def memory_in_use(self) -> int:
        """In bytes, by all processes."""
        with self:
            _, free, total = cuda.cuMemGetInfo()
        return total - free

    def owns(self, pointer: int) -> bool:
        attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = cuda.cuPointerGetAttribute(attribute, pointer)
        return status == cuda.CUresult.CUDA_SUCCESS and index == self.index


class Stream:
    """A stream of the current context that does not wait for the default stream."""

    def __init__(self) -> None:
        self._stream = call(cuda.cuStreamCreate, int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        release_with(self, cuda.cuStreamDestroy, self._stream)
        self._event = call(cuda.cuEventCreate, int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        release_with(self, cuda.cuEventDestroy, self._event)
        self.handle = int(self._stream)

    def wait_for(self, other: int) -> None:
        call(cuda.cuEventRecord, self._event, other)
        call(cuda.cuStreamWaitEvent, self._stream, self._event, 0)

    def hold_back(self, other: int) -> None:
        """Make what is queued on `other` from now on wait for this stream's work."""
        call(cuda.cuEventRecord, self._event, self._stream)
        call(cuda.cuStreamWaitEvent, other, self._event, 0)

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy bytes between any two addresses, of the host or of the device."""
        if size:
            call(cuda.cuMemcpyAsync, target, source, size, self._stream)

    def fill(self, target: int, byte: int, size: int) -> None:
        if size:
            call(cuda.cuMemsetD8Async, target, byte, size, self._stream)

    def synchronize(self) -> None:
        call(cuda.cuStreamSynchronize, self._stream)


class Graph:
    """The work that `enqueue` puts on a stream, captured and not yet run."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        call(cuda.cuStreamBeginCapture, stream.handle, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue()
        finally:
            status, graph = cuda.cuStreamEndCapture(stream.handle)
            if status == cuda.CUresult.CUDA_SUCCESS:
                release_with(self, cuda.cuGraphDestroy, graph)
        if status != cuda.CUresult.CUDA_SUCCESS:
            raise MachineError(f"The work could not be captured in a CUDA graph: {status.name}")
        self._executable = call(cuda.cuGraphInstantiate, graph, 0)
        release_with(self, cuda.cuGraphExecDestroy, self._executable)

    def launch(self) -> None:
        call(cuda.cuGraphLaunch, self._executable, self._stream.handle)
