"""Samplers from before the standard GridSample, which they become. Fusion then treats them like any other."""

import math
import re

import numpy as np
import onnx_ir as ir

from deformkit.graph.constants import evaluate
from deformkit.graph.queries import FLOAT
from deformkit.passes.changes import Unsupported
from deformkit.passes.importing.importer import Importer, extent

OPSET, VOLUME_OPSET = 16, 20  # the first whose GridSample takes images, and volumes
_ARGUMENTS = ("mode", "padding_mode", "align_corners")  # in torch's order
_SPELLINGS = {"interpolationmode": "mode", "paddingmode": "padding_mode", "aligncorners": "align_corners"}
_MODES = {0: "linear", 1: "nearest", 2: "cubic", "bilinear": "linear", "bicubic": "cubic"}
_MODES |= {name: name for name in _MODES.values()}
_PADDINGS: dict[int | str, str] = {0: "zeros", 1: "border", 2: "reflection"}
_PADDINGS |= {name: name for name in _PADDINGS.values()}
_TORCH_NAMES = re.compile("grid_?sampler?(_[23]d)?", re.IGNORECASE)


def _argument(attribute: str) -> str:
    return _SPELLINGS.get(attribute.replace("_", "").lower(), attribute)


def is_sampler(node: ir.Node, name: str, opset: int) -> bool:
    """Whether it is named after torch's grid_sample, or has its arguments. The standard GridSample is not one."""
    if (node.domain, node.op_type) == ("", "GridSample"):  # a name that some used before ONNX did
        texts = (item.type == ir.AttributeType.STRING for key, item in node.attributes.items() if key != _ARGUMENTS[2])
        return not (opset >= OPSET and node.attributes.keys() <= set(_ARGUMENTS) and all(texts))
    return bool(re.search("grid_?sampl", name, re.IGNORECASE)) or set(map(_argument, node.attributes)) >= {*_ARGUMENTS}


def sampler(source: Importer) -> ir.Value:
    """torch's grid_sample, whose grid is [N, H, W, 2] and runs from -1 to 1."""
    name = source.attributes.pop("operator", None) or source.attributes.pop("name", source.node.op_type)
    if source.attributes.get("overload_name") == "":
        del source.attributes["overload_name"]
    if len(source.node.inputs) == 5:  # as aten's operators are written
        x, grid, *arguments = source.inputs(f"input grid {' '.join(_ARGUMENTS)}", takes_fp64=True)
        for argument, value in zip(_ARGUMENTS, arguments, strict=True):
            if (array := evaluate(value)) is None or array.size != 1:
                raise Unsupported(f"its {argument} is not a constant")
            source.attributes[argument] = array.item()
    elif len(source.node.inputs) == 2:
        x, grid = source.inputs("input grid", takes_fp64=True)
    else:
        raise Unsupported("its inputs are not those of torch's grid_sample")
    if source.node.domain == "com.microsoft":
        source.attributes = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0} | source.attributes
    if _TORCH_NAMES.fullmatch(name):
        fits = extent(grid, -1) in (-1, len(grid.shape or ()) - 2)
    else:  # a plugin of this sort may want its grid otherwise, and then also at another scale
        axes = source.rank(grid) - 2
        fits = axes in (2, 3) and source.fixed_extent(grid, -1, "coordinates") == axes
        if name == "GridSamplePlugin" and extent(grid, 1) == axes:  # NVIDIA's copy of BEVFormer_tensorrt's
            if fits:
                raise Unsupported("either axis of its grid could hold the coordinates")
            return bevformer_sampler(source)
    if not fits:
        raise Unsupported("its grid is not laid out as torch's is, so deformkit does not know its scale")
    return _sample(source, x, grid)


def bevformer_sampler(source: Importer) -> ir.Value:
    """Its grid is [N, 2, H, W], and runs from -10 to 10."""
    x, grid = source.inputs("input grid", takes_fp64=True)
    moved = source.op("Transpose", grid, perm=[0, *range(2, source.rank(grid)), 1])
    return _sample(source, x, source.op("Div", moved, np.asarray(10, source.dtype(grid).numpy())))


def _sample(source: Importer, x: ir.Value, grid: ir.Value) -> ir.Value:
    source.attributes = {_argument(name): value for name, value in source.attributes.items()}
    source.allow_only(*_ARGUMENTS)
    if missing := [name for name in _ARGUMENTS if name not in source.attributes]:
        raise Unsupported(f"it does not say what its {' and '.join(missing)} should be")
    options = {"padding_mode": source.choice("padding_mode", _PADDINGS)}
    options["align_corners"] = source.choice("align_corners", {0: 0, 1: 1})
    return _grid_sample(source, x, grid, source.choice("mode", _MODES), **options)


def _grid_sample(source: Importer, x: ir.Value, grid: ir.Value, mode: str, **options: object) -> ir.Value:
    source.becomes = "GridSample"
    mode = f"bi{mode}" if source.opset < VOLUME_OPSET and mode != "nearest" else mode
    output = source.op("GridSample", x, grid, mode=mode, **options)
    source.nodes[-1].name = source.node.name
    return output


def rotate(source: Importer) -> ir.Value:
    """Turn an image [C, H, W] anticlockwise by an angle in degrees, about a centre (x, y) in pixels from its corner."""
    image, angle, centre = source.inputs("image angle center", takes_fp64=True)
    source.allow_only("interpolation")
    mode, op = source.choice("interpolation", {0: "linear", 1: "nearest"}), source.op
    radians = op("Mul", op("Reshape", source.cast(angle, FLOAT), [1]), np.float32(math.pi / 180))
    cos, sin = op("Cos", radians), op("Sin", radians)
    centre = op("Reshape", source.cast(centre, FLOAT), [2])
    size = op("Gather", op("Shape", image), [2, 1])
    pixels = op(
        "Add", source.pixel_grid(op("Gather", size, np.int64(1)), op("Gather", size, np.int64(0))), np.float32(0.5)
    )
    away = op("Sub", pixels, centre)
    across = op("Mul", op("Gather", away, [1, 0], axis=2), np.array([-1, 1], np.float32))
    turned = op("Add", op("Add", op("Mul", away, cos), op("Mul", across, sin)), centre)
    grid = op("Sub", op("Div", op("Add", turned, turned), op("Cast", size, to=FLOAT)), np.float32(1))
    batch = op("Unsqueeze", source.cast(image, FLOAT), [0])
    output = op("Squeeze", _grid_sample(source, batch, op("Unsqueeze", grid, [0]), mode), [0])
    return output if source.dtype(image) == FLOAT else op("Cast", output, to=source.dtype(image))
