"""Read, edit and analyse ONNX models. Nothing here runs one."""
