"""Our operators as ONNX nodes, each with a function body in standard operators. Nothing here needs torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deformkit.onnx_graph.bodies import attach_function_bodies
    from deformkit.onnx_graph.nodes import node_attributes, single_node_model

__all__ = ["attach_function_bodies", "node_attributes", "single_node_model"]


def __getattr__(name: str) -> Any:
    # On first use, so that torch's users get the formulas without waiting for ONNX's libraries to load.
    if name in __all__:
        return getattr(import_module(f"{__name__}.{'bodies' if name == 'attach_function_bodies' else 'nodes'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
