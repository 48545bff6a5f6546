"""Compare a model's outputs with a reference that settles near ties the same way."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from deformkit.comparing.choices import Pins, Rerun, Result
from deformkit.comparing.compare import Outcome, Status
from deformkit.comparing.slack import Slack, measure_slack, summary
from deformkit.comparing.ties import guess_choices
from deformkit.core.errors import InputError
from deformkit.runtimes.base import Arrays

Outcomes = dict[str, Outcome]  # by output
_SETTLED = "with near ties settled alike"


def compare_runs(actual: Result, run: Rerun, own: Result | None, tolerance: float) -> Outcomes:
    """`run` runs the reference, and `own` is what it gives without pins, if that is known already."""
    strict = Slack(tolerance, tolerance)
    if own is None and actual.choices:  # one run is usually enough, if it is the one on the same choices
        for result in _runs([[actual.choice_pins(actual.decisions, tolerance)]], run):
            outcomes = _compare_all(actual.outputs, result, strict)
            if _agree(outcomes) and not any(result.faults(tolerance)):
                return _noted(outcomes, Status.PASSED, _SETTLED) if any(result.faults(0)) else outcomes
    own = own or run({})
    if _agree(outcomes := _compare_all(actual.outputs, own, strict)):
        return outcomes
    slack = measure_slack(run, own, tolerance)
    guesses = own.pins_for({**actual.outputs, **actual.decisions}, slack.tie_tolerance)
    return _settle(actual.outputs, run, own, slack, [guesses], None)


def compare_engine(
    actual: Arrays, run: Rerun, own: Result, tolerance: float, hints: Iterable[Arrays] | None
) -> Outcomes:
    """An engine shows only its outputs. `hints` are the tensors of other runs that may have decided as it did.

    Without them the search, which can take dozens of runs, ends at its first guess.
    """
    if _agree(outcomes := _compare_all(actual, own, Slack(tolerance, tolerance))):
        return outcomes
    slack = measure_slack(run, own, tolerance, own.thresholds.keys() - own.decisions_in(actual).keys())
    guesses = guess_choices(actual, run, own, slack.tie_tolerance)
    if hints is None:
        return _settle(actual, run, own, slack, [islice(guesses, 1)], "near ties were not searched in full")
    hinted = (pins for hint in hints for pins in own.pins_for(hint, slack.tie_tolerance))
    return _settle(actual, run, own, slack, [guesses, hinted], "near ties do not explain it")


def _settle(
    actual: Arrays, run: Rerun, own: Result, slack: Slack, guesses: list[Iterable[Pins]], note: str | None
) -> Outcomes:
    """`note` goes with a failure. It is None if the guess is certain, and then the fault of a choice is the note."""
    best = _compare_all(actual, own, slack)
    if _agree(best) or not own.decisions:
        return best
    for result in _runs(guesses, run):
        if fault := next(result.faults(slack.tie_tolerance), None):
            note = note or fault[1]
            continue
        outcomes, flipped = _compare_all(actual, result, slack), result.flipped(own)
        if _agree(outcomes):
            return _noted(outcomes, Status.PASSED, f"{_SETTLED} at {summary(flipped)}" if flipped else _SETTLED)
        best = min(best, outcomes, key=_total_error)
    return _noted(best, Status.FAILED, note or "near ties do not explain it")


def _runs(guesses: list[Iterable[Pins]], run: Rerun) -> Iterator[Result]:
    """A wrong guess may be one that the model can't run on, and so may the runs that lead to a guess."""
    for series in guesses:
        with suppress(InputError):
            for pins in series:
                with suppress(InputError):
                    yield run(pins)


def _compare_all(outputs: Arrays, expected: Result, slack: Slack) -> Outcomes:
    outcomes = {name: slack.compare(name, outputs[name], array) for name, array in expected.outputs.items()}
    if any(outcome.status == Status.PASSED for outcome in outcomes.values()):
        for name, array in expected.outputs.items():  # such as the labels of a detector that has one class
            if outcomes[name].is_vacuous and array.dtype.kind in "biu":
                outcomes[name] = Outcome(Status.PASSED, "all zero on both sides", 0.0, 0.0, 0.0)
    return outcomes


def _agree(outcomes: Outcomes) -> bool:
    return not any(outcome.is_wrong for outcome in outcomes.values())


def _total_error(outcomes: Outcomes) -> float:
    return sum(1.0 if outcome.relative_error is None else outcome.relative_error for outcome in outcomes.values())


def _noted(outcomes: Outcomes, status: Status, note: str) -> Outcomes:
    return {
        name: outcome._replace(detail=f"{outcome.detail}; {note}") if outcome.status == status else outcome
        for name, outcome in outcomes.items()
    }
