"""`deformkit triton`: write a model into a Triton model repository."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deformkit.building.opening import prepared
from deformkit.core import files, native_libraries
from deformkit.core.errors import InputError, MachineError
from deformkit.core.shapes import Profile, Shapes, as_profiles, fixed_profile, shapes_at
from deformkit.data.feeds import Inputs, load_feeds, numeric_dtype
from deformkit.graph.memory import require_room
from deformkit.graph.profiles import complete, known_profiles, noted_multiples
from deformkit.passes.pipeline import require_fit
from deformkit.runtimes import Runtime, Settings, open_file
from deformkit.runtimes.base import CPU, CUDA, Arrays
from deformkit.serving import config as configs
from deformkit.serving import repository as layout
from deformkit.serving.batching import batch_limit, refuse_mixed_rows
from deformkit.serving.formats import format_of
from deformkit.serving.limits import Limits


@dataclass(frozen=True)
class TritonReport:
    repository: str
    name: str
    version: int
    backend: str
    device: str
    precision: str | None  # that it was converted to
    max_batch_size: int  # 0 without dynamic batching
    batching: str  # the reason
    command: str
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def summary(self) -> str:
        converted = f"converted to {self.precision}, " if self.precision else ""
        first = f"{converted}{configs.batching_summary(self.max_batch_size)} ({self.batching})"
        return "\n".join([first, *(f"Warning: {warning}" for warning in self.warnings)])

    def __str__(self) -> str:
        folder = Path(self.repository, self.name)
        target = f"the {self.backend} backend on {configs.DEVICE_NAMES[self.device]}"
        lines = [f"Wrote version {self.version} of {folder} for {target}, {self.summary}"]
        if (earlier := folder / "configs" / f"before-{self.version}.pbtxt").exists():
            lines.append(f"The earlier configuration is kept as {earlier}")
        return "\n".join([*lines, "Serve it with:", f"  {self.command}"])


def triton(
    model: files.PathLike,
    repository: files.PathLike,
    *,
    name: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    tf32: bool = False,
    precision: str | None = None,
    shapes: Shapes | None = None,
    inputs: Inputs = None,
    batching: bool | None = False,
    max_batch_size: int | None = None,
    max_queue_delay_us: int = 0,
    instances: int = 1,
    onnx: files.PathLike | None = None,
) -> TritonReport:
    """Add an ONNX model or an engine to a repository, as the next version of `name`.

    `device` is the server's, "cpu" or "cuda", and this machine need not have it. `precision` converts the model first.
    `batching=True` joins requests, on your word that no row of a batch affects another. `inputs` are real arrays or
    images for the warm-up. `onnx`, with `shapes`, is what an engine was built from, and describes it without a GPU.
    """
    name, kind = layout.model_name(model, name), format_of(model)
    _require_counts(max_batch_size, max_queue_delay_us, instances)
    files.require(model)
    warnings: list[str] = []
    backend, device = kind.choose_backend(backend, warnings), device or kind.device
    if onnx is not None and not kind.is_built:
        raise InputError(f"--onnx describes an engine, and {model} is none")
    if kind.is_built and (device != kind.device or tf32 or precision):
        raise InputError(f"{model} has its device and arithmetic built in. Drop --device, --tf32 and --precision")
    # A model for a GPU is tried on one if this machine has it.
    settings = Settings(CPU if onnx else None if device == CUDA else device, tf32=tf32)
    opened, stated = _open(onnx or model, settings, shapes)
    feeds = load_feeds(inputs, opened.signature, stated)
    given = feeds[0] if feeds else {}
    with prepared(opened, settings, stated, precision, feeds=feeds) as runtime:
        contents = dict(kind.contents(Path(model), runtime, backend, warnings))
        configs.require_servable(runtime)
        profiles = stated or _assumed_profiles(runtime, given, kind.is_built)
        feed = _feed(runtime, profiles[0], given) if profiles else None
        limit, reason = 0, "--batching turns it on"
        if batching:
            limit, reason = batch_limit(runtime, profiles, max_batch_size, kind.is_built), "as --batching asks"
            if failure := refuse_mixed_rows(runtime, feed, given) if feed else "its shapes are unknown":
                warnings.append(f"no batch was tried ({failure}). Give --shape or real --inputs")
        elif max_batch_size or max_queue_delay_us:
            warnings.append("--max-batch-size and --max-queue-delay-us do nothing without --batching")
        maxima = [] if kind.is_built else [shapes_at(profile, "maximum") for profile in stated]
        limits = Limits(maxima, noted_multiples(opened.signature)).with_batch(limit)
        if backend == "python":
            contents[layout.PYTHON_FILE] = layout.PYTHON_MODEL
        elif limits.multiples:
            warnings.append(f"the {backend} backend can't refuse sizes that break --multiple-of. The python one does")
        options = (limit, max_queue_delay_us, instances, limits)
        config = configs.describe(runtime, configs.Settings(name, backend, kind.file_name, device, tf32, *options))
        if backend == "tensorrt" and len(profiles) > 1:
            config.instance_group[0].profile.extend(map(str, range(len(profiles))))
        warm_up = _warm_up(runtime, feed, limit, limits, warnings)
        warnings += runtime.warnings if runtime.device == device else []

        def configure(version: int) -> tuple[str, dict[str, bytes]]:
            library = native_libraries.ONNXRUNTIME.file_name
            configs.pin(config, version, [f"{name}/{version}/{library}"] if library in contents else [])
            data = configs.add_warm_up(config, warm_up, version) if warm_up else {}
            return configs.to_text(config), data

        version = layout.add_version(Path(repository, name), contents, configure)
    command = layout.server_command(Path(repository))
    return TritonReport(str(repository), name, version, backend, device, precision, limit, reason, command, warnings)


def _require_counts(max_batch_size: int | None, max_queue_delay_us: int, instances: int) -> None:
    for option, value, least in (
        ("max-batch-size", 2 if max_batch_size is None else max_batch_size, 2),
        ("max-queue-delay-us", max_queue_delay_us, 0),
        ("instances", instances, 1),
    ):
        if not least <= value < 2**31:
            raise InputError(f"--{option} must be at least {least}, and below 2^31, but is {value}")


def _open(path: files.PathLike, settings: Settings, shapes: Shapes | None) -> tuple[Runtime, list[Profile]]:
    """With the profiles that the user or the file states."""
    try:
        runtime = open_file(path, settings)
    except MachineError as error:
        raise MachineError(
            f"{error}\nTo write a repository without loading the engine, run `deformkit triton` with the --onnx "
            "file and any --shape that it was built from"
        ) from None
    if not runtime.inputs:
        raise InputError(f"{path} has no inputs, and Triton serves no such model")
    if not runtime.is_bounded:
        return runtime, known_profiles(runtime.signature, shapes)
    if as_profiles(shapes):
        raise InputError(f"{path} holds its own shapes. Drop --shape, or add the --onnx file that it was built from")
    return runtime, runtime.profiles


def _assumed_profiles(runtime: Runtime, given: Arrays, is_built: bool) -> list[Profile]:
    if is_built:
        return [complete({}, runtime.inputs)]
    fixed = fixed_profile({name: array.shape for name, array in given.items()})
    try:
        profiles = [complete(fixed, runtime.inputs, default_batch=1)]
    except InputError:
        if given:
            raise
        return []
    require_fit(runtime.signature, profiles)
    return profiles


def _feed(runtime: Runtime, profile: Profile, given: Arrays) -> Arrays:
    """The given arrays, and zeros of the opt shapes for the rest."""
    if runtime.source:
        require_room(runtime.source, shapes_at(profile, "best"))
    if given:
        with suppress(InputError):  # the rest follow the extents that they share with the given arrays
            profile = complete(fixed_profile({name: array.shape for name, array in given.items()}), runtime.inputs)
    feed = {
        name: given[name] if name in given else np.zeros(profile[name].best, numeric_dtype(value).numpy())
        for name, value in runtime.inputs.items()
    }
    if given:
        runtime.run(feed)  # wrong inputs are the user's error, and no doubt about the model
    return feed


def _warm_up(runtime: Runtime, feed: Arrays | None, limit: int, limits: Limits, warnings: list[str]) -> Arrays | None:
    """Inputs that have just run, because a warm-up that fails keeps the model from loading."""
    if feed is None:
        warnings.append("there is no warm-up, because nothing says what shapes to run. Give --shape or --inputs")
        return None
    if limit:
        rows = min(limit, max(1, len(next(iter(feed.values())))))
        feed = {name: np.resize(array[:1], (rows, *array.shape[1:])) for name, array in feed.items()}
    try:
        limits.require(feed)
        runtime.run(feed)
    except InputError as error:
        warnings.append(f"there is no warm-up, because the model refused it ({error}). Give real --inputs")
        return None
    return feed if all(array.size for array in feed.values()) else None
