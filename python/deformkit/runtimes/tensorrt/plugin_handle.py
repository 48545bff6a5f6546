"""The part of a Python plugin that TensorRT owns and deletes.

TensorRT's bindings keep a reference for good to whatever `get_capability_interface` returns. So that is a second
object, which goes on to serve another handle, and the handle itself can be freed.
"""

import ctypes
import weakref
from typing import Any

from deformkit.runtimes.tensorrt.sdk import trt


class PluginHandle(trt.IPluginV3):
    """Stands for a plugin, which has every capability, `clone()`, and `retire()` for when it is no longer needed."""

    def __init__(self, plugin: Any) -> None:
        trt.IPluginV3.__init__(self)
        self._plugin = plugin
        self._retire = weakref.finalize(self, plugin.retire)
        self._retire.atexit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)

    def get_capability_interface(self, capability: Any) -> Any:
        return self._plugin

    def clone(self) -> "PluginHandle":
        return self._plugin.clone()

    def destroy(self) -> None:
        """TensorRT is deleting the C++ half. The bindings then drop their reference, and Python would delete it again.

        They have no call to give up ownership. In pybind11 an object starts with the C++ pointer and its unique_ptr.
        """
        self._retire()
        words = (ctypes.c_void_p * 2).from_address(id(self) + object.__basicsize__)
        if words[0] and words[0] == words[1]:
            words[1] = None
        else:  # another layout, in which the handle has to stay for good
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
