"""Exports an mmdetection detector, with comparisons that an image without objects can't make empty."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from deformkit.core import progress
from deformkit.core.files import PathLike
from deformkit_torch.common.report import Report
from deformkit_torch.compat.accelerating import accelerated
from deformkit_torch.compat.rebinding import bound
from deformkit_torch.exporting.failures import user_errors
from deformkit_torch.mmdetection.detector import Detector
from deformkit_torch.mmdetection.verifying import compare_with_predict


def export_detector(model: Detector, images: Tensor, path: PathLike, write: Callable[[PathLike], Report]) -> Report:
    """`write` exports the model as it then is, and compares the file with it."""

    def compare() -> Tensor:
        with progress.step("Running mmdet's predict"), user_errors("mmdet's predict failed"), accelerated(model):
            return compare_with_predict(model, images) >= 0

    is_found = compare()
    verdict = f"The model agrees with mmdet's predict on {int(is_found.sum())} detections"
    if not is_found.all() and model.test_cfg.get("score_thr", 0) > 0:
        # Trained weights find nothing in noise, and a file that is wrong would agree with torch on that.
        with bound(model.test_cfg, "score_thr", 0.0), TemporaryDirectory() as scratch:
            verdict += f", and on {int(compare().sum())} with score_thr=0, at which a trial file agreed too"
            write(Path(scratch, "trial.onnx"))
    return replace(write(path), notes=[verdict, *model.notes()])
