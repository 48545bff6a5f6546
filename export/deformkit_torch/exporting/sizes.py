"""Chooses the input shapes at which an exported file is compared with torch, and finds the limits in which it holds."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product, takewhile

import onnx_ir as ir

from deformkit.core.shapes import Profile, Shape, ShapeRange, shapes_at
from deformkit.graph.odd_shapes import odd_shapes
from deformkit_torch.exporting.conditions import Condition

Shapes = dict[str, Shape]
Axis = tuple[str, int]
Group = tuple[Axis, ...]  # axes that change together

_STRIDES = (8, 32)  # Models often take only multiples of their largest stride.
_LARGEST_FACTOR = 256
_FAR = 1 << 16
_REACH = 1024  # how many sizes of an axis are searched on each side of the traced one
_MAX_ATTEMPTS = 4  # after which the model is taken to need a condition itself


class Sizes:
    """The shapes that a file must be right for: those of `profile` whose extents are the given `multiples`."""

    def __init__(
        self,
        traced: Shapes,
        profile: Profile,
        multiples: Mapping[str, Shape],
        conditions: Sequence[Condition],
        is_complete: bool,
    ) -> None:
        self.traced, self.profile, self.multiples, self.conditions = traced, profile, multiples, conditions
        self.is_complete = is_complete  # whether `conditions` has every branch on a size
        self.results: list[tuple[Shapes, bool | None]] = [(traced, True)]
        # Inputs with the same ranges, such as an image and its mask, probably need the same sizes.
        groups: dict[tuple[Shape, int], list[Axis]] = defaultdict(list)
        for name, shapes in profile.items():
            ranges = list(zip(*shapes, strict=True))
            for axis, extents in enumerate(ranges):
                if extents[0] != extents[2]:
                    groups[extents, ranges[:axis].count(extents)].append((name, axis))
        self.groups = [tuple(axes) for axes in groups.values()]

    def explore(self, agrees: Callable[[Shapes], bool | None]) -> None:
        """Calls `agrees` for each set of shapes that is worth a run. It gives None if the model refuses them."""

        def run(shapes: Shapes) -> bool | None:
            if all(shapes != earlier for earlier, _ in self.results):
                self.results.append((shapes, agrees(shapes)))
            return next(result for earlier, result in self.results if earlier == shapes)

        run(shapes_at(self.profile, "minimum"))
        for shapes in (shapes for stride in (1, *_STRIDES) for shapes in self._odd_shapes(stride)):
            # Without all the conditions, any of them may be the one to take another branch.
            if run(shapes) is not None and self.is_complete:
                break
        for group in self.groups:
            extents, traced = self._extents(group), self._at(self.traced, group)
            step = math.gcd(traced, _STRIDES[-1])
            for extent in (traced + step, traced - step, 2 * traced, extents[0], extents[-1]):
                if extent in extents and not self._is_varied(group):
                    run(self._with({group: extent}))
            if not self.is_complete:
                run(self._with({group: extents[-1]}))
        self._break_each_condition(run)

    def _break_each_condition(self, run: Callable[[Shapes], bool | None]) -> None:
        """Most conditions are harmless, such as those on strides, and only a run where one is broken can tell."""
        by_range = defaultdict[Shape, Group](tuple)  # for a model that takes only squares
        for group in self.groups:
            by_range[self._range(group)] += group
        lines = dict.fromkeys([*self.groups, *by_range.values(), *((axis,) for axes in self.groups for axis in axes)])
        counterexamples: dict[frozenset[Condition], Shapes] = {}
        for line in lines if self.conditions else ():
            for extent in self._nearest_first(self._extents(line), self._at(self.traced, line)):
                # torch lets a lone 1 broadcast against the rest of its group, which no one asks of the file.
                if extent > 1 or line in self.groups:
                    shapes = self._with({line: extent})
                    counterexamples.setdefault(self._broken(shapes), shapes)
        for shapes in (shapes_at(self.profile, "maximum"), *self._corners(self.profile)):
            counterexamples.setdefault(self._broken(shapes), shapes)
        attempts = Counter[Condition]()
        for broken in sorted(counterexamples, key=len):
            if any(attempts[condition] < _MAX_ATTEMPTS for condition in broken - self._harmless()):
                weight = 1 if run(counterexamples[broken]) is None else _MAX_ATTEMPTS
                attempts.update(dict.fromkeys(broken, weight))

    def limits(self) -> tuple[Profile, dict[str, Shape]] | None:
        """The widest ranges, and their multiples, in which the model takes no branch that made the file wrong."""
        suspects, ranges, factors = frozenset(self.conditions) - self._harmless(), {}, {}
        for group in self.groups:

            def branch(extent: int, group: Group = group) -> list[bool]:
                shapes = self._with({group: extent})
                return [condition(shapes) for condition in suspects]

            extents, opt = self._extents(group), self._range(group)[1]
            factors[group] = _period(branch, extents.step)
            if not (allowed := [n for n in sorted(self._nearest_first(extents, opt)) if n % factors[group] == 0]):
                return None
            ranges[group] = _range_around(opt, allowed, branch)
        points = [self._with({group: run[point] for group, run in ranges.items()}) for point in range(3)]
        profile = {name: ShapeRange(*(shapes[name] for shapes in points)) for name in self.profile}
        by_axis = {axis: factor for group, factor in factors.items() for axis in group}
        multiples = {
            name: tuple(by_axis.get((name, axis), 1) for axis in range(len(shape))) for name, shape in points[0].items()
        }

        def allows(shapes: Shapes) -> bool:
            is_whole = all(shapes[name][axis] % factor == 0 for (name, axis), factor in by_axis.items())
            return is_whole and all(profile[name].holds(shape) for name, shape in shapes.items())

        # Axis by axis is not enough for a branch on two sizes at once.
        is_one_branch = len({self._broken(shapes) & suspects for shapes in self._corners(profile)}) == 1
        if not is_one_branch or (allows(self.traced) and any(ok is False and allows(at) for at, ok in self.results)):
            return None
        return profile, {name: shape for name, shape in multiples.items() if set(shape) - {1}}

    def unvaried(self) -> list[Axis]:
        return [axis for group in self.groups for axis in group if not self._is_varied((axis,))]

    def _is_varied(self, group: Group) -> bool:
        traced = self._at(self.traced, group)
        return any(result is not None and self._at(shapes, group) != traced for shapes, result in self.results)

    def _broken(self, shapes: Shapes) -> frozenset[Condition]:
        return frozenset(condition for condition in self.conditions if not condition(shapes))

    def _harmless(self) -> frozenset[Condition]:
        return frozenset[Condition]().union(*(self._broken(shapes) for shapes, result in self.results if result))

    def _odd_shapes(self, stride: int) -> list[Shapes]:
        """The small ones first. `stride` applies to each axis whose range has room for it."""
        symbols = {axis: str(group) for group in self.groups for axis in group}
        inputs, multiples = {}, {}
        for name, shape in self.traced.items():
            axes = [(name, axis) for axis in range(len(shape))]
            inputs[name] = ir.Value(name=name, shape=ir.Shape([symbols.get(axis) for axis in axes]))
            steps = [(extents, math.lcm(extents.step, stride)) for extents in (self._extents((a,)) for a in axes)]
            multiples[name] = tuple(
                step if own[-1] // step * step >= max(own[0], 1) else own.step for own, step in steps
            )
        return odd_shapes(self.profile, multiples, inputs)[::-1]

    def _corners(self, profile: Profile) -> Iterable[Shapes]:
        ends = shapes_at(profile, "minimum"), shapes_at(profile, "maximum")
        for corner, _ in zip(product(ends, repeat=len(self.groups)), range(_REACH), strict=False):
            yield self._with({group: self._at(end, group) for group, end in zip(self.groups, corner, strict=True)})

    def _range(self, group: Group) -> Shape:
        return tuple(self._at(shapes_at(self.profile, point), group) for point in ShapeRange._fields)

    def _extents(self, group: Group) -> range:
        low, _, high = self._range(group)
        factor = math.lcm(*(self.multiples[name][axis] for name, axis in group if name in self.multiples))
        return range(-(-low // factor) * factor, high + 1, factor)

    def _with(self, extents: Mapping[Group, int]) -> Shapes:
        """The traced shapes, with other extents for some groups."""
        shapes = {name: list(shape) for name, shape in self.traced.items()}
        for group, extent in extents.items():
            for name, axis in group:
                shapes[name][axis] = extent
        return {name: tuple(shape) for name, shape in shapes.items()}

    @staticmethod
    def _at(shapes: Shapes, group: Group) -> int:
        name, axis = group[0]
        return shapes[name][axis]

    @staticmethod
    def _nearest_first(extents: range, centre: int) -> list[int]:
        index = (centre - extents.start) // extents.step
        near = {extents[0], *extents[max(index - _REACH, 0) : index + _REACH], extents[-1]}
        return sorted(near, key=lambda extent: (abs(extent - centre), extent))


def _period(branch: Callable[[int], object], step: int) -> int:
    """The least factor all of whose multiples take one branch, among sizes far past any threshold."""
    for factor in range(step, _LARGEST_FACTOR + 1, step):
        first = branch(factor * _FAR)
        if all(branch(factor * (_FAR + index)) == first for index in range(_LARGEST_FACTOR)):
            return factor
    return step


def _range_around(opt: int, extents: list[int], branch: Callable[[int], object]) -> Shape:
    """The min, opt and max of the extents around `opt` that take one branch."""
    middle = min(extents, key=lambda extent: abs(extent - opt))
    index, taken = extents.index(middle), branch(middle)
    sides = extents[index::-1], extents[index:]
    below, above = (list(takewhile(lambda extent: branch(extent) == taken, side)) for side in sides)
    return below[-1], middle, above[-1]
