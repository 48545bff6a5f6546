"""`deformkit build`: an ONNX file to a TensorRT engine."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from deformkit.building.conversion import converted
from deformkit.core import files
from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import Profile, Shapes, format_profile, profiles_as_json
from deformkit.data.feeds import Inputs, input_files, load_feeds
from deformkit.graph.model_file import ModelFile, load_model
from deformkit.graph.profiles import complete, known_profiles, noted_multiples
from deformkit.graph.queries import node_label
from deformkit.graph.saving import serializable
from deformkit.passes.changes import Conversion
from deformkit.passes.inlining import inlined, nested_nodes
from deformkit.passes.lowering import lowered
from deformkit.runtimes.tensorrt.note import EngineNote
from deformkit.runtimes.user_libraries import Libraries, as_paths, using


@dataclass(frozen=True)
class BuildReport:
    engine: str
    tensorrt: str
    size: int  # in bytes
    plugin_layers: int
    profiles: list[Profile]
    warnings: list[str]
    conversion: Conversion

    def as_json(self) -> dict[str, Any]:
        parts = {"profiles": profiles_as_json(self.profiles), "conversion": self.conversion.as_json()}
        return asdict(self) | parts | {"notice": self.conversion.notice(self.plugin_layers)}

    def __str__(self) -> str:
        lines = [
            *filter(None, [self.conversion.notice(self.plugin_layers)]),
            f"Built {self.engine} with {self.tensorrt}: {self.size / 1e6:.1f} MB, {self.plugin_layers} plugin layers",
        ]
        lines += [f"  for {format_profile(profile)}" for profile in self.profiles]
        lines += [f"  {line}" for line in self.conversion.lines()]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def build(
    model: files.PathLike,
    output: files.PathLike,
    shapes: Shapes | None = None,
    timing_cache: files.PathLike | None = None,
    tf32: bool = False,
    progress: bool = False,
    *,
    precision: str | None = None,
    portable: bool = False,
    embed_plugins: bool = False,
    inputs: Inputs = None,
    plugin_libraries: Libraries = (),
) -> BuildReport:
    """Convert a model as `convert` does, and build an engine in which each of deformkit's nodes is a plugin layer.

    `shapes` maps input names to a shape, or to min, opt and max shapes; a list of such dicts gives several
    profiles. It defaults to the shapes noted at export. `timing_cache` is read if it exists, and then written.
    `embed_plugins` puts the native plugin library in the engine. `inputs` are real data, as for `convert`.
    `plugin_libraries` hold the TensorRT plugins for nodes of your own, and perhaps their onnxruntime operators.
    """
    source = load_model(model)
    profiles = known_profiles(source, shapes) or [complete({}, source.inputs)]
    cache = None if timing_cache is None else Path(timing_cache)
    written = [Path(path).resolve() for path in (output, timing_cache) if path is not None]
    if len(set(written) - source.files - input_files(inputs) - {*as_paths(plugin_libraries)}) != len(written):
        raise InputError("The model's files, its inputs, the engine and the timing cache must all have different paths")
    feeds = load_feeds(inputs, source, profiles)

    warnings = []
    with files.replacing(output) as draft, using(plugin_libraries):  # finds a bad path before the long build
        from deformkit.runtimes.tensorrt import sdk
        from deformkit.runtimes.tensorrt.builder import build_engine

        if cache and sdk.IS_RTX:
            warnings.append(f"{sdk.NAME} keeps no timing cache, so {cache} was neither read nor written")
            cache = None
        source, conversion = converted(source, profiles, precision, portable, feeds)
        if sdk.IS_RTX:
            source, changes = lowered(source)
            conversion.imported += changes
            if portable and source.custom_nodes:
                conversion.inlined += len(source.custom_nodes)
                source = inlined(source)

        def write(source: ModelFile) -> int:
            source.model.graph.name = EngineNote(
                precision, source.operator_counts, tf32, kept=conversion.kept, multiples=noted_multiples(source)
            ).as_name()
            with serializable(source) as ready:
                return draft.write_bytes(build_engine(ready, profiles, cache, tf32, progress, embed_plugins))

        try:
            size = write(source)
        except InputError as error:
            if not (labels := list(map(node_label, nested_nodes(source)))):
                if refusals := Conversion([change for change in conversion.imported if not change.becomes]).lines():
                    raise InputError("\n  ".join([str(error), *refusals])) from None
                raise
            size = write(source := inlined(source, only_nested=True))
            conversion.inlined = len(labels)
            warnings.append(
                f"{sdk.NAME} could not build the plugins inside an If or a Loop, so these nodes run in standard "
                f"operators, which are slower: {', '.join(labels)}"
            )
    # Full TensorRT has just built on the GPU. TensorRT-RTX builds without it, for the GPUs that it serves.
    if sdk.IS_RTX and (obstacle := _unserved_gpu()):
        warnings.append(obstacle)
    return BuildReport(str(output), sdk.NAME, size, len(source.custom_nodes), profiles, warnings, conversion)


def _unserved_gpu() -> str | None:
    try:
        from deformkit.runtimes.cuda.driver import Gpu
        from deformkit.runtimes.tensorrt.engine import require_support

        gpu = Gpu()
    except MachineError:
        return None
    try:
        require_support(gpu)
    except MachineError as error:
        return str(error)
    return None
