"""Odd, oblong shapes inside a profile, for `check` and `export` to test a finished file at.

They come from the profile alone. `passes.trials` runs the model to find the shapes that prove a rewrite.
"""

import math
import random
from collections.abc import Mapping

import onnx_ir as ir

from deformkit.core.shapes import Profile, Shape


def odd_shapes(
    profile: Profile, multiples: Mapping[str, Shape], inputs: Mapping[str, ir.Value]
) -> list[dict[str, Shape]]:
    """Shapes near opt, and then near min if those differ, at which nothing is equal or divisible by chance.

    As far as its range allows, each dynamic extent differs from all other extents and from its own min, opt and
    max, and is odd, or an odd multiple. Axes that share a symbol in `inputs` stay equal.
    """
    symbols: dict[str, list[object]] = {}
    axes: dict[object, tuple[int, ...]] = {}
    factors: dict[object, int] = {}
    for name, shapes in profile.items():
        declared = inputs[name].shape if name in inputs else None
        symbols[name] = []
        for axis, extents in enumerate(zip(*shapes, strict=True)):
            symbol = (getattr(declared[axis], "value", None) if declared is not None else None) or (name, axis)
            symbols[name].append(symbol)
            axes[symbol] = extents
            factors[symbol] = math.lcm(factors.get(symbol, 1), multiples[name][axis] if name in multiples else 1)

    generator = random.Random(0)
    found: list[dict[str, Shape]] = []
    for near_min in (False, True):
        chosen = {symbol: low for symbol, (low, _, high) in axes.items() if low == high}
        # The narrowest ranges have the least choice, so they choose first.
        for symbol, (low, opt, _) in sorted(axes.items(), key=lambda item: item[1][2] - item[1][0]):
            near = low if near_min else opt
            chosen[symbol] = _unusual_extent(axes[symbol], factors[symbol], near, set(chosen.values()), generator)
        sizes = {name: tuple(chosen[symbol] for symbol in own) for name, own in symbols.items()}
        if sizes not in found:
            found.append(sizes)
    return found


def _unusual_extent(bounds: tuple[int, ...], factor: int, near: int, taken: set[int], generator: random.Random) -> int:
    low, opt, high = bounds
    nearby = (factor * (near // factor + step) for step in range(-16, 17))

    def flaws(extent: int) -> tuple[object, ...]:
        distance = abs(extent - near) / factor + 4 * generator.random()
        return extent < 2, extent in taken, extent in bounds, extent // factor % 2 == 0, distance

    return min((extent for extent in nearby if low <= extent <= high), key=flaws, default=opt)
