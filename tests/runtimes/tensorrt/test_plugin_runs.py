"""Each plugin on the GPU, made from its serialized fields and called as TensorRT would, against onnxruntime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from adapters import ADAPTERS, choose_plugins
from cases import BASIC_CASES, CASES_BY_ID, FLOAT_DTYPES, case_id
from model_files import DEFORMABLE_SHAPES, case_model, deformable_model, import_tensorrt, save

trt = import_tensorrt()

import deformkit  # noqa: E402
from deformkit.checking.plugins import check_plugin  # noqa: E402
from deformkit.checking.report import Stage  # noqa: E402
from deformkit.comparing.compare import (  # noqa: E402
    Status,
    compare,
    node_tolerance,
)
from deformkit.comparing.reference import Kernels  # noqa: E402
from deformkit.graph.model_file import load_model  # noqa: E402
from deformkit.runtimes.cuda.driver import Gpu, Graph  # noqa: E402
from deformkit.runtimes.numpy_kernels import specs_of  # noqa: E402
from deformkit.runtimes.tensorrt.native_plugin import NativePlugin  # noqa: E402
from deformkit.runtimes.tensorrt.plugin import Plugin  # noqa: E402
from deformkit.runtimes.tensorrt.plugin_host import PluginContext, PluginHost  # noqa: E402

pytestmark = pytest.mark.gpu

AWKWARD_CASES = [
    CASES_BY_ID[name]
    for name in (
        *("dcnv4-unequal_pairs", "msda-per_level_uneven", "flash-encoder", "tin_shift-odd_hw"),
        *("deform_conv-unequal_pairs", "deform_conv-kernel_4", "deform_conv-kernel_7", "deform_conv-v1"),
        *("deform_conv-crossed_groups", "masked_conv-unequal_pairs", "masked_conv-kernel_4", "masked_conv-groups"),
    )
]


@pytest.fixture(params=ADAPTERS, autouse=True)
def adapter(request, monkeypatch):
    yield from choose_plugins(request.param, monkeypatch)


@pytest.fixture
def gpu():
    with Gpu() as device:
        yield device


def ort_run(path, feed):
    _, (run,) = Kernels(load_model(path)).observe(feed)
    return run


def case_run(case, tmp_path, dtype=torch.float16, coordinate_dtype=None):
    _, feed = case_model(case, tmp_path / "m.onnx", dtype, coordinate_dtype)
    return ort_run(tmp_path / "m.onnx", feed)


def tolerance(run):
    return node_tolerance(run.node.kernel.operator.name, run.node.dtypes[0])


def assert_agrees(output, run):
    outcome = compare(output, run.output, tolerance(run))
    assert outcome.status == Status.PASSED, outcome.detail


def attach(run, gpu, host=None):
    context = PluginContext(host or PluginHost(run.node.kernel, specs_of(run.inputs)), gpu)
    context.set_inputs(run.inputs, specs_of(run.inputs))
    return context


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("case", BASIC_CASES + AWKWARD_CASES, ids=case_id)
def test_every_tactic_and_format(case, dtype, tmp_path, gpu):
    run = case_run(case, tmp_path, dtype, torch.float32 if case in AWKWARD_CASES else None)
    outcome = check_plugin(run, gpu, tolerance(run))
    assert outcome.status == Status.PASSED, outcome.detail
    operator = run.node.kernel.operator
    assert outcome.detail.endswith(f"runs: {(operator.tactic_count + 1) * (1 + operator.channels_last)}")


@pytest.mark.parametrize("channels_last", [False, True])
def test_shape_changes_within_the_workspace_of_the_max_shapes(channels_last, tmp_path, gpu):
    path = save(deformable_model(np.float16), tmp_path / "m.onnx")
    random = np.random.default_rng(0)
    shapes = [(3, 8, 20, 24), (1, 8, 3, 5), (2, 8, 20, 7), (3, 8, 20, 24)]
    runs = [ort_run(path, {"x": random.standard_normal(shape).astype(np.float16)}) for shape in shapes]
    context = PluginContext(PluginHost(runs[0].node.kernel, specs_of(runs[0].inputs), channels_last), gpu)
    for run in runs:
        context.set_inputs(run.inputs, specs_of(run.inputs))
        context.enqueue()
        assert_agrees(context.output(), run)


@pytest.mark.parametrize("name", ["dcnv4-empty", "msda-empty_queries", "deform_conv-empty", "masked_conv-empty"])
def test_empty_tensors(name, tmp_path, gpu):
    run = case_run(CASES_BY_ID[name], tmp_path)
    context = attach(run, gpu)
    context.enqueue()
    assert context.output().shape == run.output.shape


@pytest.mark.parametrize("case", BASIC_CASES, ids=case_id)
def test_graph_capture(case, tmp_path, gpu):
    run = case_run(case, tmp_path)
    context = attach(run, gpu)
    graph = Graph(context.stream, context.enqueue)
    for _ in range(2):
        graph.launch()
        assert_agrees(context.output(), run)


@pytest.mark.parametrize("name", ["deform_conv-tiles", "masked_conv-tiles"])
def test_several_contexts_at_once_keep_their_own_shapes(name, tmp_path, gpu):
    run = case_run(CASES_BY_ID[name], tmp_path)
    host = PluginHost(run.node.kernel, specs_of(run.inputs))
    roles = [item.name for item in run.node.kernel.operator.inputs]

    def work(batch):
        inputs = [a if role in ("weight", "bias") else a[:batch] for role, a in zip(roles, run.inputs, strict=False)]
        part = run._replace(inputs=inputs, output=run.output[:batch])
        with gpu:
            context = attach(part, gpu, host)
            for _ in range(20):
                context.enqueue()
            assert_agrees(context.output(), part)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, [1, 2, 3] * 2))


def skip_the_launch(enqueue, self, *args):
    pass


def drop_the_last_image(enqueue, self, input_descs, output_descs, *args):
    descs = [trt.PluginTensorDesc() for _ in range(4)]
    for index, (copy, desc) in enumerate(zip(descs, [*input_descs, *output_descs], strict=True)):
        copy.type, copy.format = desc.type, desc.format
        copy.dims = desc.dims if index == 2 else (desc.dims[0] - 1, *desc.dims[1:])
    self.on_shape_change(descs[:-1], descs[-1:])
    enqueue(self, descs[:-1], descs[-1:], *args)


@pytest.mark.parametrize("fault", [None, skip_the_launch, drop_the_last_image])
def test_check_runs_the_plugins_and_catches_their_faults(fault, adapter, tmp_path, monkeypatch):
    if fault:
        plugin = Plugin if adapter == "python" else NativePlugin
        enqueue = plugin.enqueue
        monkeypatch.setattr(plugin, "enqueue", lambda *args: fault(enqueue, *args))
    report = deformkit.check(save(deformable_model(), tmp_path / "m.onnx"), shapes=DEFORMABLE_SHAPES)
    assert [row.status for row in report.of(Stage.PLUGINS)] == [Status.FAILED if fault else Status.PASSED] * 5, report
    assert (report.stage_status(Stage.BODIES), report.exit_status) == (Status.PASSED, 1 if fault else 0)
