"""Open a user's file in its runtime, after the passes that it needs to run there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from deformkit.building.conversion import converted
from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile
from deformkit.graph.saving import serializable, temporary_file
from deformkit.passes.importing import foreign_nodes
from deformkit.passes.pipeline import imported, require_fit
from deformkit.runtimes import Runtime, Settings
from deformkit.runtimes.ort.runtime import OrtRuntime
from deformkit.runtimes.ort.trial import TrialRuntime


@contextmanager
def prepared(
    runtime: Runtime, settings: Settings, profiles: Sequence[Profile], precision: str | None = None, **options: Any
) -> Iterator[Runtime]:
    """`runtime` with other projects' nodes imported or, with a precision, converted as by `convert`."""
    if precision is not None:
        with converting(runtime, settings, profiles, precision, **options) as result:
            yield result
    elif runtime.source and foreign_nodes(runtime.source.model):
        with temporary_file(imported(runtime.source.copy(), profiles, TrialRuntime)[0]) as source:
            yield OrtRuntime(source, settings)
    elif runtime.source:
        require_fit(source := runtime.source.copy(), profiles)
        yield OrtRuntime(source, settings)
    else:
        yield runtime


@contextmanager
def converting(
    runtime: Runtime,
    settings: Settings,
    profiles: Sequence[Profile],
    precision: str | None = None,
    **options: Any,
) -> Iterator[Runtime]:
    """`runtime` with its model converted as by `convert`. The options are those of `converted`."""
    if runtime.source is None:
        raise InputError(f"{runtime.path} holds no graph to convert. Name the ONNX file that it was built from")
    with serializable(converted(runtime.source.copy(), profiles, precision, **options)[0]) as source:
        yield OrtRuntime(source, settings)
