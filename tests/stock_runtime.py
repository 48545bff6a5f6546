"""onnxruntime with nothing of ours registered, so that function bodies do the work."""

import onnx
import onnx_ir as ir
import onnxruntime


def run_in_stock_onnxruntime(model, inputs):
    """Checks a model, given as a path or as an `ir.Model`, and runs it on torch tensors in its inputs' order."""
    source = ir.to_proto(model).SerializeToString() if isinstance(model, ir.Model) else str(model)
    onnx.checker.check_model(source, full_check=True)
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return session.run(None, {item.name: x.numpy() for item, x in zip(session.get_inputs(), inputs, strict=True)})
