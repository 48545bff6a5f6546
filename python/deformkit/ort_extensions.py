"""The custom-op part of onnxruntime-extensions, without the rest of that package.

Its `__init__` imports torch and transformers wherever they are installed, which takes seconds, and switches the
protobuf of every child process to pure Python. The two modules here need none of that. They are loaded under their own
names, so a program that imports the whole package, before or after, shares them.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

from deformkit.errors import MachineError

_PACKAGE = "onnxruntime_extensions"


def _load(submodule: str) -> Any:
    name = f"{_PACKAGE}.{submodule}"
    if name not in sys.modules:
        package = find_spec(_PACKAGE)
        spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            raise MachineError("onnxruntime-extensions is missing. Run: pip install 'onnxruntime-extensions==0.15.*'")
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


_native = _load("_extensions_pydll")
LIBRARY_PATH: str = _native.__file__
PyCustomOpDef = _native.PyCustomOpDef
onnx_op = _load("_ocos").Opdef.declare
