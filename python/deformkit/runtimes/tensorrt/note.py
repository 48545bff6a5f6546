"""What `build` notes in an engine's name, since TensorRT keeps no other metadata."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from deformkit.core.shapes import Shape, as_multiples

_PREFIX = "deformkit "


class EngineNote(NamedTuple):
    precision: str | None  # that the model was converted to
    nodes: dict[str, int]  # how many of each deformkit operator
    tf32: bool = False
    kept: str = ""  # the nodes kept in fp32 to avoid overflow, packed into one string
    multiples: Mapping[str, Shape] = {}  # that each input's extents must be, which a profile can't say

    def as_name(self) -> str:
        return _PREFIX + json.dumps(self._asdict())


def read_note(name: str) -> EngineNote | None:
    """None for an engine that another tool has built."""
    try:
        note = json.loads(name.removeprefix(_PREFIX))
        later = note.get("tf32", False), note.get("kept", ""), as_multiples(note.get("multiples"))
        return EngineNote(note["precision"], dict(note["nodes"]), *later)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
