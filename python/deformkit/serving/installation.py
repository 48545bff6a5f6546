"""Find the Triton server of nvidia-pytriton, and give its python backend this interpreter."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

from deformkit.core.errors import MachineError

_STUB = "triton_python_backend_stub"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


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
    trial = subprocess.run([stub], capture_output=True, text=True, env=backend_environment(root), check=False)
    if trial.returncode != 1:  # how it says that it started, and wants arguments
        raise MachineError(
            f"Triton's python backend can't start ({trial.stderr.strip()}). It needs Python's shared library: "
            f"on Debian and Ubuntu, run: apt install libpython{_PYTHON}"
        )
    return root


def backend_environment(root: Path) -> dict[str, str]:
    """The backend embeds an interpreter, which has to find this one's shared library and not the system's."""
    own = (root.parents[1] / "nvidia_pytriton.libs", os.getenv("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR"))
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, own)))}


def assemble_backend(root: Path, folder: Path) -> None:
    """The python backend for this version of Python. The wheel keeps each version's stub elsewhere."""
    folder.mkdir(parents=True)
    for path in (root / "backends" / "python").glob("*.*"):
        (folder / path.name).symlink_to(path)
    (folder / _STUB).symlink_to(root / "python_backend_stubs" / _PYTHON / _STUB)


def mirror_interpreter(folder: Path) -> Path:
    """A Python that finds what this one finds. The backend's is isolated from PYTHONPATH and the user's packages."""
    venv.create(folder, symlinks=True)
    paths = [os.fsencode(Path(path).absolute()) for path in sys.path]
    sites = [os.fsencode(path) for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path]
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "deformkit.pth").write_text(
        f"import os, site, sys; sys.path[:] = map(os.fsdecode, {paths!r}); "
        f"list(map(site.addsitedir, map(os.fsdecode, {sites!r})))\n"  # for the hooks of editable installs
    )
    return folder / "bin" / "python"
