"""Engines that run on the CPU, in their own precision, and can have a fault planted in them."""

import onnx_ir as ir

from deformkit import MachineError
from deformkit.comparing.reference import Kernels
from deformkit.graph.cutting import by_name, tapped
from deformkit.graph.model_file import validated
from deformkit.runtimes import Settings
from deformkit.runtimes.ort.runtime import OrtRuntime
from deformkit.runtimes.tensorrt.note import read_note
from model_files import import_tensorrt

import_tensorrt()


class StandIn:
    """Takes the place of TensorRT's builder and of the runner.

    Each engine that computes the tensor `at` passes it through a new `make_fault()`, as if its kernel were wrong.
    `spoil_outputs` changes the outputs of every run.
    """

    def __init__(self, monkeypatch, at=None, make_fault=None, spoil_outputs=None):
        self.at, self.make_fault, self.spoil_outputs = at, make_fault, spoil_outputs or dict
        self.can_build, self.built = True, []
        monkeypatch.setattr("deformkit.runtimes.tensorrt.builder.build_engine", self.build)
        monkeypatch.setattr("deformkit.runtimes.tensorrt.runtime.open_file", self.open)

    def build(self, source, profiles, *options):
        if not self.can_build:
            raise MachineError("This stand-in builds no more")
        self.built.append((source, profiles))
        return str(len(self.built) - 1).encode()

    def open(self, path, settings=None):
        source, profiles = self.built[int(path.read_text())]
        engine, note = OrtRuntime(source, Settings("cpu")), read_note(source.model.graph.name)
        engine.profiles, engine.precision, engine.tf32 = profiles, note.precision, note.tf32
        is_faulty = self.at in by_name(source) and by_name(source)[self.at].producer()
        run = self._faulty(source) if is_faulty else self._right(source)
        engine.run = lambda feed: self.spoil_outputs(run(feed))
        return engine

    def _right(self, source):
        session = Kernels(source, True)
        return lambda feed: session.evaluate(feed).outputs

    def _faulty(self, source):
        before, fault, model = Kernels(tapped(source, [self.at]), True), self.make_fault(), source.copy()
        value = by_name(model)[self.at]
        model.model.graph.inputs.append(planted := ir.val("planted", value.dtype or ir.DataType.FLOAT))
        for node, index in value.uses():
            node.replace_input_with(index, planted)
        after = Kernels(validated(model.path, model.model), True)

        def run(feed):
            wrong = fault(before.evaluate(feed).outputs[self.at])
            outputs = after.evaluate({**feed, "planted": wrong}).outputs
            return {name: wrong if name == self.at else array for name, array in outputs.items()}

        return run
