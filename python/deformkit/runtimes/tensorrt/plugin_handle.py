"""The part of a Python plugin that TensorRT owns and deletes.

TensorRT's bindings never release their reference to whatever `get_capability_interface` returns. So that is a second
object, which is reused for another handle, and only the empty handle leaks.
"""

import ctypes
from typing import Any

from deformkit.runtimes.tensorrt.sdk import trt


class PluginHandle(trt.IPluginV3):
    """Forwards to a plugin, which has every capability, `clone()`, and `retire()` for when it is no longer needed."""

    __slots__ = ("_plugin",)

    def __init__(self, plugin: Any) -> None:
        trt.IPluginV3.__init__(self)
        self._plugin = plugin
        # Python must never free this, not even at exit. It would delete the C++ half again after TensorRT has, and
        # the bindings before 10.4 crash even if Python is the first.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)

    def get_capability_interface(self, capability: Any) -> Any:
        return self._plugin

    def clone(self) -> "PluginHandle":
        return self._plugin.clone()

    def destroy(self) -> None:
        """TensorRT is deleting the C++ half."""
        plugin, self._plugin = self._plugin, None
        plugin.retire()
