"""The trtexec command that builds the same engine as `deformkit build`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from deformkit.core import native_libraries
from deformkit.core.shapes import Profile, format_shape
from deformkit.graph.model_file import ModelFile
from deformkit.graph.queries import extents


def trtexec_command(source: ModelFile, path: Path, profiles: Sequence[Profile]) -> str:
    """For `source`, written to `path`. Without profiles, a dynamic input's shapes are left as SHAPE."""
    # TensorRT 10 may narrow fp32 coordinates in a network that is not strongly typed, and 11 ignores the flag.
    words = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}", "--stronglyTyped", "--noTF32"]
    if source.custom_nodes:
        words.append(f"--dynamicPlugins={native_libraries.TENSORRT.path or native_libraries.TENSORRT.file_name}")
    dynamic = [name for name, value in source.inputs.items() if (shape := extents(value)) is None or -1 in shape]
    for number, profile in enumerate((profiles or [{}]) if dynamic else []):
        words += [f"--profile={number}"] if len(profiles) > 1 else []
        for index, point in enumerate(("min", "opt", "max")):
            shapes = (f"{name}:{format_shape(profile[name][index]) if profile else 'SHAPE'}" for name in dynamic)
            words.append(f"--{point}Shapes={','.join(shapes)}")
    return shlex.join(words)


def trtexec_advice(source: ModelFile) -> list[str]:
    advice = []
    if source.custom_nodes and not native_libraries.TENSORRT.path:
        advice.append("That library was not built: `deformkit doctor` says how to get it.")
    if source.custom_nodes and source.model.functions:
        advice.append("trtexec before 10.7 takes the slow function bodies for the plugins: convert with --no-bodies.")
    return advice
