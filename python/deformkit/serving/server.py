"""Start and stop the Triton server that nvidia-pytriton ships."""

import logging
import os
import re
import signal
import subprocess
import sys
import time
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any, NoReturn, Self

from deformkit.core.errors import InputError, MachineError
from deformkit.core.text import printable
from deformkit.runtimes.base import CUDA
from deformkit.serving import WARNING_PREFIX
from deformkit.serving.address import Address, choose_address
from deformkit.serving.installation import (
    assemble_backend,
    backend_environment,
    mirror_interpreter,
)

START_SECONDS = 600
GRACE_SECONDS = 5  # for requests that are under way when the server is told to stop
_LOG = logging.getLogger("deformkit.triton")
_POLL_SECONDS = 0.05
# Its log's information and tables, what it says of a machine without a GPU, and of an end with idle clients.
_ROUTINE = re.compile(r"^I\d{4} |^[+|\n]|pinned system memory|CudaDriverHelper|^Signal \(15\)|Exit timeout expired")
_LOAD_FAILURE = re.compile(r"(failed to load '.*?)(\\n\\nAt:|\"$)")  # without its traceback
_NEEDS_MACHINE = re.compile("MachineError|no GPUs are available")
# prctl(PR_SET_PDEATHSIG, SIGTERM), so that the server also ends if this process is killed.
_LAUNCHER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass
class _State:
    """What a server shares with its threads, which must not keep the server itself from being collected."""

    models: dict[str, str]
    complaints: deque[str] = field(default_factory=lambda: deque(maxlen=20))
    started: Future[subprocess.Popen[str]] = field(default_factory=Future)
    is_ready: bool = False
    stopping: Event = field(default_factory=Event)
    failure: str | None = None


class Server:
    """A running server, whose models are ready. It stops at the end of a `with` block, or of the program.

    `http`, `grpc` and `metrics` are its addresses, as HOST:PORT. By a model's name, `models` describes it and
    `devices` says "cpu" or "cuda".
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self.http, self.grpc, self.metrics = (f"{address.host}:{port}" for port in address[1:])
        self.models: dict[str, str] = {}
        self.devices: dict[str, str] = {}
        self._state = _State(self.models)
        self._cleanup = ExitStack()
        self._stop = weakref.finalize(self, self._cleanup.close)
        self._folder = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="deformkit-")))
        self.repository = self._folder / "models"

    def start(self, root: Path, timeout: float) -> None:
        """Serve `repository`, and return when its models are ready."""
        assemble_backend(root, self._folder / "backends" / "python")
        state, memory_prefix, on_gpu = self._state, f"{self._folder.name}-", CUDA in self.devices.values()
        command = [
            *(sys.executable, "-I", "-S", "-c", _LAUNCHER, str(root / "bin" / "tritonserver")),
            # Relative, because the backend passes both through a shell without quoting them.
            *("--model-repository=models", "--backend-directory=backends", "--disable-auto-complete-config"),
            f"--backend-config=python,shm-region-prefix-name={memory_prefix}",
            f"--id={self._folder.name}",
            f"--exit-timeout-secs={GRACE_SECONDS}",
            f"--allow-gpu-metrics={str(on_gpu).lower()}",
        ]
        for service, port in zip(Address._fields[1:], self._address[1:], strict=True):
            command += [f"--{service}-address={self._address.host}", f"--{service}-port={port}"]
        environment = backend_environment(root) | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        environment["PYTHONEXECUTABLE"] = str(mirror_interpreter(self._folder / "interpreter"))
        log = Thread(target=_run_and_log, args=(command, self._folder, environment, state), daemon=True)
        log.start()
        self._cleanup.callback(_end, state, memory_prefix)
        self._process, deadline = state.started.result(), time.monotonic() + timeout
        while not self._is_ready():
            if self._process.poll() is not None:
                log.join(GRACE_SECONDS)
                self._explain_failed_start()
            if time.monotonic() > deadline:
                late = (
                    f"Triton was not ready after {timeout:g} seconds. See why with --verbose, or raise --start-timeout"
                )
                raise MachineError("\n  ".join([late, *state.complaints]))
            time.sleep(_POLL_SECONDS)
        state.is_ready = True
        Thread(target=_watch_backends, args=(self._process, state), daemon=True).start()

    def _is_ready(self) -> bool:
        """Metrics start last, after gRPC and HTTP. The name tells this server from another that took its port."""
        host, http, _, metrics = self._address
        try:
            _get(host, http, "/v2/health/ready")
            _get(host, metrics, "/metrics")
            return self._folder.name.encode() in _get(host, http, "/v2")
        except (OSError, HTTPException):
            return False

    def _explain_failed_start(self) -> NoReturn:
        choose_address(*self._address)  # another program may have taken a port since
        complaints = list(self._state.complaints)
        failures = [match[1] for line in complaints if (match := _LOAD_FAILURE.search(line))]
        causes = failures or complaints or ["It gave no reason. --verbose shows its whole log"]
        message = "\n  ".join(["Triton did not start:", *causes])
        raise (MachineError if _NEEDS_MACHINE.search(message) else InputError)(message)

    def wait(self) -> None:
        """Block until the server ends. Raises MachineError if it failed, or lost the process of a model."""
        status = self._process.wait()
        if (status or self._state.failure) and self._stop.alive:
            cause = self._state.failure or f"Triton ended with status {status}"
            raise MachineError("\n  ".join([cause, *self._state.complaints]))

    def stop(self) -> None:
        """Let the requests under way finish, and then leave no process or file behind."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def as_json(self) -> dict[str, Any]:
        addresses = {"http": self.http, "grpc": self.grpc, "metrics": self.metrics}
        return {**addresses, "models": self.models, "devices": self.devices}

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


def _get(host: str, port: int, path: str) -> bytes:
    with closing(HTTPConnection(host, port, timeout=1)) as connection:
        connection.request("GET", path)
        if (response := connection.getresponse()).status != 200:
            raise HTTPException(response.status)
        return response.read()


def _status(pid: int) -> tuple[bool, int | None]:
    """Whether a process is alive, and its parent."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return False, None
    return state != b"Z", int(parent)


def _watch_backends(process: subprocess.Popen[str], state: _State) -> None:
    """Triton stays ready when a model's process has died, and fails each of its requests. So end the server."""
    everyone = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    backends = [pid for pid in everyone if _status(pid)[1] == process.pid]
    while all(_status(pid) == (True, process.pid) for pid in backends):
        if state.stopping.wait(4 * _POLL_SECONDS):
            return
    if not state.stopping.is_set() and _status(process.pid)[0]:
        state.failure = "A model's process died, as it may when memory runs out, so the server was stopped"
        _LOG.error("Stopping Triton, which has lost the process of a model")
        _terminate(process)


def _run_and_log(command: list[str], folder: Path, environment: dict[str, str], state: _State) -> None:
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
        state.started.set_exception(MachineError(f"Can't start Triton: {error}"))
        return
    state.started.set_result(process)
    Thread(target=_sweep, args=(process,), daemon=True).start()
    with process:
        for line in process.stdout or ():
            _note(line.rstrip(), not _ROUTINE.search(line), state)


def _note(line: str, is_complaint: bool, state: _State) -> None:
    name, _, warning = line.removeprefix(WARNING_PREFIX).partition(": ")
    if line.startswith(WARNING_PREFIX) and name in state.models:
        if warning not in state.models[name]:
            state.models[name] += f"\nWarning: {printable(warning)}"
    elif is_complaint:
        state.complaints.append(line)
    _LOG.log(logging.WARNING if is_complaint and state.is_ready else logging.INFO, "%s", printable(line))


def _sweep(process: subprocess.Popen[str]) -> None:
    """End the backend's processes, which ignore SIGTERM, and outlive a server that crashed."""
    process.wait()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _terminate(process: subprocess.Popen[str]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS + 5)
    finally:
        process.kill()
        _sweep(process)


def _end(state: _State, memory_prefix: str) -> None:
    state.stopping.set()
    if state.started.exception():
        return
    try:
        _terminate(state.started.result())
    finally:
        for region in Path("/dev/shm").glob(f"{memory_prefix}*"):
            region.unlink(missing_ok=True)
