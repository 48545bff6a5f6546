"""The nodes that mmdeploy writes for a detector, besides the deformable ones and the sampler."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deformkit.core.errors import InputError
from deformkit.graph.detections import gather_detections
from deformkit.graph.queries import FLOAT, INT64
from deformkit.operators import MAX_ROI_LEVELS
from deformkit.passes.changes import Unsupported
from deformkit.passes.importing.importer import Importer, extent

_AVERAGE, _MAX = 0, 1  # RoIAlign's modes


def instance_norm(source: Importer) -> ir.Value:
    source.allow_only("epsilon")
    source.becomes = "InstanceNormalization"
    inputs = source.inputs("input scale bias", takes_fp64=True)
    return source.op("InstanceNormalization", *inputs, epsilon=float(source.get("epsilon")))


def gather_topk(source: Importer) -> ir.Value:
    """Data [N, B, ...] and indices [N, K] give [N, K, ...]. N may stand for any number of axes."""
    data, indices = source.inputs("data indices", takes_fp64=True)
    source.allow_only()
    source.becomes = "GatherND"
    rows = source.op("Unsqueeze", source.cast(indices, INT64), [-1])
    return source.op("GatherND", data, rows, batch_dims=source.rank(indices) - 1)


def grid_priors(source: Importer) -> ir.Value:
    """Anchors [A, 4], moved to each pixel of a map, as [H*W*A, 4]. The other inputs only have the lengths H and W."""
    anchors, *lengths = source.inputs("base_anchors rows columns")
    source.allow_only("stride_h", "stride_w")
    pixels = source.pixel_grid(*(source.op("Gather", source.op("Shape", value), np.int64(0)) for value in lengths))
    strides = np.array([source.get("stride_w"), source.get("stride_h")] * 2, np.float32)
    shifts = source.op("Mul", source.op("Gather", pixels, np.array([[0, 1, 0, 1]]), axis=2), strides)
    shifts.dtype = FLOAT
    return source.op("Reshape", source.op("Add", source.cast(shifts, source.dtype(anchors)), anchors), [-1, 4])


def dot_product_attention(source: Importer) -> Sequence[ir.Value]:
    """The result and perhaps the weights. mmdeploy writes it under torch 1, and BEVFormer_tensorrt has one too."""
    count = min(len(source.node.outputs), 2)
    query, key, value, mask = source.inputs("query key value [mask]", outputs=count)
    source.allow_only()
    width = source.op("Cast", source.op("Shape", query, start=-1), to=source.dtype(query))
    query = source.op("Div", query, source.op("Sqrt", width))
    logits = source.op("MatMul", query, source.op("Transpose", key, perm=[0, 2, 1]))
    weights = source.op("Softmax", logits if mask is None else source.op("Add", logits, mask), axis=-1)
    return (source.op("MatMul", weights, value), weights)[:count]


def batched_nms(source: Importer) -> Sequence[ir.Value]:
    """Boxes [N, B, 1 or C, 4] and scores [N, B, C] give `keep_topk` detections for each image."""
    count = 3 if source.get("return_index", 0) else 2
    boxes, scores = source.inputs("boxes scores", outputs=count)
    limits = "topk", "keep_topk", "score_threshold", "iou_threshold"
    # The plugin adds nothing to a box's width, whatever is_normalized says.
    source.allow_only(*limits, "num_classes", "background_label_id", "is_normalized", "clip_boxes", "return_index")
    source.require("num_classes", extent(scores, 2), 1, "classes of scores")
    if source.get("keep_topk") < 1:
        raise InputError(f"its keep_topk must be at least 1, but is {source.get('keep_topk')}")
    dtype, candidates = source.dtype(scores), scores
    if (background := source.get("background_label_id")) >= 0:
        is_background = np.arange(source.get("num_classes")) == background
        candidates = source.op("Where", is_background, np.array(-np.inf, dtype.numpy()), scores)
    options = {name: source.get(name) for name in ("iou_threshold", "score_threshold")}
    options |= {"max_detections": source.get("keep_topk"), "candidates_per_class": max(source.get("topk"), 0)}
    picks = source.become("BatchedNMS", candidates, boxes, **options)
    if source.get("clip_boxes", 1):
        boxes = source.op("Clip", boxes, *np.array([0, 1], dtype.numpy()))
    dets, *integers = gather_detections(source, picks, boxes, scores, dtype)[:count]
    # The plugin gives int32, but the file's other nodes were written for the type that it declares.
    declared = (output.dtype or INT64 for output in source.node.outputs[1:])
    return [dets, *(source.op("Cast", value, to=to) for value, to in zip(integers, declared, strict=True))]


def roi_align(source: Importer) -> ir.Value:
    x, rois = source.inputs("input rois")
    options = _pooling(source, "spatial_scale", "mode")
    mode = source.choice("mode", {"avg": _AVERAGE, "max": _MAX})
    return source.become("RoIAlign", x, rois, spatial_scales=[source.get("spatial_scale")], mode=mode, **options)


def multi_level_roi_align(source: Importer) -> ir.Value:
    strides = np.ravel(source.get("featmap_strides")).tolist()
    if not strides or min(strides) <= 0:
        raise InputError(f"its featmap_strides must be above zero, but are {strides}")
    rois, x, *others = source.inputs(" ".join(["rois", *(f"map{level}" for level in range(len(strides)))]))
    if len(strides) > MAX_ROI_LEVELS:
        raise Unsupported(f"deformkit's RoIAlign takes at most {MAX_ROI_LEVELS} levels")
    options = _pooling(source, "featmap_strides", "pool_mode", "finest_scale", "roi_scale_factor")
    options["mode"] = source.choice("pool_mode", {0: _MAX, 1: _AVERAGE})
    options["roi_scale_factor"] = factor if (factor := source.get("roi_scale_factor", 1)) > 0 else 1
    options["finest_scale"] = source.get("finest_scale")
    return source.become("RoIAlign", x, rois, *others, spatial_scales=[1 / stride for stride in strides], **options)


def _pooling(source: Importer, *others: str) -> dict[str, object]:
    source.allow_only("output_height", "output_width", "sampling_ratio", "aligned", *others)
    return {
        "output_size": [source.get("output_height"), source.get("output_width")],
        "sampling_ratio": max(source.get("sampling_ratio"), 0),
        "aligned": int(source.get("aligned") != 0),
    }
