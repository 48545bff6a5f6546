"""TensorRT's tensor formats: which of them a plugin takes, and the strides that each stands for."""

from collections.abc import Sequence
from typing import Any

from deformkit.kernel import Kernel, TensorSpec
from deformkit.runtimes.tensorrt.sdk import ONNX_TYPES, trt

LINEAR = trt.TensorFormat.LINEAR
CHANNELS_LAST = {
    trt.DataType.FLOAT: trt.TensorFormat.HWC,
    trt.DataType.HALF: trt.TensorFormat.HWC8,
    trt.DataType.BF16: trt.TensorFormat.HWC8,
}
_LANES = {trt.TensorFormat.HWC: 1, trt.TensorFormat.HWC8: 8}  # the channel count is padded to a multiple of this


def spec_of(desc: Any, dims: Sequence[int] | None = None) -> TensorSpec:
    """Describe a PluginTensorDesc, at its own shape or at `dims`."""
    shape = tuple(desc.dims if dims is None else dims)
    if desc.format == LINEAR:
        return TensorSpec(ONNX_TYPES[desc.type], shape)
    _, channels, height, width = shape
    pixel = channels + -channels % _LANES[desc.format]
    return TensorSpec(ONNX_TYPES[desc.type], shape, (height * width * pixel, 1, width * pixel, pixel))


def supports(kernel: Kernel, descs: Sequence[Any], position: int, input_count: int) -> bool:
    """Whether the tensor at `position` may have its type and format, given those before it. The output is last."""
    operator, desc, first = kernel.operator, descs[position], descs[0]
    is_output = position == input_count
    value_dtype = ONNX_TYPES.get(first.type, 0)
    dtypes = (value_dtype,) if is_output else operator.inputs[position].dtypes(value_dtype)
    if ONNX_TYPES.get(desc.type) not in dtypes:
        return False
    if desc.format == LINEAR:
        return True
    if not is_output and kernel.attributes.get(f"{operator.inputs[position].name}_channels_last"):
        return False  # its axes are already in that order
    gains = operator.channels_last if is_output else operator.inputs[position].channels_last
    if not gains or desc.format != CHANNELS_LAST.get(desc.type) or len(desc.dims) != 4:
        return False
    channels = desc.dims[1]
    # TensorRT expects zeros in an output's padding lanes, and the kernels do not write them.
    return not is_output or (channels >= 0 and channels % _LANES[desc.format] == 0)
