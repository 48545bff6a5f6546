"""The ways in which vendored and forked code may reach an operator, and what export does about what it can't follow."""

import copy
import functools
import sys
import types

import pytest
import torch
from torch import nn

import deformkit
from cases import assert_accurate
from deformkit.core.errors import InputError
from deformkit_torch import LeftAloneWarning, UnverifiedWarning, accelerate, export, ops, stand_in_extensions
from deformkit_torch.ops.host_tables import check_host_levels
from deformkit_torch.verification import compare_file
from upstream import operators_in

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning", "ignore:.*dynamic_axes"
)
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
LEVELS = [(3, 4), (2, 1)]
BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
SCALE = 1.0
calls = 0


def sample_levels(value, shapes, sampling_locations, attention_weights, padding="zeros"):
    """Attention under a name of its own, with a parameter more."""
    total = 0
    for level, (rows, size) in enumerate(zip(value.split([h * w for h, w in shapes], 1), shapes, strict=True)):
        planes = rows.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, tuple(map(int, size)))
        grid = 2 * sampling_locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = nn.functional.grid_sample(planes, grid, padding_mode=padding, align_corners=False)
        weights = attention_weights[:, :, :, level].transpose(1, 2).flatten(0, 1)
        total = total + (samples * weights.unsqueeze(1)).sum(3)
    return total.reshape(value.shape[0], -1, total.shape[2]).transpose(1, 2)


def multi_scale_deformable_attn_pytorch(value, shapes, locations, weights):
    """A fork that keeps the name, and changes the result at the borders only."""
    return AWAY[0](value, shapes, locations, weights, "border")


AWAY = [sample_levels]
package = types.ModuleType("package")
package.inner = types.ModuleType("package.inner")
package.inner.sample_levels, package.inner.package = sample_levels, package


def arguments(x):
    points = x[:, :6].reshape(-1, 2, 2, 2, 2, 3)
    return x.reshape(-1, 14, 2, 4), LEVELS, points[..., :2], points[..., 2]


def helper(x):
    return SCALE * sample_levels(*arguments(x))


class Direct(nn.Module):
    def forward(self, x):
        return sample_levels(*arguments(x)) + 1


class Decorated(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return torch.cat([helper(x) for _ in range(1)])


class Inherited(Direct):
    def forward(self, x):
        return 2 * super().forward(x)


class ThroughPackage(nn.Module):
    def forward(self, x):
        return self.attend(x)

    @staticmethod
    def attend(x):
        value, shapes, locations, weights = arguments(x)
        return package.inner.sample_levels(value, shapes, attention_weights=weights, sampling_locations=locations)


class Held(nn.Module):
    def __init__(self, core=sample_levels, **keywords):
        super().__init__()
        self.core = functools.partial(core, **keywords)

    def forward(self, x):
        return self.core(*arguments(x))


class InAList(nn.Module):
    def forward(self, x):
        return AWAY[0](*arguments(x))


class MSDeformAttn(InAList):
    pass


class Counting(nn.Module):
    def forward(self, x):
        global calls
        calls += 1
        return sample_levels(*arguments(x))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def x():
    return torch.randn(2, 14, 8, generator=torch.Generator().manual_seed(0))


def samples_with_torch(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return any(event.name == "aten::grid_sampler" for event in profile.events())


@pytest.mark.parametrize("cls", [Direct, Decorated, Inherited, ThroughPackage, Held])
def test_each_way_to_a_core_is_followed_in_the_one_model_only(cls, x):
    model, other = nn.Sequential(cls()), cls()
    report = accelerate(model)
    assert str(report) == f"Replaced sample_levels in {cls.__name__} with MSDeformAttn (0)"
    assert accelerate(model) == report and isinstance(model[0], cls)
    assert_accurate(model(x), other(x))
    assert not samples_with_torch(model, x) and not samples_with_torch(copy.deepcopy(model), x)
    assert samples_with_torch(other, x)


@pytest.mark.parametrize("cls", [Inherited, Decorated, Held])
def test_accelerated_model_compiles_to_our_operator(cls, x):
    model, graphs = cls(), []
    accelerate(model)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    assert_accurate(compiled(x), cls()(x))
    assert "deformkit.MSDeformAttn" in graphs[0] and "grid_sample" not in graphs[0]


def test_copied_function_sees_later_changes_to_its_globals(x, monkeypatch):
    model = Decorated()
    accelerate(model)
    before = model(x)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert torch.equal(model(x), 2 * before)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Held(multi_scale_deformable_attn_pytorch), "has been edited"),
        (Counting(), "assigns to a global"),
        (MSDeformAttn(), "calls no function that deformkit knows"),
    ],
)
def test_what_is_left_alone_has_its_reason(model, reason, x):
    report = accelerate(model)
    assert not report.replaced and [reason in site.reason for site in report.left_alone] == [True]
    assert samples_with_torch(model, x)


def test_forks_own_argument_sends_the_call_back_to_the_fork(x):
    model = Held(padding="border")
    expected = model(x)
    accelerate(model)
    with pytest.warns(LeftAloneWarning, match="is given padding"):
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize(("sign", "is_replaced"), [(1, True), (-1, False)])
def test_function_on_a_missing_extension_is_proven_on_the_stand_in(sign, is_replaced):
    class TINShiftFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, shift):
            output = torch.zeros_like(input)
            never_built.tin_shift_forward(input, sign * shift, output)  # noqa: F821
            return output

    report = accelerate(Lambda(lambda x: TINShiftFunction.apply(x, x)))
    assert (bool(report.replaced), bool(report.left_alone)) == (is_replaced, not is_replaced)


def test_extension_that_is_built_is_the_one_that_is_tested(monkeypatch):
    class TINShiftFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, shift):
            output = torch.zeros_like(input)
            edited.tin_shift_forward(input, shift, output)  # noqa: F821
            return output

    extension = types.SimpleNamespace(tin_shift_forward=lambda x, shift, output: output.copy_(x.roll(1, 1)))
    monkeypatch.setitem(globals(), "edited", extension)
    assert "edited" in accelerate(Lambda(TINShiftFunction.apply)).left_alone[0].reason


def test_stand_in_gives_way_to_a_built_extension_and_leaves_no_finder(tmp_path, monkeypatch):
    (tmp_path / "MultiScaleDeformableAttention.py").write_text("is_built = True")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    with stand_in_extensions():
        __import__("MultiScaleDeformableAttention")
    assert sys.modules.pop("MultiScaleDeformableAttention").is_built is True and sys.meta_path == finders


EDITS = {
    "clamp": "value = value.clamp(-1e9, 1e9)",
    "topk": "weights = weights * (weights >= weights.flatten(3).topk(min(99, weights[0, 0, 0].numel()))[0].min())",
    "nan_to_num": "locations = locations.nan_to_num()",
    "a cast to torch.float16": "weights = weights + (weights.half().float() - weights) / 1000",
    "gradients": "locations = locations.detach()",
    "not those of": "locations = 0.5 * locations + 0.5 * locations.data",
    "are not those": "value.requires_grad and value.register_hook(lambda gradient: gradient.clamp(-100, 100))",
    "at some sizes it computes": "value = 2 * value if value.shape[3] == 4 else value",
    "at some sizes it also": "value = value.relu() if locations.size(1) * len(value) > 900 else value",
    "some sizes it also runs relu": "value = value.relu() if len(value) > 900 else value",
    "some sizes it also runs tanh": "value = value.tanh() if int(value.shape[1]) > 900 else value",
    "some sizes it also runs sigmoid": "value = value.sigmoid() if locations.shape[1] / value.shape[1] > 90 else value",
    "the flag CLAMP": "value = value.clamp(-9, 9) if CLAMP else value",
    "in fp16": "value = value.clamp(-9, 9) if value.dtype == torch.float16 else value",
    "something other": "shapes, locations, weights = shapes, locations[..., :4, :], weights[..., :4]",
    "_local_scalar_dense": "value = value / 2 if value.sum().item() > 1e9 else value",
    None: "assert value.shape[1] == shapes.prod(1).sum() and weights.size(1) > 0; value = value.double().float()",
}


@pytest.mark.parametrize(("reason", "edit"), EDITS.items())
def test_edits_that_noise_does_not_show_are_kept(reason, edit, x):
    namespace = {"__name__": "fork", "torch": torch, "away": AWAY, "CLAMP": False}
    signature = "def ms_deform_attn_core_pytorch(value, shapes, locations, weights)"
    exec(f"{signature}:\n {edit}\n return away[0](value, shapes, locations, weights)", namespace)
    model = Held(namespace["ms_deform_attn_core_pytorch"])
    with torch.inference_mode():
        report = accelerate(model)
    assert [reason in site.reason for site in report.left_alone] == ([True] if reason else []), str(report)
    assert bool(report.replaced) == (reason is None)
    assert reason is None or samples_with_torch(model, x)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [(lambda g: g, ""), (lambda g: None, "gradients"), (lambda g: g / 10, "backward pass also runs div")],
)
def test_edits_to_a_functions_backward_pass_are_kept(edit, reason):
    class MSDeformAttnFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, shapes, starts, locations, weights, step):
            ctx.save_for_backward(value, shapes, starts, locations, weights)
            return never_built.ms_deform_attn_forward(value, shapes, starts, locations, weights, step)  # noqa: F821

        @staticmethod
        def backward(ctx, gradient):
            value, locations, weights = never_built.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)  # noqa: F821
            return value, None, None, edit(locations), weights, None

    report = accelerate(Lambda(MSDeformAttnFunction.apply))
    assert bool(report.replaced) == (not reason) and reason in str(report) and "never_built" not in globals()


@each_exporter
def test_edited_function_is_exported_as_it_is_with_a_warning(dynamo, x, tmp_path):
    with pytest.warns(LeftAloneWarning, match="edited"):
        export(Held(multi_scale_deformable_attn_pytorch), x, tmp_path / "m.onnx", dynamo=dynamo)
    assert operators_in(tmp_path / "m.onnx") == ["GridSample"] * 2


def test_function_out_of_reach_is_left_to_the_fusion(x, tmp_path):
    export(InAList(), x, tmp_path / "fused.onnx")
    assert operators_in(tmp_path / "fused.onnx") == ["MSDeformAttn"]
    assert max(compare_file(InAList(), 3 * x, tmp_path / "fused.onnx").values()) < 1e-5


class Stateful(Inherited):
    def __init__(self):
        super().__init__()
        self.held, self.cache = Held(), {}
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        x.mul_(2)
        self.count += 1
        self.size = self.cache["size"] = x.shape[1]
        torch.rand(1)
        return super().forward(x) + self.held(-x)


@each_exporter
@pytest.mark.parametrize("fails", [False, True])
def test_export_leaves_the_model_the_inputs_and_the_process_as_found(dynamo, fails, x, tmp_path):
    def state():
        modules = [(type(module), dict(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        # The warnings module and TorchDynamo keep names of their own in any module.
        names = {name: value for name, value in globals().items() if not name.startswith("__")}
        process = names, torch.get_rng_state().tolist(), torch._C._len_torch_function_stack()
        return modules, process, float(model.count), dict(model.cache), x.tolist()

    model = Stateful()
    before = state()
    if fails:
        with pytest.raises(InputError, match="exporter failed"):
            export(model, x[:, :13], tmp_path / "m.onnx", dynamo=dynamo)
    else:
        assert len(export(model, x, tmp_path / "m.onnx", dynamo=dynamo, **BATCH).verified) > 1
        assert operators_in(tmp_path / "m.onnx") == ["MSDeformAttn"] * 2
    assert state() == before


@pytest.mark.parametrize(
    "function", [lambda x: x / int(x.shape[0]), lambda x: x.reshape(int(x.shape[0]), 14, 8)], ids=["value", "shape"]
)
def test_frozen_dimension_is_caught_and_the_earlier_file_kept(function, x, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_text("earlier")
    with pytest.raises(InputError, match="agrees with torch on x:2x14x8, but not on x:1x14x8"):
        export(Lambda(function), x, path, dynamo=False, **BATCH)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"
    assert export(Lambda(function), x, path, dynamo=False, verify=False, **BATCH).verified == []


def test_branch_on_a_size_is_caught_under_the_dynamo_exporter(x, tmp_path):
    model = Lambda(lambda x: x + 1 if x.shape[0] > 1 else x - 1)
    with pytest.raises(InputError, match="but not on x:1x14x8"):
        export(model, x, tmp_path / "m.onnx", verify=x[:1], **BATCH)


def torch_int(number):
    return int(number)


def test_calls_that_would_fix_a_size_keep_it_dynamic(x, tmp_path):
    def forward(x):
        exec("assert x.abs().sum() > 0; assert not x.isnan().any()")  # out of reach of pytest's rewriting
        rows = x.shape[1]
        return x / len(x), torch.arange(torch_int(rows)), torch.linspace(0.5, rows, rows), torch.as_tensor([(rows, 2)])

    assert len(export(Lambda(forward), x, tmp_path / "m.onnx", dynamic_shapes=({0: "batch", 1: "rows"},)).verified) > 1


def test_second_shape_keeps_within_the_bounds_given(x, tmp_path):
    model, shapes = (
        Lambda(lambda x: x / len(x)),
        ({0: torch.export.Dim("batch", max=3), 1: torch.export.Dim("rows", min=14, max=15)},),
    )
    verified = export(model, x, tmp_path / "m.onnx", dynamic_shapes=shapes).verified
    assert [{item["x"][axis] for item in verified} for axis in (0, 1)] == [{1, 2, 3}, {14, 15}]


def test_axis_that_could_not_be_varied_is_named(x, tmp_path):
    with pytest.warns(UnverifiedWarning, match="only one size of axis 1 of 'x'"):
        export(Direct(), x, tmp_path / "m.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0, 1]})


def test_fork_that_differs_only_beyond_the_proof_is_noticed_at_export(x, tmp_path):
    def ms_deform_attn_core_pytorch(value, shapes, locations, weights):
        return AWAY[0](value, shapes, locations, weights) * (2 if f"{value.shape[1]}" == "14" else 1)

    with pytest.raises(InputError, match="but not on upstream's"):
        export(Held(ms_deform_attn_core_pytorch), x, tmp_path / "m.onnx", dynamo=False)


def test_ties_in_topk_raise_no_alarm_and_a_wrong_choice_does(tmp_path):
    def pick(largest):
        return Lambda(lambda x: x.gather(1, x.round().topk(40, 1, largest).indices))

    x, path = 2 * torch.randn(2, 300, generator=torch.Generator().manual_seed(0)), tmp_path / "m.onnx"
    export(pick(True), x, path, dynamo=False, **BATCH)
    assert not torch.equal(torch.tensor(deformkit.ort_session(path).run(None, {"x": x.numpy()})[0]), pick(True)(x))
    with pytest.raises(InputError, match="differs from the model"):
        compare_file(pick(False), x, path)
    assert list(tmp_path.iterdir()) == [path]


def test_operators_that_only_we_translate(tmp_path):
    def forward(x):
        return *x.cummax(1), *x.cummin(-1), torch.isin(x, x[0, 0]), torch.isin(x, x[0, 1], invert=True)

    x = torch.randint(9, (2, 6, 3), generator=torch.Generator().manual_seed(0))
    assert (
        len(export(Lambda(forward), x, tmp_path / "m.onnx", dynamic_shapes=({0: "batch", 1: "tokens"},)).verified) > 1
    )


@each_exporter
def test_uint8_mask_builds_in_tensorrt(dynamo, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from deformkit_torch.nn import MaskedConv2d

    inputs = torch.randn(1, 3, 4, 5), torch.randint(3, (1, 4, 5), dtype=torch.uint8) * 100
    export(MaskedConv2d(3, 2, 1), inputs, tmp_path / "m.onnx", dynamo=dynamo)
    assert deformkit.build(tmp_path / "m.onnx", tmp_path / "m.engine").plugin_layers == 1


WRONG_TABLES = [([(3, 4), (2, 2)], [0, 12]), ([(3, 4), (1, 1)], [0, 12]), (LEVELS, [0, 13])]


@pytest.mark.parametrize("op_type", ["MSDeformAttn", "FlashDeformAttn"])
def test_host_check_of_level_tables(op_type):
    value = torch.empty(2, 14, 2, 4, device="meta")
    check_host_levels(op_type, value, torch.tensor(LEVELS), torch.tensor([2, 0]))
    check_host_levels(op_type, value, torch.tensor(LEVELS), torch.empty(2, device="meta"))
    for table in WRONG_TABLES:
        with pytest.raises(InputError, match=f"{op_type}.*S = 14"):
            check_host_levels(op_type, value, *map(torch.tensor, table))


@pytest.mark.gpu
@pytest.mark.parametrize("convert", [list, torch.tensor])
def test_wrong_host_table_beside_cuda_values_is_an_error(convert, x):
    value, _, locations, weights = arguments(x.cuda())
    assert ops.ms_deform_attn(value, convert(LEVELS), convert([0, 12]), locations, weights).isfinite().all()
    for table in WRONG_TABLES:
        with pytest.raises(InputError, match="S = 14"):
            ops.ms_deform_attn(value, *map(convert, table), locations, weights)
        with pytest.raises(InputError, match="S = 14"):
            ops.flash_deform_attn(value, *map(convert, table), value.new_zeros(2, 3, 2, 6))
