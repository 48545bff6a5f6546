"""Build a cut model's pieces with TensorRT, and agree on the tensors' formats with the plugins. It needs no GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from cutting import cut, feature_maps, spec_of
from deformkit.graph.model_file import CustomNode, ModelFile
from deformkit.graph.queries import operands
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.tensorrt.builder import create_network
from deformkit.runtimes.tensorrt.callback_errors import Watch
from deformkit.runtimes.tensorrt.fields import Fields
from deformkit.runtimes.tensorrt.plugin import creator_of
from deformkit.runtimes.tensorrt.plugin_host import LINEAR, describe
from deformkit.runtimes.tensorrt.sdk import LOGGER, NAME, trt
from static_graphs import specialised

HWC8 = trt.TensorFormat.HWC8
_FOLDING_THREADS = 2


class Plan(NamedTuple):
    source: ModelFile  # at static shapes
    steps: list[bytes | CustomNode]  # a serialized engine for each piece
    channels_last: set[str]  # the tensors in HWC8


def tensors_of(custom: CustomNode) -> list[ir.Value]:
    return [*operands(custom.node), *custom.node.outputs]


def descriptions(custom: CustomNode, channels_last: set[str]) -> list[Any]:
    """A DynamicPluginTensorDesc for each input, and for the output."""
    tensors = [describe(spec_of(value)) for value in tensors_of(custom)]
    for tensor, value in zip(tensors, tensors_of(custom), strict=True):
        tensor.desc.format = HWC8 if value.name in channels_last else LINEAR
    return tensors


def build_phase_plugin(custom: CustomNode) -> Any:
    operator = custom.kernel.operator
    fields = Fields(operator, custom.kernel.attributes)
    return creator_of(operator.name).create_plugin(operator.name, fields.collection, trt.TensorRTPhase.BUILD)


def _refused(custom: CustomNode, channels_last: set[str]) -> Iterator[str]:
    plugin, tensors = build_phase_plugin(custom), descriptions(custom, channels_last)
    for position, value in enumerate(tensors_of(custom)):
        if not plugin.supports_format_combination(position, tensors, len(tensors) - 1):
            yield str(value.name)


def _channels_last(source: ModelFile, pieces: list[ir.Model], at_nodes: bool) -> set[str]:
    """The fp16 feature maps between the steps, which one engine would keep so, less those that a plugin refuses."""
    values = [value for piece in pieces for value in (*piece.graph.inputs, *piece.graph.outputs)]
    values += [custom.node.outputs[0] for custom in source.custom_nodes]
    names = {str(value.name) for value in values if value.dtype == ir.DataType.FLOAT16} & feature_maps(source)
    names -= {value.name for value in (*source.model.graph.inputs, *source.model.graph.outputs)}
    for custom in source.custom_nodes:
        names -= set(_refused(custom, names) if at_nodes else (value.name for value in tensors_of(custom)))
    return names


def _build(piece: ir.Model, channels_last: set[str], tf32: bool) -> bytes:
    builder, network = create_network()
    parser, config = trt.OnnxParser(network, LOGGER), builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    with Watch() as watch:
        if not parser.parse(ir.to_proto(piece).SerializeToString()):
            raise ValueError(f"{NAME} can't read a piece: {parser.get_error(0)}")
        inputs = map(network.get_input, range(network.num_inputs))
        for tensor in (*inputs, *map(network.get_output, range(network.num_outputs))):
            tensor.allowed_formats = 1 << int(HWC8 if tensor.name in channels_last else LINEAR)
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise ValueError(watch.explain(f"{NAME} could not build a piece:"))
    return bytes(engine)


def make_plan(source: ModelFile, feed: Arrays, tf32: bool = False, linear_nodes: bool = False) -> Plan:
    """For the shapes of `feed`. With `linear_nodes`, the tensors at deformkit's nodes are all row-major."""
    source = specialised(source, feed, _FOLDING_THREADS)
    steps = list(cut(source))
    last = _channels_last(source, [step for step in steps if isinstance(step, ir.Model)], not linear_nodes)
    return Plan(source, [_build(step, last, tf32) if isinstance(step, ir.Model) else step for step in steps], last)
