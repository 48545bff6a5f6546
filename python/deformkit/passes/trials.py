"""Choose the input shapes at which a model is run: some to prove a rewrite, and others to test the result.

A file does not say which sizes it takes, so they are found by trying. The proofs start from one that works, and then
change one dynamic extent at a time, to a value that no other has, and that is odd or an odd multiple of the smallest
step that the model takes. They may leave the profile, since the converted file is as dynamic as the original.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from deformkit.core.errors import DeformkitError
from deformkit.core.shapes import Profile, Shape
from deformkit.graph.model_file import ModelFile
from deformkit.graph.profiles import noted_multiples
from deformkit.graph.queries import extents
from deformkit.passes.changes import Unsupported

Run = Callable[[dict[str, Shape]], None]  # raises DeformkitError if the model does not take the shapes
_Point = tuple[int, ...]  # a value for each dynamic extent
_Group = tuple[int, ...]  # the numbers of extents that move together

_GUESSES = ((1, 256, 320), (2, 224, 448))  # for a first axis, and for the even and the odd ones after it
_LARGEST_GUESS = 1 << 27  # elements in all inputs
_CHEAP = 1 << 21
_STEPS = (1, 8, 32)
_PERIOD = 224  # strides of 32 and patches of 14 both divide it
_SMALL, _WIDEST_SPAN = 256, 192


class _Extent(NamedTuple):
    axis: int  # of the first input that has it
    given: Shape  # min, opt and max of each profile in turn
    multiple: int

    def steps(self, start: int) -> list[int]:
        """The steps to try for this extent, smallest first: a model may take only every 8th or 32nd size."""
        steps = {math.lcm(step, self.multiple) for step in _STEPS}
        for whole in math.gcd(start, *self.given), math.gcd(*(size - start for size in self.given)):
            steps |= {whole >> n for n in range(whole.bit_length()) if not whole % (self.multiple << n)}
        return sorted(steps - {2, 4} | {self.multiple})

    def beyond(self, start: int, share: float) -> float:
        """A size above `start`. A first axis is usually the batch, which is costly, so it grows by 2 at most."""
        return start + share * (min(max(2 * start, 8), _WIDEST_SPAN) if self.axis else 2)

    def shrunk(self, size: int) -> int:
        period = math.lcm(_PERIOD, self.multiple)
        return size - max(size - _SMALL, 0) // period * period if self.axis else self.multiple


class Trials:
    def __init__(self, source: ModelFile, profiles: Sequence[Profile]) -> None:
        multiples, found = noted_multiples(source), dict[object, _Extent]()
        self._axes: dict[str, list[object]] = {}  # a fixed extent, or the key of a dynamic one
        for name, value in source.inputs.items():
            shape = extents(value)
            if value.dtype is None or (shape is None and not profiles):
                raise Unsupported(f"its input {name!r} has no type or rank")
            self._axes[name] = list((-1,) * len(profiles[0][name].best) if shape is None else shape)
            for axis in (axis for axis, extent in enumerate(self._axes[name]) if extent == -1):
                key = self._axes[name][axis] = (shape and getattr(value.shape[axis], "value", None)) or (name, axis)  # type: ignore[index]
                given = tuple(point[axis] for profile in profiles for point in profile[name])
                extent = found.setdefault(key, _Extent(axis, given, 1))
                factor = math.prod(multiples.get(name, ())[axis : axis + 1])
                found[key] = extent._replace(multiple=math.lcm(extent.multiple, factor))
        self._keys, self._extents = list(found), list(found.values())
        self._given = list(dict.fromkeys(zip(*(extent.given for extent in self._extents), strict=True)))
        self._refused: dict[_Point, str] = {}
        self._seen: set[_Point] = set()
        self._start: _Point | None = None
        self._moves: dict[_Group, int] = {}  # with the step that the model took

    @property
    def varied_all(self) -> bool:
        """Whether each dynamic extent has changed alone. Several inputs' batches may have changed together."""
        alone = (group for group in self._moves if len(group) == 1 or not any(self._extents[i].axis for i in group))
        return sum(map(len, alone)) == len(self._extents)

    @property
    def has_only_batches(self) -> bool:
        """Whether every dynamic extent is an input's first."""
        return not any(extent.axis for extent in self._extents)

    def dynamic_extents(self, shapes: dict[str, Shape]) -> set[int]:
        pairs = (pair for name, axes in self._axes.items() for pair in zip(axes, shapes[name], strict=True))
        return {size for key, size in pairs if not isinstance(key, int)}

    def vary(self, run: Run) -> None:
        """Run at one set of shapes, and then at one more for each dynamic extent that the model lets change."""
        point = self._start = self._first(run, self._starts())
        self._moves = {}
        for index in sorted(range(len(point)), key=lambda index: not self._extents[index].axis):
            extent, start = self._extents[index], self._start[index]
            if point[index] != start:
                continue
            equal = tuple(other for other, size in enumerate(point) if size == start == self._start[other])
            twins = tuple(other for other in equal if self._extents[other].axis == extent.axis)
            target = extent.beyond(start, 0.9 if extent.axis % 2 else 0.6)
            moves = ((group, step) for group in dict.fromkeys([(index,), twins, equal]) for step in extent.steps(start))
            for group, step in moves:
                if self._takes(run, moved := self._moved(point, group, step, target)):
                    point, self._moves[group] = moved, step
                    break
        if not self.varied_all:  # its extents may be tied in some other way
            for other in {*map(self._one_image, self._given), *self._guesses()} - {self._start}:
                self._takes(run, other)

    def unseen(self, run: Run) -> None:
        """Run at shapes that `vary` has not: inside the profile, at another batch, and at opt and max if cheap."""
        if self._start is None or not self._extents:
            self.vary(run)
        assert self._start is not None
        seen = set(self._seen)
        for is_inside in (True, False):
            points = (self._fresh(least, is_inside) for least in (*_STEPS, _PERIOD))
            any(point in seen or self._takes(run, point) for point in points)
        for point in dict.fromkeys(map(self._one_image, self._given)):
            if point not in self._seen and (self._size(point) <= _CHEAP or self._seen == seen):
                self._takes(run, point)

    def run_once(self, run: Run) -> None:
        """Run at the first profile's opt, with its smallest batch if the model takes that, or else at a guess."""
        opt = tuple(extent.given[1] for extent in self._extents if extent.given)
        small = tuple(extent.given[bool(extent.axis)] for extent in self._extents if extent.given)
        self._first(run, [*([small, opt] if opt else []), *self._guesses()])

    def _starts(self) -> list[_Point]:
        given = [point for point in self._given if 0 not in point]
        small = [tuple(map(_Extent.shrunk, self._extents, point)) for point in given[:1]]
        return [*small, *given[:2], *self._guesses()]

    def _guesses(self) -> Iterator[_Point]:
        for guess in _GUESSES:
            sizes = ((guess[extent.axis and 1 + extent.axis % 2], extent.multiple) for extent in self._extents)
            point = tuple(size + -size % multiple for size, multiple in sizes)
            if self._size(point) <= _LARGEST_GUESS or not any(extent.axis for extent in self._extents):
                yield point

    def _fresh(self, least_step: int, is_inside: bool) -> _Point:
        assert self._start is not None
        point = self._start
        for group, step in self._moves.items():
            extent, start = self._extents[group[0]], self._start[group[0]]
            step = math.lcm(step, least_step) if extent.axis and step % least_step else step
            if not is_inside:
                share = (0.4, 0.2)[extent.axis % 2] if extent.axis else 1
                point = self._moved(point, group, step, extent.beyond(start, share))
            elif extent.axis:
                low, opt, high = extent.given[:3] or (start, start, int(extent.beyond(start, 1)))
                target = low + (0.9, 0.3)[extent.axis % 2] * min(high - low, _WIDEST_SPAN)
                point = _replaced(point, group, opt) if low == high else self._moved(point, group, step, target)
        return point

    def _moved(self, point: _Point, group: _Group, step: int, target: float) -> _Point:
        """`point` with the extents of `group` a whole number of steps further, and near `target`."""
        extent, start = self._extents[group[0]], point[group[0]]
        middle, reach = round((target - start) / step), len(point) + 2
        sizes = {start + step * count for count in range(middle - reach, middle + reach + 1)} - set(point)
        nearest = sorted((size for size in sizes if size > 0), key=lambda size: (abs(size - target), size))[:2]
        is_wanted = [size for size in nearest if extent.axis and size // step % 2 and size <= 2 * target]
        return _replaced(point, group, (is_wanted or nearest)[0])

    def _one_image(self, point: _Point) -> _Point:
        """`point` with the batch that the trials started at."""
        return tuple(a if e.axis else b for e, a, b in zip(self._extents, point, self._start or point, strict=True))

    def _shapes(self, point: _Point) -> dict[str, Shape]:
        sizes = dict(zip(self._keys, point, strict=True))
        return {name: tuple(k if isinstance(k, int) else sizes[k] for k in axes) for name, axes in self._axes.items()}

    def _size(self, point: _Point) -> int:
        return sum(map(math.prod, self._shapes(point).values()))

    def _first(self, run: Run, points: Iterable[_Point]) -> _Point:
        reasons = []
        for point in points:
            if self._takes(run, point):
                return point
            reasons.append(self._refused[point])
        reasons = reasons or ["its dynamic axes are too many to guess"]
        reason = reasons[min(len(self._given), len(reasons) - 1, 1)]  # the user's own shapes come second
        raise Unsupported(f"pass a --shape that it takes ({reason})" if self._extents else reason)

    def _takes(self, run: Run, point: _Point) -> bool:
        if point not in self._refused and 0 not in point:
            try:
                run(self._shapes(point))
                self._seen.add(point)
                return True
            except DeformkitError as error:
                self._refused[point] = str(error)
        self._refused.setdefault(point, "an input would be empty")
        return False


def _replaced(point: _Point, group: _Group, size: int) -> _Point:
    return tuple(size if index in group else old for index, old in enumerate(point))
