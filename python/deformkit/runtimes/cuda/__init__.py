"""The CUDA driver, and arrays in its memory."""
