"""Model repositories for Triton Inference Server, and the server of nvidia-pytriton."""

# What a repository for the python backend says to deformkit.serving.backend, in its config.pbtxt.
FORMAT = 2  # 1 had no limits, no TF32 and no ONNX model on a GPU
FORMAT_PARAMETER = "deformkit_format"
MODEL_PARAMETER = "deformkit_model"
LIMITS_PARAMETER = "deformkit_limits"
TF32_PARAMETER = "deformkit_tf32"
# Starts a line of the backend's in Triton's log. The model's name, a colon and the warning follow.
WARNING_PREFIX = "deformkit warns of "
