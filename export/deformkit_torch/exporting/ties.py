"""Makes torch settle near ties as a run of the exported file did, since rounding decides those and all that follows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deformkit.comparing.choices import Result, roi_pin
from deformkit.comparing.suppression import Suppression, read_batched
from deformkit_torch.common.calling import as_array
from deformkit_torch.ops.registration import TORCH_OPS

_RANKINGS = {
    **dict.fromkeys((torch.topk, Tensor.topk), ("input", "k", "dim")),
    **dict.fromkeys((torch.sort, Tensor.sort, torch.argsort, Tensor.argsort), ("input", "dim")),
}


class SameTies(TorchFunctionMode):
    """`choosers` are the file's nodes. A decision that is no near tie on torch's own tensors is not repeated."""

    def __init__(self, other: Result, choosers: Sequence[ir.Node], tolerance: float) -> None:
        super().__init__()
        self._other, self._tolerance = other, tolerance
        self._suppressors = [node for node in choosers if node.op_type == "BatchedNMS"]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is TORCH_OPS["RoIAlign"]:
            args = args[0], self._rois(args[1]), *args[2:]
        result = func(*args, **(kwargs or {}))
        if func is TORCH_OPS["BatchedNMS"]:
            return self._kept([as_array(tensor) for tensor in args[:3] if tensor is not None], result)
        if func in _RANKINGS:
            named = dict(zip(_RANKINGS[func], args, strict=False)) | (kwargs or {})
            scores, axis = named["input"], named.get("dim", -1)
            if isinstance(result, Tensor):
                return self._indices(scores.double(), axis, result)
            indices = self._indices(scores.double(), axis, result.indices)
            return type(result)((scores.gather(axis, indices), indices))
        return result

    def _indices(self, scores: Tensor, axis: int, own: Tensor) -> Tensor:
        best = scores.gather(axis, own)
        margin = float(self._tolerance * best.nan_to_num(0, 0, 0).abs().sum() / max(best.numel(), 1))
        for choice in self._other.choices.values():
            if not isinstance(choice, Suppression) and choice.scores.shape == scores.movedim(axis, -1).shape:
                indices = torch.tensor(choice.indices, device=scores.device).movedim(-1, axis)
                if indices.shape == own.shape and torch.allclose(scores.gather(axis, indices), best, 0, margin):
                    return indices
        return own

    def _kept(self, inputs: list[np.ndarray], own: Tensor) -> Tensor:
        for node in self._suppressors:
            pairs = self._other.decisions[str(node.outputs[0].name)]
            if pairs.shape == own.shape and not read_batched(node, inputs, pairs).fault(self._tolerance):
                return torch.tensor(pairs, device=own.device)
        return own

    def _rois(self, own: Tensor) -> Tensor:
        for rois in map(self._other.decisions.__getitem__, self._other.rois):
            if rois.shape == own.shape:
                theirs, margins = torch.tensor(roi_pin(rois, self._tolerance), device=own.device)
                if (is_near := ((own - theirs).abs() <= margins).all(1, keepdim=True)).float().mean() > 0.5:
                    return torch.where(is_near, theirs.to(own.dtype), own)
        return own
