"""Turn a model into a serialized engine, with Polygraphy."""

import glob
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polygraphy.config
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from deformkit.core import files, native_libraries
from deformkit.core.errors import InputError, MachineError
from deformkit.core.progress import showing
from deformkit.core.shapes import Profile
from deformkit.graph.model_file import REPLACE_UNKNOWN, ModelFile
from deformkit.graph.queries import unknown_operators
from deformkit.operators import PLUGIN_NAMESPACE
from deformkit.runtimes.tensorrt import sdk
from deformkit.runtimes.tensorrt.callback_errors import Watch
from deformkit.runtimes.tensorrt.plugin import register_plugins
from deformkit.runtimes.tensorrt.progress import BuildProgress
from deformkit.runtimes.tensorrt.sdk import LOGGER, trt

polygraphy.config.USE_TENSORRT_RTX = sdk.IS_RTX  # its TensorRT backend reads this on import
from polygraphy.backend import trt as backend  # noqa: E402


def create_network() -> tuple[Any, Any]:
    """A builder and its empty, strongly typed network."""
    with Watch() as watch:
        try:
            builder = trt.Builder(LOGGER)
        except TypeError:  # how the bindings report a null builder
            raise MachineError(
                watch.explain(
                    f"{sdk.NAME} could not start its builder, which needs a GPU and a driver that it supports. "
                    f"To build without one, run `{sdk.INSTALL_RTX}` and set DEFORMKIT_TENSORRT=tensorrt_rtx."
                )
            ) from None
    return builder, builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def build_engine(
    source: ModelFile,
    profiles: Sequence[Profile],
    timing_cache: Path | None,
    tf32: bool,
    progress: bool,
    embed_plugins: bool = False,
) -> Any:
    """Return the serialized engine, as a buffer. Every custom node in it is a plugin layer.

    With `embed_plugins`, an engine that has such layers also holds libdeformkit_trt.so.
    """
    embedded = [str(native_libraries.TENSORRT.require())] if embed_plugins and source.custom_nodes else []
    if source.custom_nodes and sdk.PLUGIN_OBSTACLE:
        raise MachineError(sdk.PLUGIN_OBSTACLE)
    register_plugins()
    trt.init_libnvinfer_plugins(LOGGER, "")  # the parser needs NVIDIA's own for a few standard operators
    builder, network = create_network()
    parser = trt.OnnxParser(network, LOGGER)  # owns the weights until the build is done
    with Watch():
        # Early TensorRT 10 prefers a function body to a plugin, so it is shown none.
        beside_weights = os.fsencode(source.weights_folder / source.path.name)
        if not parser.parse(source.serialize(function_bodies=False), beside_weights):
            reasons = [_describe(parser.get_error(index)) for index in range(parser.num_errors)]
            if unknown := unknown_operators(source.model):
                reasons.append(f"Only a plugin of its own can run {', '.join(unknown)}. {REPLACE_UNKNOWN}")
            raise InputError("\n  ".join([f"{sdk.NAME} can't read {source.path}:", *reasons]))
    network.name = source.model.graph.name or ""  # `build` notes the precision and the nodes there
    _require_plugin_layers(source, network)
    _refuse_shape_inputs(network)

    quiet = G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1)
    with Watch() as watch, quiet, showing(progress) as bars:
        monitor = BuildProgress(bars)
        try:
            settings = backend.CreateConfig(profiles=list(map(_convert, profiles)), tf32=tf32, progress_monitor=monitor)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # TensorRT-RTX's timing cache
                config = settings(builder, network)
            if embedded:
                config.plugins_to_serialize = embedded
            if timing_cache and timing_cache.exists():
                _load_timing_cache(config, timing_cache)
            with watch.holding_signals(monitor.cancel):  # on the caller's thread, and so on the caller's GPU
                plan = backend.engine_bytes_from_network((builder, network, parser), config)
        except PolygraphyException:
            raise InputError(watch.explain(f"{sdk.NAME} could not build {source.path} for these shapes:")) from None
    if timing_cache:
        with files.replacing(timing_cache) as draft:
            draft.write_bytes(config.get_timing_cache().serialize())
    return plan


def _describe(error: Any) -> str:
    return f"{error.node_operator()} {error.node_name()!r}: {error.desc()}" if error.node_operator() else error.desc()


def _convert(profile: Profile) -> Any:
    converted = backend.Profile()
    for name, shapes in profile.items():
        converted.add(glob.escape(name), *shapes)  # Polygraphy takes names as patterns
    return converted


def _load_timing_cache(config: Any, path: Path) -> None:
    cache = config.create_timing_cache(files.read(path))
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        raise InputError(f"{path} is not a timing cache of {sdk.NAME} on this GPU. Delete it, or name another file")


def _require_plugin_layers(source: ModelFile, network: Any) -> None:
    missing = Counter(node.kernel.operator.name for node in source.custom_nodes)
    for layer in network:
        if layer.type == trt.LayerType.PLUGIN_V3:
            layer.__class__ = trt.IPluginV3Layer
            # Through C++: the bindings may hand back the handle of a deleted Python plugin that had the same address.
            core = trt.IPluginV3.get_capability_interface(layer.plugin, trt.PluginCapabilityType.CORE)
            if core is None:  # the bindings before 10.4 can't tell whose plugin it is
                return
            if core.plugin_namespace == PLUGIN_NAMESPACE:
                missing[core.plugin_name] -= 1
    if +missing:
        nodes = ", ".join(f"{count} {name}" for name, count in (+missing).items())
        raise InputError(
            f"Some nodes of {source.path} did not become plugin layers in {sdk.NAME}: {nodes}. "
            "Export the model again with deformkit"
        )


def _refuse_shape_inputs(network: Any) -> None:
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise InputError(
                f"The values of input {tensor.name!r} decide a shape inside the model, which deformkit's engines do "
                "not support. Make it a constant, or compute it from another input's shape, and export again"
            )
