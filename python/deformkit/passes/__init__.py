"""The graph passes of `deformkit convert`. They work on onnx-ir models, and need no torch."""
