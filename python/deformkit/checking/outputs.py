"""Compare a model's outputs with a reference that settles near ties the same way."""

from collections.abc import Callable, Iterable

from deformkit.checking.choices import Arrays, Pins, Result
from deformkit.checking.compare import Outcome, compare
from deformkit.checking.report import Status
from deformkit.checking.ties import guess_choices

Outcomes = dict[str, Outcome]  # by output


def compare_outputs(actual: Result | Arrays, run: Callable[[Pins], Result], own: Result, tolerance: float) -> Outcomes:
    """`run` runs the reference, and `own` is what it gives without pins. An engine shows only its outputs."""
    outputs = actual.outputs if isinstance(actual, Result) else actual
    plain = _compare_all(outputs, own, tolerance)
    if not own.choices or _agree(plain) or any(outputs[name].shape != a.shape for name, a in own.outputs.items()):
        return plain
    guesses: Iterable[Pins] = []
    if not isinstance(actual, Result):
        guesses = guess_choices(outputs, run, own, tolerance)
    elif [choice.indices.shape for choice in actual.choices] == [choice.indices.shape for choice in own.choices]:
        guesses = [dict(enumerate(choice.indices for choice in actual.choices))]

    best, note = plain, "near ties do not explain it"
    for pins in guesses:
        result = run(pins)
        if fault := next(filter(None, (choice.fault(tolerance) for choice in result.choices)), None):
            note = fault if isinstance(actual, Result) else note
            continue
        outcomes = _compare_all(outputs, result, tolerance)
        if _agree(outcomes):
            return _noted(outcomes, Status.PASSED, "with near ties settled alike")
        best = min(best, outcomes, key=_total_error)
    return _noted(best, Status.FAILED, note)


def _compare_all(outputs: Arrays, expected: Result, tolerance: float) -> Outcomes:
    return {name: compare(outputs[name], array, tolerance) for name, array in expected.outputs.items()}


def _agree(outcomes: Outcomes) -> bool:
    return all(outcome.status == Status.PASSED for outcome in outcomes.values())


def _total_error(outcomes: Outcomes) -> float:
    return sum(1.0 if outcome.relative_error is None else outcome.relative_error for outcome in outcomes.values())


def _noted(outcomes: Outcomes, status: Status, note: str) -> Outcomes:
    return {
        name: outcome._replace(detail=f"{outcome.detail}; {note}") if outcome.status == status else outcome
        for name, outcome in outcomes.items()
    }
