"""`deformkit serve`: serve a model, or a repository, from the Triton server of nvidia-pytriton."""

from pathlib import Path
from typing import Any

from deformkit.core import files
from deformkit.core.errors import InputError
from deformkit.runtimes import Settings, open_file
from deformkit.serving import config as configs
from deformkit.serving import repository as layout
from deformkit.serving.address import choose_address
from deformkit.serving.installation import find_triton
from deformkit.serving.server import START_SECONDS, Server
from deformkit.serving.triton import triton


def serve(
    model: files.PathLike,
    *,
    host: str = "127.0.0.1",
    http_port: int = 8000,
    grpc_port: int | None = None,
    metrics_port: int | None = None,
    start_timeout: float = START_SECONDS,
    **options: Any,
) -> Server:
    """Start a server, and return it once it is ready. It uses the GPUs if they work, unless `device` is "cpu".

    `model` may also be a repository that `triton` wrote for the python backend. `options` are those of `triton`.
    Port 0 is any free one, and the gRPC and metrics ports default to the two after `http_port`.
    `start_timeout` is how many seconds the server may take to load its models.
    """
    if not start_timeout > 0:
        raise InputError(f"--start-timeout must be above 0, but is {start_timeout}")
    address = choose_address(host, http_port, grpc_port, metrics_port)
    root = find_triton()
    server = Server(address)
    try:
        if Path(model).is_dir():
            if options:
                raise InputError(f"{model} is a repository, which holds its own settings. Drop {', '.join(options)}")
            _link(Path(model), server)
        else:
            _write(model, server, **options)
        server.start(root, start_timeout)
    except BaseException:
        server.stop()
        raise
    return server


def _write(model: files.PathLike, server: Server, device: str | None = None, **options: Any) -> None:
    runtime = open_file(model, Settings(device))
    device, runner, warnings = runtime.device, runtime.name, runtime.warnings
    del runtime  # which may hold weights on the GPU
    report = triton(model, server.repository, backend="python", device=device, **options)
    report.warnings.extend(warnings)
    server.models[report.name], server.devices[report.name] = f"{runner}, {report.summary}", device


def _link(repository: Path, server: Server) -> None:
    """Give the server a repository's models."""
    for path in sorted(repository.glob(f"*/{layout.CONFIG}")):
        name, config = layout.model_name(path, path.parent.name), configs.read(path)
        if config.backend != "python":
            raise InputError(
                f"{path.parent} is for the {config.backend or config.platform} backend, and this server has only the "
                "python one. Write it with --backend python, or use the tritonserver of NVIDIA's image"
            )
        server.devices[name] = device = configs.device_of(config)
        batching = configs.batching_summary(config.max_batch_size if config.HasField("dynamic_batching") else 0)
        server.models[name] = f"on {configs.DEVICE_NAMES[device]}, {batching}"
    if not server.models:
        raise InputError(f"{repository} holds no NAME/{layout.CONFIG}. Write a model into it with `deformkit triton`")
    server.repository.symlink_to(repository.absolute())
