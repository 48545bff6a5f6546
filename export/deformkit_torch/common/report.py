"""What was replaced in a model and what was not, and how far its exported file was verified."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

_SHOWN = 3  # of the verified shapes


class LeftAloneWarning(UserWarning):
    """An operator that deformkit knows runs, or is exported, as upstream wrote it."""


class UnverifiedWarning(UserWarning):
    """An exported file could not be compared with torch, or not on all of its dynamic axes."""


@dataclass(frozen=True)
class Site:
    """A module that calls one of upstream's functions."""

    module: str  # its path in the model, as named_modules gives it
    module_class: str
    function: str
    op_type: str | None  # the operator that took the function's place
    reason: str = ""  # why it was left alone, or a quirk that was kept

    def describe(self) -> str:
        where = self.module_class if self.function == self.module_class else f"{self.function} in {self.module_class}"
        action = f"Replaced {where} with {self.op_type}" if self.op_type else f"Left {where} alone"
        return f"{action}: {self.reason}" if self.reason else action


@dataclass
class Report:
    replaced: list[Site] = field(default_factory=list)
    left_alone: list[Site] = field(default_factory=list)
    # Export only: the input shapes at which the file agreed with torch.
    verified: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    fused: int = 0  # how many nodes the ONNX passes made of what was not replaced
    passes: list[str] = field(default_factory=list)  # what they did, in words
    notice: str = ""  # if the graph seems to sample, and none of that was fused
    exporter: str = ""  # "dynamo" or "torchscript"
    dynamo_failure: str = ""  # if that is why the TorchScript exporter was used
    notes: list[str] = field(default_factory=list)  # on a model that deformkit wrapped, such as what its input expects

    def add(self, site: Site) -> None:
        (self.replaced if site.op_type else self.left_alone).append(site)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = summarise([*self.replaced, *self.left_alone])
        lines = lines or ([] if self.fused else ["Found none of upstream's operators to replace"])
        if self.exporter:
            lines += [*self.dynamo_failure.splitlines(), f"Traced with the {self.exporter} exporter"]
        lines += [f"In the ONNX graph, {line}" for line in self.passes]
        if self.verified:
            listed = [", ".join(f"{name} {list(shape)}" for name, shape in item.items()) for item in self.verified]
            others = f", and on {len(listed) - _SHOWN} more" if listed[_SHOWN:] else ""
            lines += [f"The file agrees with torch on {text}" for text in listed[:_SHOWN]]
            lines[-1] += others
        return "\n".join(filter(None, [self.notice, *lines, *self.notes]))


def summarise(sites: list[Site]) -> list[str]:
    """One line for all the sites that are alike."""
    modules = defaultdict(list)
    for site in sites:
        modules[site.describe()].append(site.module or "the model itself")
    return [
        f"{text} ({paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''})" for text, paths in modules.items()
    ]
