"""`deformkit triton`: write a model into a Triton model repository."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deformkit import files, native_libraries
from deformkit.checking.inputs import load_inputs
from deformkit.errors import InputError, MachineError
from deformkit.memory import require_room
from deformkit.model_file import ModelFile, load_model
from deformkit.operators import PLUGIN_NAMESPACE
from deformkit.passes.pipeline import require_fit, runnable
from deformkit.runtimes.tensorrt.host_code import has_host_code
from deformkit.runtimes.tensorrt.plan_header import require_whole
from deformkit.serving import batching as batches
from deformkit.serving import config as configs
from deformkit.serving import repository as layout
from deformkit.serving.models import Arrays, Model, is_onnx, open_engine, open_onnx
from deformkit.shapes import Profile, ShapeRange, Shapes, as_profiles, complete, known_profiles, shapes_at

_BACKENDS = {"ONNX model": ("onnxruntime", "python"), "engine": ("tensorrt", "python")}
_HOST_CODE_OPTION = "--backend-config=tensorrt,version-compatible=true"


@dataclass(frozen=True)
class TritonReport:
    repository: str
    name: str
    version: int
    backend: str
    max_batch_size: int  # 0 without dynamic batching
    batching: str  # the reason
    command: str
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def summary(self) -> str:
        limit = self.max_batch_size
        batching = f"dynamic batching up to {limit}" if limit else "no dynamic batching"
        return "\n".join([f"{batching} ({self.batching})", *(f"Warning: {warning}" for warning in self.warnings)])

    def __str__(self) -> str:
        folder = Path(self.repository, self.name)
        lines = [f"Wrote version {self.version} of {folder} for the {self.backend} backend, with {self.summary}"]
        if (earlier := folder / "configs" / f"before-{self.version}.pbtxt").exists():
            lines.append(f"The earlier configuration is kept as {earlier}")
        return "\n".join([*lines, "Serve it with:", f"  {self.command}"])


def triton(
    model: files.PathLike,
    repository: files.PathLike,
    *,
    name: str | None = None,
    backend: str | None = None,
    shapes: Shapes | None = None,
    inputs: files.PathLike | Mapping[str, Any] | None = None,
    batching: bool | None = None,
    max_batch_size: int | None = None,
    max_queue_delay_us: int = 0,
    instances: int = 1,
    onnx: files.PathLike | None = None,
) -> TritonReport:
    """Add an ONNX model or an engine to a repository, as the next version of `name`.

    Requests are batched if a trial shows that the model's rows are independent. `batching=False` forbids it, and
    `batching=True` vouches for a model that the trial can't judge. `inputs` are real arrays for that trial and for the
    warm-up. `onnx` is the file that an engine was built from, with `shapes`: it describes the engine without a GPU.
    """
    name = layout.model_name(model, name)
    for option, value, least in (
        ("max-batch-size", 2 if max_batch_size is None else max_batch_size, 2),
        ("max-queue-delay-us", max_queue_delay_us, 0),
        ("instances", instances, 1),
    ):
        if not least <= value < 2**31:
            raise InputError(f"--{option} must be at least {least}, and below 2^31, but is {value}")
    files.require(model)
    is_engine = not is_onnx(model)
    backend, warnings = _choose_backend(is_engine, backend)
    if onnx is not None and not is_engine:
        raise InputError(f"--onnx describes an engine, and {model} is none")
    if is_engine:
        warnings += _examine_engine(model, backend, is_loaded=onnx is None)
    with _source(onnx if is_engine else model, shapes) as source:
        opened, given = _open(model, source, shapes, inputs)
        contents = _contents(Path(model), opened, backend, warnings)
        decision = batches.decide(opened, given, batching, max_batch_size, bounded=is_engine)
        model_file = layout.ENGINE_FILE if is_engine else layout.ONNX_FILE
        settings = configs.Settings(name, backend, model_file, is_engine, decision.limit, max_queue_delay_us, instances)
        config = configs.describe(opened, settings)
        warm_up = _warm_up(opened, given, decision.limit, warnings)

        def configure(version: int) -> tuple[str, dict[str, bytes]]:
            library = native_libraries.ONNXRUNTIME.file_name
            configs.pin(config, version, [f"{name}/{version}/{library}"] if library in contents else [])
            data = configs.add_warm_up(config, warm_up, version) if warm_up else {}
            return configs.to_text(config), data

        version = layout.add_version(Path(repository, name), contents, configure)
    command = layout.server_command(Path(repository))
    return TritonReport(str(repository), name, version, backend, *decision, command, warnings)


def _choose_backend(is_engine: bool, backend: str | None) -> tuple[str, list[str]]:
    kind = "engine" if is_engine else "ONNX model"
    if backend not in (None, *_BACKENDS[kind]):
        raise InputError(f"An {kind} takes --backend {' or '.join(_BACKENDS[kind])}, not {backend!r}")
    if is_engine and backend != "python" and _uses_rtx():
        caution = "Triton's tensorrt backend loads no engine of TensorRT-RTX, which is what deformkit uses here"
        return backend or "python", [caution] if backend else []
    return backend or _BACKENDS[kind][0], []


def _uses_rtx() -> bool:
    try:
        from deformkit.runtimes.tensorrt.sdk import IS_RTX
    except MachineError:
        return False
    return IS_RTX


def _examine_engine(path: files.PathLike, backend: str, is_loaded: bool) -> list[str]:
    plan = files.read(path)
    if not is_loaded:
        require_whole(path, plan)
    if not has_host_code(plan):
        return []
    remedy = "set DEFORMKIT_ALLOW_HOST_CODE=1" if backend == "python" else f"add {_HOST_CODE_OPTION} to its command"
    return [f"the engine holds host code, which the server runs only if you trust the file and {remedy}"]


def _source(path: files.PathLike | None, shapes: Shapes | None) -> AbstractContextManager[ModelFile | None]:
    if path is None:
        return nullcontext()
    source = load_model(path)
    return runnable(source, known_profiles(source, shapes))


def _open(
    path: files.PathLike,
    source: ModelFile | None,
    shapes: Shapes | None,
    inputs: files.PathLike | Mapping[str, Any] | None,
) -> tuple[Model, Arrays]:
    if source:
        model = open_onnx(source)
    elif as_profiles(shapes):
        raise InputError("An engine holds its own shapes. Drop --shape, or add the --onnx file that it was built from")
    else:
        try:
            model = open_engine(path)
        except MachineError as error:
            raise MachineError(
                f"{error}\nTo write a repository without loading the engine, run `deformkit triton` with the --onnx "
                "file and any --shape that it was built from"
            ) from None
    if not model.inputs:
        raise InputError(f"{path} has no inputs, and Triton serves no such model")
    given = load_inputs(inputs, model.signature)
    if source:
        model.profiles = known_profiles(source, shapes)
        if not model.profiles:
            model.profiles = _assumed_profiles(source, given, is_engine=not is_onnx(path))
            require_fit(source, model.profiles)
        if model.profiles:
            require_room(source, shapes_at(model.profiles[0], "best"))
    if given:
        model.run(_feed(model, given))  # wrong inputs are the user's error, and no doubt about the model
    return model, given


def _assumed_profiles(source: ModelFile, given: Arrays, is_engine: bool) -> list[Profile]:
    if is_engine:
        return [complete({}, source.inputs)]
    try:
        return [complete(_exactly(given), source.inputs, default_batch=1)]
    except InputError:
        if given:
            raise
        return []


def _feed(model: Model, given: Arrays) -> dict[str, np.ndarray]:
    """The given arrays, and zeros of the best shapes for the rest."""
    profile = model.profiles[0]
    if given and model.source:  # the rest follow the extents that they share with the given arrays
        with suppress(InputError):
            profile = complete(_exactly(given), model.source.inputs)
    return {
        name: given[name] if name in given else np.zeros(profile[name].best, tensor.dtype)
        for name, tensor in model.inputs.items()
    }


def _exactly(arrays: Arrays) -> Profile:
    return {name: ShapeRange(*[array.shape] * 3) for name, array in arrays.items()}


def _contents(path: Path, model: Model, backend: str, warnings: list[str]) -> layout.Contents:
    contents = dict(layout.onnx_files(model.source) if model.source and is_onnx(path) else {layout.ENGINE_FILE: path})
    nodes = model.source.custom_nodes if model.source else []
    libraries = []
    if backend == "python":
        contents[layout.PYTHON_FILE] = layout.PYTHON_MODEL
    elif backend == "tensorrt":
        plan = files.read(path)
        is_embedded = has_host_code(plan) and native_libraries.TENSORRT.file_name.encode() in plan
        if (nodes or PLUGIN_NAMESPACE.encode() in plan) and not is_embedded:
            libraries = [native_libraries.TENSORRT, native_libraries.TENSORRT_REGISTER]
    elif model.source and nodes:
        has_bodies = all(node.node.op_identifier() in model.source.model.functions for node in nodes)
        try:
            native_libraries.ONNXRUNTIME.require()
            libraries = [native_libraries.ONNXRUNTIME]
        except MachineError as error:
            if not has_bodies:
                raise
            warnings.append(f"deformkit's nodes will run on their slower function bodies. {error}")
    return contents | {library.file_name: library.require() for library in libraries}


def _warm_up(model: Model, given: Arrays, batch_limit: int, warnings: list[str]) -> Arrays | None:
    """Inputs that have just run, because a warm-up that fails keeps the model from loading."""
    if not model.profiles:
        warnings.append("there is no warm-up, because nothing says what shapes to run. Give --shape or --inputs")
        return None
    feed = _feed(model, given)
    if batch_limit:
        rows = min(batch_limit, max(1, next(iter(model.profiles[0].values())).best[0]))
        feed = {name: np.resize(array[:1], (rows, *array.shape[1:])) for name, array in feed.items()}
    try:
        model.run(feed)
    except InputError as error:
        warnings.append(f"there is no warm-up, because the model failed on zeros ({error}). Give real --inputs")
        return None
    return feed if all(array.size for array in feed.values()) else None
