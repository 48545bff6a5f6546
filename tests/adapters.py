"""Fixtures that choose between the Python and the native adapters."""

import os
import subprocess

import pytest

from deformkit import MachineError
from deformkit.core import native_libraries

ADAPTERS = ("python", "native")


def require_library(library):
    """The library's path. Without it a test is skipped, unless the variable that asks for the library is set."""
    try:
        return library.require()
    except MachineError as error:
        (pytest.fail if "TensorRT_ROOT" in os.environ else pytest.skip)(str(error))


def exports_of(library):
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", library]
    return subprocess.check_output(command, text=True).split()


def choose(adapter, library, monkeypatch):
    if adapter == "native":
        require_library(library)
    monkeypatch.setenv("DEFORMKIT_ADAPTERS", adapter)
    return adapter


def choose_plugins(adapter, monkeypatch):
    """For `yield from` in a fixture. TensorRT's registry outlives a test, so it is emptied before and after."""
    from deformkit.runtimes.tensorrt.plugin import deregister_plugins

    choose(adapter, native_libraries.TENSORRT, monkeypatch)
    deregister_plugins()
    yield adapter
    deregister_plugins()
