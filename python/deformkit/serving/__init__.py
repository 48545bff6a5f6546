"""Model repositories for Triton Inference Server, and the server of nvidia-pytriton."""

# What a repository for the python backend says to deformkit.serving.backend, in its config.pbtxt.
FORMAT = 1
FORMAT_PARAMETER = "deformkit_format"
MODEL_PARAMETER = "deformkit_model"
