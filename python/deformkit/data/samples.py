"""The runs of a check: at which shapes, and on what kind of data."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from deformkit.core.errors import InputError
from deformkit.core.shapes import (
    Profile,
    Shape,
    fixed_profile,
    format_shapes,
    require_profile_multiples,
    shapes_at,
)
from deformkit.data.roles import BATCH_AXES, readers
from deformkit.graph.model_file import ModelFile
from deformkit.graph.odd_shapes import odd_shapes
from deformkit.graph.profiles import complete, noted_multiples
from deformkit.graph.queries import extents

_DEFAULT_BATCH = 2  # the smallest that shows a fault in the rows after the first


class Data(StrEnum):
    GENERATED = "generated"
    GIVEN = "your inputs"
    DERIVED = "made from your inputs"
    IDENTICAL = "identical rows"
    REPEAT = "other values"  # takes the place of identical rows where there is only one


class Sample(NamedTuple):
    shapes: dict[str, Shape]
    is_maximum: bool = False  # of a range, and larger than its opt shape
    data: Data = Data.GENERATED
    is_extra: bool = False  # check made it up, so it is no fault of the model's if it can't be run or proves nothing
    seed: int = 0  # differs from run to run, so that no earlier result can pass for this one's
    feed: int = 0  # which of the user's feeds it is on

    def __str__(self) -> str:
        return format_shapes(self.shapes)


def batched_inputs(source: ModelFile, shapes: Mapping[str, Shape]) -> list[str]:
    """The inputs whose first axis is the batch."""
    names = [
        name
        for name, value in source.inputs.items()
        if shapes[name] and all(use.axes[0] in BATCH_AXES for _, use in readers(value))
    ]
    lead = max(names, key=lambda name: len(shapes[name]), default="")
    return [name for name in names if shapes[name][0] == shapes[lead][0]]


def plan_samples(source: ModelFile, profiles: Sequence[Profile], *feeds: Mapping[str, np.ndarray]) -> list[Sample]:
    """The shapes of the user's first feed, each profile's opt, min, max and an odd one, and other feeds."""
    samples = _plan(source, profiles, feeds[0] if feeds else {})
    samples += [_plan(source, profiles, feed)[0]._replace(feed=index) for index, feed in enumerate(feeds) if index]
    return [sample._replace(seed=seed) for seed, sample in enumerate(samples)]


def _plan(source: ModelFile, profiles: Sequence[Profile], given: Mapping[str, np.ndarray]) -> list[Sample]:
    fixed = fixed_profile({name: array.shape for name, array in given.items()})
    try:
        _require_fit(source, fixed)
    except InputError as error:
        raise InputError(f"Give --inputs arrays of the shapes that the model takes. {error}") from None
    data = Data.GIVEN if given else Data.GENERATED
    if all((shape := extents(source.inputs[name])) is not None and -1 not in shape for name in given):
        plans = [(complete(profile | fixed, source.inputs, _DEFAULT_BATCH), data) for profile in profiles or [{}]]
    else:
        plans = [(_around(source, fixed, profiles[0] if profiles else {}), data)]
        for profile in profiles:
            _require_fit(source, profile)
            if whole := _completed(source, profile) or _completed(source, fixed | profile):
                plans.append((whole, Data.DERIVED))
    samples: list[Sample] = []
    for plan in plans:
        seen = [sample.shapes for sample in samples]
        samples += [sample for sample in _cover(source, *plan) if sample.shapes not in seen]
    return samples


def _require_fit(source: ModelFile, profile: Profile) -> None:
    """Raise InputError unless the inputs that `profile` names exist and take its shapes."""
    named = {name: value for name, value in source.inputs.items() if name in profile}
    complete(profile, named if len(named) == len(profile) else source.inputs)


def _completed(source: ModelFile, profile: Profile) -> Profile | None:
    try:
        return complete(profile, source.inputs)
    except InputError:
        return None


def _around(source: ModelFile, fixed: Profile, profile: Profile) -> Profile:
    """The shapes of the user's arrays, and shapes to go with them."""
    return _completed(source, fixed) or complete(
        fixed_profile(shapes_at(profile, "best")) | fixed, source.inputs, _DEFAULT_BATCH
    )


def _cover(source: ModelFile, profile: Profile, data: Data) -> Iterator[Sample]:
    opt, minimum, maximum = (shapes_at(profile, point) for point in ("best", "minimum", "maximum"))
    is_derived, multiples = data == Data.DERIVED, noted_multiples(source)
    require_profile_multiples([profile], multiples)
    yield Sample(opt, False, data, is_derived)
    batched, several = batched_inputs(source, opt), opt
    if batched and opt[batched[0]][0] == 1 and maximum[batched[0]][0] > 1:
        several = opt | {name: (_DEFAULT_BATCH, *opt[name][1:]) for name in batched if maximum[name][0] > 1}
        if several != maximum:
            yield Sample(several, False, Data.DERIVED if data == Data.GIVEN else data, True)
    ends = [Sample(shapes, shapes is maximum, data, is_derived) for shapes in (minimum, maximum) if shapes != opt]
    # Straight after a run of the same shapes, which is when a stale result would come.
    is_batch = bool(batched) and several[batched[0]][0] > 1
    again = Sample(several, False, Data.IDENTICAL if is_batch else Data.REPEAT, True)
    # An empty batch can prove nothing, so it is no reason to fail a profile that starts at one.
    ends = [end for end in ends if end.is_maximum or not any(0 in shape for shape in end.shapes.values())]
    yield from [*ends, again] if several == maximum != opt else [again, *ends]
    for shapes in odd_shapes(profile, multiples, source.inputs)[:1]:
        if shapes not in (opt, several, minimum, maximum):
            yield Sample(shapes, False, Data.DERIVED if data == Data.GIVEN else data, True)
