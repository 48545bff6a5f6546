"""scikit-build-core, which also installs NVIDIA's compiler when the machine has none that is new enough."""

import os
import re
import shutil
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

OLDEST_NVCC = (12, 8)  # the first to know Blackwell
_PARTS = ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-runtime", "cuda-cccl")


def _compiler_packages() -> list[str]:
    if "CUDACXX" in os.environ:
        return []
    if nvcc := shutil.which("nvcc"):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
        release = re.search(r"release (\d+)\.(\d+)", banner)
        if release and tuple(map(int, release.groups())) >= OLDEST_NVCC:
            return []
    return [f"nvidia-{part}==13.0.*" for part in _PARTS]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler_packages()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler_packages()
