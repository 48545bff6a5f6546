"""The runtime that the passes are given for their trial runs."""

import numpy as np

from deformkit.core.shapes import format_shapes
from deformkit.graph.model_file import ModelFile
from deformkit.runtimes.base import CPU, Arrays, Settings
from deformkit.runtimes.ort.runtime import OrtRuntime
from deformkit.runtimes.ort.session import Session, translated_errors, trial_options


class TrialRuntime(OrtRuntime):
    """Runs an fp32 model on the CPU, and holds no memory between runs. Its errors name the shapes that were tried."""

    def __init__(self, source: ModelFile) -> None:
        super().__init__(source, Settings(CPU))
        self._session = Session(source, trial_options())

    def run(self, feed: Arrays) -> dict[str, np.ndarray]:
        with translated_errors(format_shapes({name: array.shape for name, array in feed.items()})):
            return self._named(self._session.run(None, feed))
