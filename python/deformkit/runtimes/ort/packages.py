"""onnxruntime's two packages. Nothing here imports either, since a mix of them may not load."""

from importlib import metadata

from deformkit.core.errors import MachineError

_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
REINSTALL = f"Run: pip uninstall -y {' '.join(_PACKAGES)} && pip install onnxruntime-gpu"


def require_one_package() -> None:
    """The two install the same files, so in one folder the later has overwritten a part of the earlier."""
    found = [package for name in _PACKAGES for package in list(metadata.distributions(name=name))[:1]]
    if len(found) > len({package.locate_file("") for package in found}):
        versions = " and ".join(f"{package.name} {package.version}" for package in found)
        raise MachineError(f"{versions} are both installed, and overwrite each other's files. {REINSTALL}")
