"""Exports a model to ONNX, and compares the file with the model."""
