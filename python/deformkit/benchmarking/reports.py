"""What `bench` measured."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from deformkit.core.text import printable

_LAYERS_SHOWN = 15
_OUTPUTS_SHOWN = 4


@dataclass(frozen=True)
class BenchReport:
    file: str
    runtime: str
    device: str
    inputs: str  # their shapes
    runs: int
    latency_ms: dict[str, float]  # min, p50, p90, p99, max and mean
    memory_mib: float  # that the runtime held on its device: the weights, and the tensors of a run
    warnings: list[str]
    layers_ms: dict[str, float] = field(default_factory=dict)  # medians of profiled runs, the slowest first

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"{self.file} at {self.inputs}, {self.runs} runs in {self.runtime}",
            f"Latency in ms: {', '.join(f'{name} {value:.3f}' for name, value in self.latency_ms.items())}",
            f"Throughput: {1000 / self.latency_ms['mean']:.1f} runs a second, one at a time",
            f"Memory: {self.memory_mib:,.0f} MiB",
            "Layers, in ms, timed apart:" if self.layers_ms else "The runtime reported no layer times",
        ]
        layers, total = list(self.layers_ms.items()), sum(self.layers_ms.values()) or 1
        if rest := layers[_LAYERS_SHOWN:]:
            layers[_LAYERS_SHOWN:] = [(f"{len(rest)} more, which --json lists", sum(value for _, value in rest))]
        lines += (f"  {value:9.3f}  {value / total:6.1%}  {name}" for name, value in layers)
        return "\n".join(map(printable, [*lines, *(f"Warning: {warning}" for warning in self.warnings)]))


@dataclass(frozen=True)
class ComparisonReport:
    before: BenchReport
    after: BenchReport
    differences: dict[str, float | None]  # each output's relative L2 error. None if it has none, as for other shapes
    has_choices: bool  # such as a TopK, whose near ties can reorder the outputs

    @property
    def speed_up(self) -> float:
        return self.before.latency_ms["p50"] / self.after.latency_ms["p50"]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"speed_up": self.speed_up}

    def __str__(self) -> str:
        sides = {"before": self.before, "after": self.after}
        is_shared = self.before.runtime == self.after.runtime
        lines = [f"Median latency and memory at {self.before.inputs}{f', in {self.after.runtime}' * is_shared}:"]
        for name, side in sides.items():
            figures = f"{side.latency_ms['p50']:9.3f} ms {side.memory_mib:7,.0f} MiB"
            lines.append(f"  {name:6} {figures}  {side.file}{f', in {side.runtime}' * (not is_shared)}")
        worst = sorted(self.differences.items(), key=lambda item: -math.inf if item[1] is None else -item[1])
        errors = [f"{name!r} {'not comparable' if error is None else f'{error:.1e}'}" for name, error in worst]
        if rest := errors[_OUTPUTS_SHOWN:]:
            errors[_OUTPUTS_SHOWN:] = [f"and {len(rest)} that differ less"]
        lines.append(f"Relative difference of the outputs: {', '.join(errors)}")
        if self.has_choices:
            lines.append("  Near ties can reorder this model's rows. `deformkit check` allows for that")
        lines += (f"Warning: {name}, {warning}" for name, side in sides.items() for warning in side.warnings)
        return "\n".join(map(printable, [*lines, f"Speed-up: {self.speed_up:.2f}x"]))
