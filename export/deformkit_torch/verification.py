"""Compares any ONNX file with the model that it came from."""

from typing import Any

from torch import nn

from deformkit.core.errors import InputError
from deformkit.core.files import PathLike
from deformkit.graph.model_file import load_model
from deformkit_torch.common.calling import Call
from deformkit_torch.exporting.comparison import Comparison, NotComparable, first_failure, run_model


def compare_file(model: nn.Module, args: Any, path: PathLike) -> dict[str, float]:
    """The relative L2 error of each output of an ONNX file against `model`, as it is, on the arguments `args`.

    The file may have been converted since its export. An error that its precision does not explain is an InputError.
    """
    call = Call.of(model, args)
    try:
        file = Comparison(load_model(path), model, call)
        if file.is_random:
            raise NotComparable("it draws random numbers")
        outcomes = file.outcomes(call, run_model(model, call))
    except NotComparable as reason:
        raise InputError(f"{path} can't be compared with the model: {reason}") from None
    if mismatch := first_failure(outcomes):
        raise InputError(f"{path} differs from the model: {mismatch}")
    return {name: outcome.relative_error or 0.0 for name, outcome in outcomes.items()}
