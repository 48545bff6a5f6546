"""Convert a model: the passes in their order, and the runs that guard its precision. All commands use this."""

import base64
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from deformkit.building.overflow import PrecisionGuard
from deformkit.core.progress import step
from deformkit.core.shapes import Profile, as_profiles
from deformkit.data.samples import plan_samples
from deformkit.graph.editing import tidy
from deformkit.graph.model_file import ModelFile, validated
from deformkit.graph.queries import name_of
from deformkit.graph.saving import serializable
from deformkit.passes.changes import Conversion
from deformkit.passes.fp32_rules import Fp32Plan
from deformkit.passes.inlining import inlined
from deformkit.passes.pipeline import imported, rewritten
from deformkit.passes.precision import convert_precision, precision_type
from deformkit.runtimes.base import Arrays
from deformkit.runtimes.ort.trial import TrialRuntime


def converted(
    source: ModelFile,
    profiles: Sequence[Profile],
    precision: str | None = None,
    portable: bool = False,
    feeds: Sequence[Arrays] = (),
    verify: bool = True,
) -> tuple[ModelFile, Conversion]:
    """All the passes. Modifies `source` in place.

    `profiles` holds shapes at which the model can be run, and `feeds` the user's inputs, if any. With `verify`, a
    result that is not finite, or is wrong on those inputs, raises CheckFailed.
    """
    if precision is not None:
        precision_type(precision)  # before the slow passes
    profiles = profiles or [as_profiles(plan_samples(source, [], feed)[0].shapes)[0] for feed in feeds[:1]]
    source, conversion = imported(source, profiles, TrialRuntime)
    return optimised(source, conversion, profiles, precision, portable, feeds, verify=verify), conversion


def optimised(
    original: ModelFile,
    conversion: Conversion,
    profiles: Sequence[Profile],
    precision: str | None,
    portable: bool,
    feeds: Sequence[Arrays] = (),
    *,
    verify: bool = False,
    kept: str | None = None,
) -> ModelFile:
    """A copy of `original` after the passes that follow the import. They add what they did to `conversion`.

    `kept` is an earlier conversion's, and keeps the same nodes in fp32 whatever the inputs.
    """
    guard = PrecisionGuard(original, profiles, feeds, conversion)

    def keep(model: ir.Model, plan: Fp32Plan) -> set[ir.Node]:
        nodes = list(model.graph.all_nodes())
        chosen = _unpack(kept, nodes) if precision == "fp16" else set()  # bf16 has the range of fp32
        chosen = guard.near_overflow(model, plan) if chosen is None else chosen
        conversion.near_overflow, conversion.kept = [name_of(n) for n in nodes if n in chosen], _pack(chosen, nodes)
        return chosen

    model = rewritten(original, conversion, profiles, portable, TrialRuntime)
    if precision is not None:
        with step(f"Converting to {precision}"):
            conversion.precision, conversion.layers = precision, convert_precision(model, precision, keep)
    tidy(model)
    result = validated(original.path, model)
    if verify and conversion.changes_numbers:
        with serializable(result) as ready:
            guard.require_sound(ready)
    if portable:
        conversion.inlined, result = len(result.custom_nodes), inlined(result)
    return result


def _pack(chosen: set[ir.Node], nodes: list[ir.Node]) -> str:
    """Short, since an engine has room for 4096 bytes of notes."""
    bits = np.packbits([node in chosen for node in nodes]).tobytes()
    return f"{len(nodes)}:{base64.b64encode(zlib.compress(bits)).decode()}" if chosen else ""


def _unpack(text: str | None, nodes: list[ir.Node]) -> set[ir.Node] | None:
    """None if `text` is not about these nodes."""
    if not text:
        return None if text is None else set()
    count, _, packed = text.partition(":")
    with suppress(ValueError, zlib.error):
        bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8))
        if int(count) == len(nodes):
            return {node for node, bit in zip(nodes, bits, strict=False) if bit}
    return None
