"""Refuses the parts of a detector whose results the exported model would not reproduce."""

from collections.abc import Mapping
from typing import Any

from deformkit.core.errors import InputError


def refusal(what: str, remedy: str = "Export the network without that part, from a factory of your own") -> InputError:
    return InputError(f"deformkit can't reproduce {what}. {remedy}")


def owner(cls: type, method: str, *known: str) -> str:
    """Which of mmdet's `known` classes gives `cls` this method. The exported model repeats the code of those alone."""
    base = next((base for base in cls.__mro__ if method in vars(base)), cls)
    if base.__name__ not in known or not base.__module__.startswith("mmdet."):
        raise refusal(f"{cls.__name__}, which has its own {method}" if hasattr(cls, method) else cls.__name__)
    return base.__name__


def require_test_cfg(head: Any, *counts: str) -> None:
    """For a head that ends in NMS. `counts` are the options that fix the sizes of its tensors."""
    cfg: Mapping[str, Any] = head.test_cfg or {}
    where = f"in the test_cfg of {type(head).__name__}"
    for name in counts:
        if cfg.get(name, -1) <= 0:
            raise refusal(f"{name}={cfg.get(name)} {where}", "Its tensors have fixed sizes, so set a limit above 0")
    remedy = "If plain NMS will do, set nms=dict(type='nms', iou_threshold=...)"
    if "iou_threshold" not in (cfg.get("nms") or {}):
        raise refusal(f"nms={cfg.get('nms')} {where}", remedy)
    for name, value in cfg["nms"].items():
        if name not in ("iou_threshold", "split_thr") and (name, value) not in _PLAIN_NMS:
            raise refusal(f"the NMS option {name}={value!r} {where}", remedy)


_PLAIN_NMS = (("type", "nms"), ("class_agnostic", False), ("offset", 0), ("score_threshold", 0), ("max_num", -1))
