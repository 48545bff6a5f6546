# NVIDIA's Triton image with a repository that `deformkit triton` wrote for the tensorrt or onnxruntime backend.
# The repository holds deformkit's libraries, so the image needs no Python package. This file has not been run.
#
#     docker build -f samples/serving/Dockerfile -t my-models REPOSITORY
#     docker run --rm --gpus all -p 127.0.0.1:8000-8002:8000-8002 my-models
#
# An engine loads only in the TensorRT version that built it, so choose the release that has that version.
ARG RELEASE=25.10
FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3

COPY --chown=1000 . /models
# The paths of the libraries are relative to the repository.
WORKDIR /models
USER 1000
EXPOSE 8000 8001 8002

# The command that `deformkit triton` prints. Plugins are server-wide, so the newest library serves every engine.
CMD ["bash", "-c", "plugins=$(ls -t */*/libdeformkit_trt_register.so 2>/dev/null | head -n 1); exec tritonserver --model-repository=. ${plugins:+--backend-config=tensorrt,plugins=$plugins}"]
