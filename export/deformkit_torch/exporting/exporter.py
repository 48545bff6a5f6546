"""Export to ONNX: replace upstream's operators, trace, save and verify."""

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from deformkit.core import files, progress
from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile, Shape, as_multiples, require_multiples
from deformkit.graph.profiles import METADATA_KEY, MULTIPLES_KEY
from deformkit_torch.common.calling import Call, is_eager, tensors_in
from deformkit_torch.common.report import LeftAloneWarning, Report, summarise
from deformkit_torch.compat.accelerating import accelerated
from deformkit_torch.exporting.tracing import Requests, trace

if TYPE_CHECKING:
    import onnx_ir as ir

    from deformkit_torch.exporting.conditions import Condition

# The default of the dynamo exporter, and the newest that the TorchScript one knows.
DEFAULT_OPSET = 20


class StatedRange(NamedTuple):
    """For `verify`: the shapes that the file is for, which it notes, and what makes the model's inputs for them."""

    profile: Profile
    call_at: Callable[[dict[str, Shape]], Call]
    further: Sequence[Callable[[], Call]] = ()  # other inputs to compare on
    # Finds some of the model's conditions on its sizes, of which the TorchScript exporter keeps none.
    conditions: Callable[[], Sequence["Condition"]] = tuple


def export(
    model: Any,
    args: Any,
    path: files.PathLike,
    *,
    verify: Any = True,
    multiple_of: Mapping[str, Any] | None = None,
    **torch_onnx_options: Any,
) -> Report:
    """Exports `model`, in eval mode, to a file that stock onnxruntime runs and that `deformkit build` takes.

    Upstream's operators become deformkit's nodes, in torch or else by the ONNX passes, as the returned report tells.
    The model is left as it was. The file is then compared with torch on `args`, and across the range of its dynamic
    axes. `verify` may give the arguments of one run to make in place of those, in the form of `args`, or be False.
    `multiple_of`, such as {"x": "1x1x8x8"}, limits an input's extents to multiples, and deformkit refuses others when
    it runs the file.

    The options are those of `torch.onnx.export`. The weights go into the file unless they are too large for it, or
    `external_data=True` asks for a `.data` file beside it. A failure leaves an earlier file at `path` as it was.
    """
    # Imported here, since running a model needs none of ONNX's libraries.
    from deformkit.onnx_graph.bodies import MINIMUM_OPSET, attach_function_bodies
    from deformkit_torch.exporting.comparison import ranges
    from deformkit_torch.exporting.conditions import traced_conditions
    from deformkit_torch.exporting.fusing import fuse
    from deformkit_torch.exporting.verifier import Verifier

    options: dict[str, Any] = {"verbose": False, "opset_version": DEFAULT_OPSET}
    options |= {name: value for name, value in torch_onnx_options.items() if value is not None}
    if options["opset_version"] < MINIMUM_OPSET:
        raise InputError(f"opset_version must be {MINIMUM_OPSET} or later, but is {options['opset_version']}")
    external_data = options.pop("external_data", False)
    example, multiples = Call.of(model, args, options.pop("kwargs", {})), as_multiples(multiple_of)

    with files.replacing(path) as draft, TemporaryDirectory(dir=draft.parent) as scratch:
        with accelerated(model) if is_eager(model) else nullcontext(Report()) as report:
            with progress.step("Tracing the model"):
                program, requests = trace(model, example, Path(scratch), options)
            report.exporter = "dynamo" if program.exported_program else "torchscript"
            multiples = _all_multiples(multiples, program.model.graph.inputs, example, requests)
            names = [str(value.name) for value in program.model.graph.inputs]
            stated = verify.profile if isinstance(verify, StatedRange) else {}
            profile = {name: stated[name] for name in names if name in stated}
            notes = {MULTIPLES_KEY: multiples, METADATA_KEY: profile}
            program.model.metadata_props.update({key: json.dumps(note) for key, note in notes.items() if note})
            # Only now, since the exporter's optimiser would inline them.
            attach_function_bodies(program.model)
            saving = {
                "include_initializers": options.get("export_params", True),
                "keep_initializers_as_inputs": options.get("keep_initializers_as_inputs", False),
            }
            program.save(draft, external_data=external_data, **(saving if program.exported_program else {}))
            bounds = {axis: _bounds(dim) for axis, dim in requests.items()}
            if saving["include_initializers"] and not saving["keep_initializers_as_inputs"]:
                inputs = {str(value.name): value for value in program.model.graph.inputs}
                shapes = _example_shapes(names, example)
                fuse(draft, program.model, profile or ranges(inputs, shapes, bounds, multiples), report)
            for line in summarise(report.left_alone) if report.fused < len(report.left_alone) else ():
                kept = "" if report.fused else ". The file holds its code as traced"
                warnings.warn(f"{line}{kept}", LeftAloneWarning, stacklevel=2)
            verifier = None
            if verify is not False and isinstance(model, nn.Module) and saving["include_initializers"]:
                verifier = Verifier(draft, model, example, options.get("input_names", ()))
                report.verified = verifier.verified
                if not verifier.compare_example():
                    return report
                if verify is True:
                    profile = ranges(verifier.file.inputs, verifier.file.shapes(example), bounds, multiples)
                    verify = StatedRange(profile, verifier.file.resized_example)
                if isinstance(verify, StatedRange):
                    exported = program.exported_program
                    conditions = traced_conditions(exported, names) if exported else verify.conditions()
                    verifier.compare_range(profile, multiples, conditions, bool(exported), verify.call_at)
                    verifier.compare_data(verify.further)
                else:
                    verifier.compare_call(Call.of(model, verify))
        if verifier and report.replaced:
            verifier.compare_with_upstream()
    return report


def _bounds(dim: Any) -> tuple[int | None, int | None]:
    """The min and max of a Dim, if it has them."""
    low, high = (getattr(dim, end, None) for end in ("min", "max"))
    return low if isinstance(low, int) else None, high if isinstance(high, int) else None


def _example_shapes(names: Sequence[str], example: Call) -> dict[str, Shape]:
    """Empty if the exporter has dropped or added inputs."""
    shapes = [tuple(tensor.shape) for tensor in tensors_in(example)]
    return dict(zip(names, shapes, strict=True)) if len(shapes) == len(names) else {}


def _all_multiples(
    given: Mapping[str, Shape], inputs: Sequence["ir.Value"], example: Call, requests: Requests
) -> dict[str, Shape]:
    """Checks `multiple_of`, and adds what a Dim such as 8 * Dim("h") says."""
    ranks = {str(value.name): len(value.shape or ()) for value in inputs}
    for name, factors in given.items():
        if ranks.get(name) != len(factors):
            listed = ", ".join(f"{name!r} has {rank}" for name, rank in ranks.items())
            raise InputError(f"Give the multiples of an input as one number for each axis. Not {name!r}: {listed}")
    multiples = {name: list(factors) for name, factors in given.items()}
    for (name, axis), dim in requests.items():
        if hasattr(dim, "fn") and (factor := math.gcd(dim.fn(1), dim.fn(2))) > 1:
            own = multiples.setdefault(name, [1] * ranks[name])
            own[axis] = math.lcm(own[axis], factor)
    result = {name: tuple(factors) for name, factors in multiples.items()}
    if shapes := _example_shapes(list(ranks), example):
        require_multiples(shapes, result)
    return result
