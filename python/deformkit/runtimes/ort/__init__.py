"""onnxruntime, on the CPU or a GPU, with the custom ops of libdeformkit_ort.so."""
