"""Compare a model's outputs with a reference that settles near ties the same way."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from deformkit.checking.choices import Arrays, Pins, Result
from deformkit.checking.compare import Outcome, compare
from deformkit.checking.report import Status
from deformkit.checking.ties import guess_choices
from deformkit.errors import InputError

Outcomes = dict[str, Outcome]  # by output
_SETTLED = "with near ties settled alike"


def compare_runs(actual: Result, run: Callable[[Pins], Result], own: Result | None, tolerance: float) -> Outcomes:
    """`run` runs the reference, and `own` is what it gives without pins, if that is known already."""
    pins = dict(enumerate(choice.indices for choice in actual.choices))
    if own is None and pins:  # one run is usually enough, if it is the one on the same choices
        for result in _runs([[pins]], run):
            outcomes = _compare_all(actual.outputs, result, tolerance)
            if _agree(outcomes) and not _fault(result, tolerance):
                return _noted(outcomes, Status.PASSED, _SETTLED) if _fault(result, 0) else outcomes
    own = own or run({})
    return _settle(actual.outputs, run, own, tolerance, [[pins]] if len(pins) == len(own.choices) else [], None)


def compare_engine(
    actual: Arrays, run: Callable[[Pins], Result], own: Result, tolerance: float, hints: Iterable[Pins] | None
) -> Outcomes:
    """An engine shows only its outputs. `hints` are further guesses at its choices, for when those do not tell.

    Without them the search, which can take dozens of runs, ends at its first guess.
    """
    guesses = guess_choices(actual, run, own, tolerance)
    if hints is None:
        return _settle(actual, run, own, tolerance, [islice(guesses, 1)], "near ties were not searched in full")
    return _settle(actual, run, own, tolerance, [guesses, hints], "near ties do not explain it")


def _settle(
    actual: Arrays,
    run: Callable[[Pins], Result],
    own: Result,
    tolerance: float,
    guesses: list[Iterable[Pins]],
    note: str | None,
) -> Outcomes:
    """`note` goes with a failure. It is None if the guess is certain, and then the fault of a choice is the note."""
    best = _compare_all(actual, own, tolerance)
    if not own.choices or _agree(best):
        return best
    for result in _runs(guesses, run):
        if fault := _fault(result, tolerance):
            note = note or fault
            continue
        outcomes = _compare_all(actual, result, tolerance)
        if _agree(outcomes):
            return _noted(outcomes, Status.PASSED, _SETTLED)
        best = min(best, outcomes, key=_total_error)
    return _noted(best, Status.FAILED, note or "near ties do not explain it")


def _runs(guesses: list[Iterable[Pins]], run: Callable[[Pins], Result]) -> Iterator[Result]:
    for series in guesses:
        with suppress(InputError):  # a wrong guess may be one that the model can't run on
            yield from map(run, series)


def _fault(result: Result, tolerance: float) -> str | None:
    return next(filter(None, (choice.fault(tolerance) for choice in result.choices)), None)


def _compare_all(outputs: Arrays, expected: Result, tolerance: float) -> Outcomes:
    return {name: compare(outputs[name], array, tolerance) for name, array in expected.outputs.items()}


def _agree(outcomes: Outcomes) -> bool:
    return all(outcome.status == Status.PASSED or outcome.is_vacuous for outcome in outcomes.values())


def _total_error(outcomes: Outcomes) -> float:
    return sum(1.0 if outcome.relative_error is None else outcome.relative_error for outcome in outcomes.values())


def _noted(outcomes: Outcomes, status: Status, note: str) -> Outcomes:
    return {
        name: outcome._replace(detail=f"{outcome.detail}; {note}") if outcome.status == status else outcome
        for name, outcome in outcomes.items()
    }
