"""libdeformkit_trt.so as a program without deformkit's Python meets it: loaded, preloaded and embedded."""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import deformkit
from adapters import ADAPTERS, choose_plugins, exports_of, require_library
from deformkit import InputError, MachineError
from deformkit.core import native_libraries
from deformkit.operators import OPERATORS
from model_files import (
    DEFORMABLE_SHAPES,
    deformable_model,
    import_tensorrt,
    plain_model,
    require,
    run_python,
    save,
)

trt = import_tensorrt()

from deformkit.runtimes.tensorrt import engine, sdk  # noqa: E402
from deformkit.runtimes.tensorrt.host_code import has_host_code  # noqa: E402

PRODUCTS = [name for name in ("tensorrt", "tensorrt_rtx", "tensorrt_lean_bindings") if sdk.is_installed(name)]
LIST_PLUGINS = """if True:
    import ctypes, importlib, sys
    import numpy as np
    trt = importlib.import_module(sys.argv[1])
    logger = trt.Logger()
    runtime = trt.Runtime(logger) if "rtx" in sys.argv[1] else None  # the others start only with a GPU
    registry = trt.get_plugin_registry()
    {load}
    names = [creator.name for creator in registry.all_creators if creator.plugin_namespace == "ai.deformkit"]
    print("plugins of", trt.__version__, *names, flush=True)
    given = dict(format_version=[1], psa_type=[0], mask_size=[3, 5])
    for extra in ({{}}, dict(masksize=[3, 5])) if names else ():
        made = [trt.PluginField(k, np.array(v, "i"), trt.PluginFieldType.INT32) for k, v in (given | extra).items()]
        creator = registry.get_creator("PSAMask", "1", "ai.deformkit")
        plugin = creator.create_plugin("layer", trt.PluginFieldCollection(made), trt.TensorRTPhase.RUNTIME)
        assert (plugin is None) == bool(extra)
    assert not any(name.startswith(("deformkit", "torch")) for name in sys.modules)
"""


@pytest.fixture
def library():
    return require_library(native_libraries.TENSORRT)


def test_it_exports_only_its_entry_points_and_needs_only_the_systems_libraries(library):
    assert sorted(exports_of(library)) == ["getCreators", "setDeformkitErrorHandler", "setLoggerFinder"]
    needed = set(
        re.findall(r"NEEDED.*\[lib([^.]+)", subprocess.check_output(["readelf", "--dynamic", library], text=True))
    )
    assert needed <= {"stdc++", "m", "gcc_s", "c", "dl", "rt", "pthread"}


@pytest.mark.parametrize("route", ["loadLibrary", "dlopen", "LD_PRELOAD", "loadLibrary_then_dlopen"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_way_to_load_it(product, route, library, tmp_path, monkeypatch):
    if product == trt.__name__ and sdk.PLUGIN_OBSTACLE:
        pytest.skip(sdk.PLUGIN_OBSTACLE)
    folder = tmp_path / "dossier à part"
    folder.mkdir()
    for source in (library, native_libraries.TENSORRT_REGISTER.require()):
        (folder / source.name).write_bytes(source.read_bytes())
    shim = tmp_path / "link.so"  # LD_PRELOAD can't hold a space
    shim.symlink_to(folder / native_libraries.TENSORRT_REGISTER.file_name)
    steps = {
        "loadLibrary": f"assert registry.load_library({str(folder / library.name)!r})",
        "dlopen": f"ctypes.CDLL({str(shim)!r}, ctypes.RTLD_LOCAL)",
        "LD_PRELOAD": "pass",
    }
    if route == "LD_PRELOAD":
        monkeypatch.setenv("LD_PRELOAD", str(shim))
        libraries = find_spec(f"{product.removesuffix('_bindings')}_libs")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(libraries.origin).parent) if libraries else "", os.pathsep)
    result = run_python("-c", LIST_PLUGINS.format(load="; ".join(map(steps.get, route.split("_then_")))), product)
    assert result.returncode == 0, result.stderr
    version, *names = re.search(r"^plugins of (.*)", result.stdout, re.MULTILINE)[1].split()
    wanted = re.search(r"libnvinfer\.so\.(\d+) was not found.*headers", result.stderr)
    if wanted and wanted[1] != ("11" if "rtx" in product else version.split(".")[0]):
        pytest.skip(f"the library was built with the headers of TensorRT {wanted[1]}, and says so to {version}")
    assert sorted(names) == sorted(OPERATORS), result.stderr
    assert "not registered" not in result.stderr
    assert "deformkit: PSAMask: there is no attribute 'masksize'" in result.stdout + result.stderr


def build_embedded(model, tmp_path, shapes):
    require("build", "plugins")
    deformkit.build(save(model, tmp_path / "m.onnx"), tmp_path / "m.engine", shapes, embed_plugins=True)
    return tmp_path / "m.engine"


@pytest.fixture(params=ADAPTERS)
def embedded(request, library, tmp_path, monkeypatch):
    for _ in choose_plugins(request.param, monkeypatch):
        yield build_embedded(deformable_model(), tmp_path, DEFORMABLE_SHAPES)


def test_an_embedded_library_brings_its_plugins_to_a_process_that_has_none(embedded, library):
    """TensorRT loads the library before it turns to the GPU, so this needs none."""
    assert library.read_bytes() in embedded.read_bytes()
    script = f"""if True:
        import sys, {trt.__name__} as trt
        runtime = trt.Runtime(trt.Logger())
        runtime.engine_host_code_allowed = True
        runtime.deserialize_cuda_engine(open(sys.argv[1], "rb").read())
        print(*(creator.name for creator in runtime.get_plugin_registry().all_creators))
    """
    result = run_python("-c", script, embedded)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()[-1].split()) == sorted(OPERATORS)


def test_host_code_is_loaded_only_when_allowed(embedded, monkeypatch):
    with pytest.raises(InputError, match=r"holds a library of host code.*DEFORMKIT_ALLOW_HOST_CODE=1"):
        deformkit.Engine(embedded)
    runtimes, make = [], trt.Runtime
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtimes.append(make(logger)) or runtimes[-1])
    for allowed in (False, True):  # TensorRT itself is held back too, whatever the search of the file finds
        engine._deserialize(embedded.read_bytes(), allowed)
        assert len(runtimes[-1].get_plugin_registry().all_creators) == (len(OPERATORS) if allowed else 0)


@pytest.mark.parametrize(("variable", "keyword"), [("1", False), ("0", True)])
def test_either_permission_gets_past_the_refusal(variable, keyword, embedded, monkeypatch):
    def no_gpu(device):
        raise MachineError("reached the GPU")

    monkeypatch.setattr(engine, "Gpu", no_gpu)
    monkeypatch.setenv("DEFORMKIT_ALLOW_HOST_CODE", variable)
    with pytest.raises(MachineError, match="reached the GPU"):
        deformkit.Engine(embedded, allow_host_code=keyword)


def test_an_engine_without_plugin_layers_gets_no_library(tmp_path):
    assert not has_host_code(build_embedded(plain_model(), tmp_path, {"x": (1, 3, 8, 8)}).read_bytes())


def test_without_the_library_embedding_and_the_doctor_say_how_to_get_it(tmp_path, monkeypatch):
    require("build", "plugins")
    monkeypatch.delenv("DEFORMKIT_ADAPTERS", raising=False)
    monkeypatch.setattr(native_libraries.NativeLibrary, "path", None)
    with pytest.raises(MachineError, match=r"libdeformkit_trt\.so was not built.*TensorRT_ROOT"):
        build_embedded(deformable_model(), tmp_path, DEFORMABLE_SHAPES)
    findings = deformkit.doctor().findings
    assert "TensorRT_ROOT" in findings["native-trt"].detail
    assert findings["onnxruntime"].works
