"""Run one node's plugin on the GPU, in every tactic and layout that TensorRT might choose."""

from deformkit.comparing.compare import Outcome, Status
from deformkit.comparing.nodes import compare_node
from deformkit.comparing.reference import NodeRun
from deformkit.core.errors import DeformkitError
from deformkit.runtimes.cuda.driver import Gpu
from deformkit.runtimes.numpy_kernels import specs_of
from deformkit.runtimes.tensorrt.plugin_host import PluginContext, PluginHost


def check_plugin(run: NodeRun, gpu: Gpu, tolerance: float) -> Outcome:
    """The first failure, or else the largest error."""
    specs = specs_of(run.inputs)
    outcomes = []
    for channels_last, layout in ((False, "row-major"), (True, "channels last")):
        host = PluginHost(run.node.kernel, specs, channels_last)
        if channels_last and host.is_linear:
            continue
        with gpu:
            context = PluginContext(host, gpu)
            for tactic in host.tactics:
                try:
                    context.plugin.set_tactic(tactic)
                    context.set_inputs(run.inputs, specs)
                    context.enqueue()
                    outcome = compare_node(run, context.output(), tolerance)
                except DeformkitError as error:
                    outcome = Outcome(Status.FAILED, str(error))
                if outcome.status == Status.FAILED:
                    return outcome._replace(detail=f"tactic {tactic}, {layout}: {outcome.detail}")
                outcomes.append(outcome)
    worst = max(outcomes, key=lambda outcome: outcome.relative_error or 0.0)
    return worst._replace(detail=f"{worst.detail}, runs: {len(outcomes)}")
