"""Our operators as ONNX nodes, each with a function body in standard operators. Nothing here needs torch."""

from deformkit.onnx_graph.bodies import MINIMUM_OPSET, attach_function_bodies
from deformkit.onnx_graph.nodes import node_attributes, single_node_model

__all__ = ["MINIMUM_OPSET", "attach_function_bodies", "node_attributes", "single_node_model"]
