"""What a pass reports."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from deformkit.core.text import printable
from deformkit.passes.precision import Layers

RESAMPLING = "its samples go into something other than a weighted sum over points, as those of a flow warp do"


class Change(NamedTuple):
    """Nodes that a pass replaced with one of deformkit's, or else left alone."""

    op_type: str
    nodes: list[str]
    becomes: str | None
    detail: str = ""  # the reason, if they were left alone


class Unsupported(Exception):
    """Why a pass leaves a node alone."""


@dataclass
class Conversion:
    """What the passes did."""

    imported: list[Change] = field(default_factory=list)
    fused: list[Change] = field(default_factory=list)
    folded: list[Change] = field(default_factory=list)  # the detail says what a node took in
    precision: str | None = None
    layers: Layers | None = None
    tried: dict[str, tuple[float, float]] = field(default_factory=dict)  # each input's range in the runs
    own_inputs: bool = False  # whether those were the user's
    near_overflow: list[str] = field(default_factory=list)  # the nodes that those runs kept in fp32
    kept: str = ""  # the same nodes, packed for an engine's note
    remarks: list[str] = field(default_factory=list)
    inlined: int = 0  # deformkit nodes that became standard operators
    unknown: list[str] = field(default_factory=list)  # operators that are neither standard nor deformkit's

    @property
    def changes_numbers(self) -> bool:
        return bool(self.precision or self.inlined) or any(change.becomes for change in (*self.fused, *self.folded))

    @property
    def left_alone(self) -> list[Change]:
        return [change for change in (*self.imported, *self.fused, *self.folded) if not change.becomes]

    def notice(self, custom_nodes: int) -> str | None:
        """What a report says before all else, if the model seems to sample and none of that was fused."""
        left = [change for change in self.fused if not change.becomes]
        is_fused = any(change.becomes not in (None, "GridSample") for change in self.fused)
        # Flow warps are no news in a model whose deformable layers are deformkit's already.
        if is_fused or not left or (custom_nodes and all(change.detail == RESAMPLING for change in left)):
            return None
        places = "one place" if len(left) == 1 else f"{len(left)} places"
        return f"Nothing was fused. The model samples in {places}, and none of that will run on deformkit's kernels"

    def as_json(self) -> dict[str, Any]:
        return {
            "adopted": [change._asdict() for change in self.imported if change.becomes],
            "fused": [change._asdict() for change in self.fused if change.becomes],
            "folded": [change._asdict() for change in self.folded if change.becomes],
            "left_alone": [change._asdict() for change in self.left_alone],
            "precision": self.precision,
            "layers": self.layers._asdict() if self.layers else None,
            "tried": {name: list(ends) for name, ends in self.tried.items()},
            "own_inputs": self.own_inputs,
            "near_overflow": self.near_overflow,
            "remarks": self.remarks,
            "inlined": self.inlined,
            "unknown": self.unknown,
        }

    def lines(self) -> list[str]:
        imported = Counter((change.op_type, change.becomes) for change in self.imported if change.becomes)
        lines = [f"imported {count} {theirs} as {ours}" for (theirs, ours), count in imported.items()]
        for theirs, ours in dict.fromkeys((change.op_type, change.becomes) for change in self.fused if change.becomes):
            counts = [len(change.nodes) for change in self.fused if (change.op_type, change.becomes) == (theirs, ours)]
            lines.append(f"fused {sum(counts)} {theirs} into {len(counts)} {ours}, each proven on random tensors")
        for operator in dict.fromkeys(change.becomes for change in self.folded if change.becomes):
            parts = Counter(change.detail for change in self.folded if change.becomes == operator)
            lines.append(f"folded into {operator}: {', '.join(f'{part} ({n})' for part, n in parts.items())}")
        left: dict[tuple[str, str], list[str]] = defaultdict(list)
        for change in self.left_alone:
            left[change.op_type, change.detail] += change.nodes
        for (op_type, reason), names in left.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"left {op_type} {names[0]!r}{others} alone: {reason}")
        if self.layers:
            total = self.layers.converted + len(self.layers.others)
            lines.append(
                f"{self.precision}: {self.layers.converted} of {total} convolutions, products and custom nodes"
            )
            if count := len(self.layers.mask_layers):
                lines.append(f"kept {count} in fp32 because they decide a MaskedConv2d's mask")
        if count := len(self.near_overflow):
            lines.append(
                f"kept {count} nodes in fp32 because they come near overflow, from {self.near_overflow[0]!r} on"
            )
        if self.tried:
            ranges = ", ".join(f"{name} in [{low:.3g}, {high:.3g}]" for name, (low, high) in self.tried.items())
            advice = "" if self.own_inputs else ". If your data are larger, give --inputs"
            lines.append(f"tried on {'your' if self.own_inputs else 'generated'} inputs, {ranges}{advice}")
        lines += self.remarks
        if self.inlined:
            lines.append(f"wrote {self.inlined} deformkit nodes in standard operators")
        if self.unknown:
            lines.append(f"kept unknown operators, which the runtime must supply: {', '.join(self.unknown)}")
        return list(map(printable, lines))
