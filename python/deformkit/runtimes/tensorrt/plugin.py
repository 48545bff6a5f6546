"""One IPluginV3, and one creator, for every operator in the table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

from deformkit.core import native_libraries
from deformkit.core.errors import DeformkitError, MachineError
from deformkit.kernel import BoundKernel
from deformkit.operators import OPERATORS, PLUGIN_NAMESPACE, PLUGIN_VERSION, Operator
from deformkit.runtimes.tensorrt import callback_errors, fields
from deformkit.runtimes.tensorrt.native_plugin import NativeCreator, plugin_library
from deformkit.runtimes.tensorrt.plugin_handle import PluginHandle
from deformkit.runtimes.tensorrt.rules import PluginRules
from deformkit.runtimes.tensorrt.sdk import IS_RTX, NAME, trt

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_registrations = ExitStack()
_retired: defaultdict[str, list["Plugin"]] = defaultdict(list)


def _reporting(callback: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """TensorRT's bindings turn an exception into a failure code, or for the workspace size into zero. Keep it."""

    @wraps(callback)
    def report_and_raise(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return callback(*args, **kwargs)
        except BaseException as error:
            callback_errors.report(error)
            raise

    return report_and_raise


def _new_plugin(rules: PluginRules, for_tensorrt: bool, tactic: int = 0) -> "PluginHandle | Plugin":
    """Only TensorRT gets a handle, because Python can't free one."""
    try:
        plugin = _retired[rules.description].pop() if for_tensorrt else Plugin(rules, for_tensorrt)
    except IndexError:
        plugin = Plugin(rules, for_tensorrt)
    plugin.set_tactic(tactic)
    return PluginHandle(plugin) if for_tensorrt else plugin


class Plugin(trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """A plugin's capabilities. TensorRT reaches them through a PluginHandle."""

    def __init__(self, rules: PluginRules, for_tensorrt: bool) -> None:
        for interface in Plugin.__bases__:
            interface.__init__(self)
        self.plugin_name = rules.kernel.operator.name
        self.plugin_namespace = PLUGIN_NAMESPACE
        self.plugin_version = PLUGIN_VERSION
        self.num_outputs = 1
        self.metadata_string = rules.description
        self.timing_cache_id = rules.timing_cache_id
        self.kernel, self._rules = rules.kernel, rules
        self._for_tensorrt = for_tensorrt
        self._tactic = 0
        self._bound: BoundKernel | None = None
        self._bound_for: list[Any] = []
        self._fields: fields.Fields | None = None

    def clone(self) -> "PluginHandle | Plugin":
        return _new_plugin(self._rules, self._for_tensorrt, self._tactic)

    def retire(self) -> None:
        self._bound = None
        _retired[self._rules.description].append(self)

    @_reporting
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [trt.DataType(self._rules.output_type(int(input_types[0])))]

    @_reporting
    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expressions: Any) -> list[Any]:
        multiply = partial(expressions.operation, trt.DimensionOperation.PROD)
        return [trt.DimsExprs(self.kernel.output_shape(inputs, multiply, expressions.constant))]

    @_reporting
    def supports_format_combination(self, position: int, in_out: Sequence[Any], input_count: int) -> bool:
        return self._rules.supports_format([tensor.desc for tensor in in_out], position, input_count)

    @_reporting
    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.get_workspace_size(inputs, outputs)  # fails here, where TensorRT takes notice

    @_reporting
    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return self._rules.check_profile([*inputs, *outputs])

    def get_valid_tactics(self) -> list[int]:
        return list(range(1, self.kernel.timed_tactic_count + 1))

    @_reporting
    def get_fields_to_serialize(self) -> Any:
        if self._fields is None:
            self._fields = fields.Fields(self.kernel.operator, self._rules.serialized_fields)
        return self._fields.collection

    def attach_to_context(self, context: Any) -> "PluginHandle | Plugin":
        return self.clone()

    @_reporting
    def set_tactic(self, tactic: int) -> None:
        self._rules.check_tactic(tactic)
        self._tactic = tactic

    @_reporting
    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """TensorRT calls this before an enqueue whose shapes or addresses are new."""
        previous, self._bound = self._bound, None  # after a failure, no enqueue may run on the old shapes
        descs = [*inputs, *outputs]
        key = [(desc.type, desc.format, tuple(desc.dims)) for desc in descs]
        self._bound = previous if previous is not None and key == self._bound_for else self._rules.bind(descs)
        self._bound_for = key

    @_reporting
    def enqueue(
        self, input_descs: Any, output_descs: Any, inputs: list[int], outputs: list[int], workspace: int, stream: int
    ) -> None:
        if self._bound is None:
            raise DeformkitError(f"{self.plugin_name} can't run, because its input shapes were refused or never set")
        self._bound.run_cuda(inputs, outputs[0], workspace, stream, self._tactic)


class Creator(trt.IPluginCreatorV3One):
    def __init__(self, operator: Operator, for_tensorrt: bool = False) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = operator.name
        self.plugin_namespace = PLUGIN_NAMESPACE
        self.plugin_version = PLUGIN_VERSION
        self._operator, self._for_tensorrt = operator, for_tensorrt
        self._names = fields.Fields(operator, {attribute.name: [] for attribute in operator.attributes})
        self.field_names = self._names.collection

    @_reporting
    def create_plugin(self, name: str, collection: Any, phase: Any) -> PluginHandle | Plugin:
        serialized = phase == trt.TensorRTPhase.RUNTIME
        return _new_plugin(PluginRules(self._operator.name, collection or (), serialized), self._for_tensorrt)


@cache
def _python_creators(for_tensorrt: bool) -> dict[str, Creator]:
    """Cached because the registry does not own its creators."""
    return {name: Creator(operator, for_tensorrt) for name, operator in OPERATORS.items()}


def creator_of(op_type: str) -> Creator | NativeCreator:
    """The creator that `register_plugins` would choose, in a form whose plugins Python can call."""
    if native_libraries.TENSORRT.in_use():
        return NativeCreator(op_type)
    return _python_creators(for_tensorrt=False)[op_type]


def register_plugins() -> None:
    """Add deformkit's plugins to TensorRT's registry, before your own code parses a model or loads an engine.

    They are those of libdeformkit_trt.so if it was built, and Python plugins otherwise.
    It may be called again, and leaves in place any plugin of the same name that is already registered.
    """
    if IS_RTX:
        native_libraries.RTX_ALIAS.load()
    registry = trt.get_plugin_registry()
    registered = {(creator.name, creator.plugin_version, creator.plugin_namespace) for creator in registry.all_creators}
    missing = [name for name in OPERATORS if (name, PLUGIN_VERSION, PLUGIN_NAMESPACE) not in registered]
    library = plugin_library() if native_libraries.TENSORRT.in_use() else None
    if library and len(missing) == len(OPERATORS):  # TensorRT loads all of a library's plugins or none
        if (handle := registry.load_library(str(library))) is None:
            raise MachineError(f"{NAME} could not load {library}. Set DEFORMKIT_ADAPTERS=python to do without it")
        _registrations.callback(registry.deregister_library, handle)
        return
    for creator in map(_python_creators(for_tensorrt=True).get, missing):
        registry.register_creator(creator, PLUGIN_NAMESPACE)
        _registrations.callback(registry.deregister_creator, creator)


def deregister_plugins() -> None:
    """Undo `register_plugins`, so that another adapter or library can take the plugins' names."""
    _registrations.close()
