"""What can be told from the built libraries about GPUs that no test runs on."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deformkit.core import library

PLANTED = r"""
#include <cstdio>
#include <cuda/ptx>
__global__ void copy(const void* map) {
  __shared__ alignas(128) char tile[128];
  __shared__ uint64_t arrived;
  namespace ptx = cuda::ptx;
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, map, {0, 0, 0, 0}, &arrived);
  printf("unsupported");
}
"""


@pytest.fixture(scope="module")
def cuobjdump():
    folders = [*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), os.environ["PATH"]]
    program = shutil.which("cuobjdump", path=os.pathsep.join(folders))
    assert program, "Run: pip install nvidia-cuda-cuobjdump"
    return program


def imports_of(path, cuobjdump):
    """The functions that a file's GPU code takes from the driver."""
    symbols = subprocess.run([cuobjdump, "--dump-elf-symbols", path], capture_output=True, text=True, check=True).stdout
    assert "ENTRY" in symbols
    return set(re.findall(r"^(?:STT_)?FUNC\s.*\sU\s+(\S+)$", symbols, re.MULTILINE))


def test_gpu_code_calls_nothing_in_the_driver(cuobjdump):
    """A `__cuda_syscall_*` costs gigabytes of stack, and `vprintf` is how CuTe says that it compiled a trap."""
    with_kernels = [path for path in Path(library.PATH).parent.glob("*.so") if b".nv_fatbin" in path.read_bytes()]
    assert Path(library.PATH) in with_kernels
    for path in with_kernels:
        assert not imports_of(path, cuobjdump), path


def test_planted_calls_are_seen(cuobjdump, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc on the PATH")
    (tmp_path / "planted.cu").write_text(PLANTED)
    subprocess.run(["nvcc", "-std=c++17", "-arch=sm_120", "-cubin", "planted.cu"], cwd=tmp_path, check=True)
    found = imports_of(tmp_path / "planted.cubin", cuobjdump)
    assert found == {"vprintf", "__cuda_syscall_cp_async_bulk_tensor_4d_tile_unicast"}
