"""Start and stop the Triton server that nvidia-pytriton ships."""

import logging
import os
import re
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import time
import venv
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, NamedTuple, Self

from deformkit.errors import InputError, MachineError
from deformkit.text import printable

GRACE_SECONDS = 5  # for requests that are under way when the server is told to stop
_LOG = logging.getLogger("deformkit.triton")
_STUB = "triton_python_backend_stub"
_READY = "Started Metrics Service"  # the last thing that it starts, after the models, gRPC and HTTP
# Its log's information and tables, what it says of a machine without a GPU, and of an end with idle clients.
_ROUTINE = re.compile(r"^I\d{4} |^[+|\n]|pinned system memory|CudaDriverHelper|^Signal \(15\)|Exit timeout expired")
_LOAD_FAILURE = re.compile(r"(failed to load '.*?)(\\n\\nAt:|\"$)")  # without its traceback
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# prctl(PR_SET_PDEATHSIG, SIGTERM), so that the server also ends if this process is killed.
_LAUNCHER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


class Address(NamedTuple):
    host: str
    http: int
    grpc: int
    metrics: int


def choose_address(host: str, http: int, grpc: int | None, metrics: int | None) -> Address:
    """Check that the ports are free. Port 0 is any free one. The last two default to those after HTTP's."""
    wanted = {"http": http, "grpc": grpc, "metrics": metrics}
    ports = []
    try:
        host = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise InputError(f"--host must be an IPv4 address or a name that has one, but is {host!r}") from None
    with ExitStack() as held:
        for offset, (service, port) in enumerate(wanted.items()):
            port = (http and http + offset) if port is None else port
            if not 0 <= port <= 65535:
                raise InputError(f"--{service}-port must be between 0 and 65535, but is {port}")
            listener = held.enter_context(socket.socket())
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the server does
            try:
                listener.bind((host, port))
                listener.listen()
            except OSError as error:
                raise InputError(
                    f"Can't listen on port {port} of {host}: {error.strerror}. Choose another --{service}-port"
                    + ("" if ip_address(host).is_loopback else " or --host")
                ) from None
            ports.append(listener.getsockname()[1])
    return Address(host, *ports)


def find_triton() -> Path:
    """The folder of the server's files. The package around them is never imported."""
    spec = find_spec("pytriton")
    if spec is None or spec.origin is None:
        # Its package pins a numpy below 2, though the server needs no such pin.
        raise MachineError("Triton's server is not installed. Run: pip install --no-deps nvidia-pytriton")
    root = Path(spec.origin).parent / "tritonserver"
    stub = root / "python_backend_stubs" / _PYTHON / _STUB
    if not stub.exists():
        versions = ", ".join(sorted(path.name for path in stub.parents[1].iterdir()))
        raise MachineError(f"The installed nvidia-pytriton serves Python {versions}, and this is {_PYTHON}")
    trial = subprocess.run([stub], capture_output=True, text=True, env=_environment(root), check=False)
    if trial.returncode != 1:  # how it says that it started, and wants arguments
        raise MachineError(
            f"Triton's python backend can't start ({trial.stderr.strip()}). It needs Python's shared library: "
            f"on Debian and Ubuntu, run: apt install libpython{_PYTHON}"
        )
    return root


def _environment(root: Path) -> dict[str, str]:
    """The backend embeds an interpreter, which has to find this one's shared library and not the system's."""
    own = (root.parents[1] / "nvidia_pytriton.libs", os.getenv("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR"))
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, own)))}


def _assemble_backend(root: Path, folder: Path) -> None:
    """The python backend for this version of Python. The wheel keeps each version's stub elsewhere."""
    folder.mkdir(parents=True)
    for path in (root / "backends" / "python").glob("*.*"):
        (folder / path.name).symlink_to(path)
    (folder / _STUB).symlink_to(root / "python_backend_stubs" / _PYTHON / _STUB)


def _mirror_interpreter(folder: Path) -> Path:
    """A Python that finds what this one finds. The backend's is isolated from PYTHONPATH and the user's packages."""
    venv.create(folder, symlinks=True)
    paths = [os.fsencode(Path(path).absolute()) for path in sys.path]
    sites = [os.fsencode(path) for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path]
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "deformkit.pth").write_text(
        f"import os, site, sys; sys.path[:] = map(os.fsdecode, {paths!r}); "
        f"list(map(site.addsitedir, map(os.fsdecode, {sites!r})))\n"  # for the hooks of editable installs
    )
    return folder / "bin" / "python"


class Server:
    """A running server, whose models are ready. It stops at the end of a `with` block, or of the program.

    `http`, `grpc` and `metrics` are its addresses, as HOST:PORT. `models` describes each model, by name.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self.http, self.grpc, self.metrics = (f"{address.host}:{port}" for port in address[1:])
        self.models: dict[str, str] = {}
        self._complaints: deque[str] = deque(maxlen=20)
        self._cleanup = ExitStack()
        self._stop = weakref.finalize(self, self._cleanup.close)
        self._folder = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="deformkit-")))
        self.repository = self._folder / "models"

    def start(self, root: Path, on_gpu: bool) -> None:
        """Serve `repository`, and return when its models are ready."""
        _assemble_backend(root, self._folder / "backends" / "python")
        memory_prefix = f"{self._folder.name}-"
        command = [
            *(sys.executable, "-I", "-S", "-c", _LAUNCHER, str(root / "bin" / "tritonserver")),
            # Relative, because the backend passes both through a shell without quoting them.
            *("--model-repository=models", "--backend-directory=backends", "--disable-auto-complete-config"),
            f"--backend-config=python,shm-region-prefix-name={memory_prefix}",
            f"--exit-timeout-secs={GRACE_SECONDS}",
            f"--allow-gpu-metrics={str(on_gpu).lower()}",
        ]
        for service, port in zip(Address._fields[1:], self._address[1:], strict=True):
            command += [f"--{service}-address={self._address.host}", f"--{service}-port={port}"]
        environment = _environment(root) | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        environment["PYTHONEXECUTABLE"] = str(_mirror_interpreter(self._folder / "interpreter"))
        started: Future[subprocess.Popen[str]] = Future()
        ready: Future[bool] = Future()
        arguments = (command, self._folder, environment, self._complaints, started, ready)
        Thread(target=_run_and_log, args=arguments, name="deformkit-triton", daemon=True).start()
        self._cleanup.callback(_end, started, memory_prefix)
        self._process = started.result()
        if not (ready.result() and self._listens()):
            choose_address(*self._address)  # another program may have taken a port since
            failures = [match[1] for line in self._complaints if (match := _LOAD_FAILURE.search(line))]
            causes = failures or self._complaints or ["It gave no reason. --verbose shows its whole log"]
            raise InputError("\n  ".join(["Triton did not start:", *causes]))

    def _listens(self) -> bool:
        """It announces a service just before it opens its port."""
        while self._process.poll() is None:
            with suppress(OSError), socket.create_connection((self._address.host, self._address.metrics), timeout=1):
                return True
            time.sleep(0.01)
        return False

    def wait(self) -> None:
        """Block until the server ends. Raises MachineError if it failed."""
        self._process.wait()
        if self._process.returncode and self._stop.alive:
            raise MachineError("\n  ".join([f"Triton ended with status {self._process.returncode}", *self._complaints]))

    def stop(self) -> None:
        """Let the requests under way finish, and then leave no process or file behind."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def as_json(self) -> dict[str, Any]:
        return {"http": self.http, "grpc": self.grpc, "metrics": self.metrics, "models": self.models}

    def __str__(self) -> str:
        lines = [f"Serving {name}: {description}" for name, description in self.models.items()]
        lines += [
            f"  HTTP     http://{self.http}/v2/models/{next(iter(self.models))}",
            f"  gRPC     {self.grpc}",
            f"  health   http://{self.http}/v2/health/ready",
            f"  metrics  http://{self.metrics}/metrics",
        ]
        if not ip_address(self._address.host).is_loopback:
            lines.append("Warning: it has no authentication or encryption, so expose it to a trusted network only")
        return "\n".join(lines)


def _run_and_log(
    command: list[str],
    folder: Path,
    environment: dict[str, str],
    complaints: deque[str],
    started: Future[subprocess.Popen[str]],
    ready: Future[bool],
) -> None:
    """The server gets its signal when the thread that started it ends, so that thread is this one."""
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        started.set_exception(MachineError(f"Can't start Triton: {error}"))
        return
    started.set_result(process)
    Thread(target=_sweep, args=(process,), daemon=True).start()
    with process:
        for line in process.stdout or ():
            is_complaint = not _ROUTINE.search(line)
            if is_complaint:
                complaints.append(line.rstrip())
            _LOG.log(logging.WARNING if is_complaint and ready.done() else logging.INFO, "%s", printable(line.rstrip()))
            if _READY in line and not ready.done():
                ready.set_result(True)
    if not ready.done():
        ready.set_result(False)


def _sweep(process: subprocess.Popen[str]) -> None:
    """End the backend's processes, which ignore SIGTERM, and outlive a server that crashed."""
    process.wait()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _end(started: Future[subprocess.Popen[str]], memory_prefix: str) -> None:
    if started.exception():
        return
    process = started.result()
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS + 5)
    finally:
        process.kill()
        _sweep(process)
        for region in Path("/dev/shm").glob(f"{memory_prefix}*"):
            region.unlink(missing_ok=True)
