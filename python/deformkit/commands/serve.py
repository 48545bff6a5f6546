"""`deformkit serve`: serve a model, or a repository, from the Triton server of nvidia-pytriton."""

from pathlib import Path
from typing import Any

from deformkit import files
from deformkit.commands.triton import triton
from deformkit.errors import InputError
from deformkit.serving import config as configs
from deformkit.serving import repository as layout
from deformkit.serving.models import is_onnx
from deformkit.serving.server import Server, choose_address, find_triton


def serve(
    model: files.PathLike,
    *,
    host: str = "127.0.0.1",
    http_port: int = 8000,
    grpc_port: int | None = None,
    metrics_port: int | None = None,
    **options: Any,
) -> Server:
    """Start a server, and return it once it is ready. An engine runs on the GPUs, and an ONNX model on the CPU.

    `model` may also be a repository that `triton` wrote for the python backend. `options` are those of `triton`.
    Port 0 is any free one, and the gRPC and metrics ports default to the two after `http_port`.
    """
    address = choose_address(host, http_port, grpc_port, metrics_port)
    root = find_triton()
    server = Server(address)
    try:
        if Path(model).is_dir():
            if options:
                raise InputError(f"{model} is a repository, which holds its own settings. Drop {', '.join(options)}")
            on_gpu = _link(Path(model), server)
        else:
            report = triton(model, server.repository, backend="python", **options)
            server.models[report.name], on_gpu = report.summary, not is_onnx(model)
        server.start(root, on_gpu)
    except BaseException:
        server.stop()
        raise
    return server


def _link(repository: Path, server: Server) -> bool:
    """Give the server a repository's models, and say whether any of them needs a GPU."""
    on_gpu = False
    for path in sorted(repository.glob(f"*/{layout.CONFIG}")):
        name, config = layout.model_name(path, path.parent.name), configs.read(path)
        if config.backend != "python":
            raise InputError(
                f"{path.parent} is for the {config.backend or config.platform} backend, and this server has only the "
                "python one. Write it with --backend python, or use the tritonserver of NVIDIA's image"
            )
        on_gpu |= configs.may_use_gpu(config)
        batched = config.HasField("dynamic_batching")
        server.models[name] = f"dynamic batching up to {config.max_batch_size}" if batched else "no dynamic batching"
    if not server.models:
        raise InputError(f"{repository} holds no NAME/{layout.CONFIG}. Write a model into it with `deformkit triton`")
    server.repository.symlink_to(repository.absolute())
    return on_gpu
