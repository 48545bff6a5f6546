"""Work out, from an engine's outputs alone, how it settled its near ties.

These are guesses, and no verdict rests on them: the caller runs the reference on the guessed choices, checks that
each is a near tie, and then compares every element as strictly as ever.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from deformkit.comparing.choices import Choice, Pins, Rerun, Result
from deformkit.comparing.detections import kept_boxes
from deformkit.comparing.suppression import Suppression
from deformkit.runtimes.base import Arrays

# Each of these costs a run of the model.
_RUNS_FOR_RUNNERS_UP = 4
_SWAPS_TRIED = 12
_LARGEST_SHIFT = 12
_CLEARLY_NEARER = 4
_UNCHANGED = 1e-3  # of the largest change


def guess_choices(actual: Arrays, run: Rerun, own: Result, tolerance: float) -> Iterator[Pins]:
    """Choices that might give `actual`, the cheapest guess first. `own` is the reference's run without pins."""
    if shown := thresholds_shown(actual, own):
        yield own.threshold_pins(shown, tolerance)
    if kept := kept_boxes(actual, run, own, tolerance):
        yield kept

        def rerun(pins: Pins) -> Result:
            return run({**kept, **pins})

        for pins in _guess_rankings(actual, rerun, rerun({}), max(kept), tolerance):
            yield {**kept, **pins}
    yield from _guess_rankings(actual, run, own, -1, tolerance)


def _guess_rankings(actual: Arrays, run: Rerun, own: Result, after: int, tolerance: float) -> Iterator[Pins]:
    """For the TopK and ArgMax nodes whose number is above `after`."""
    if any(actual[name].shape != array.shape for name, array in own.outputs.items()):
        return
    choices = {n: choice for n, choice in enumerate(own.choices) if n > after and not isinstance(choice, Suppression)}
    shown = _choices_shown(actual, own, choices)
    hidden = [number for number, choice in choices.items() if number not in shown and choice.indices.shape[-1] > 1]
    if shown:
        yield shown
    if not hidden:
        return
    search = _RowSearch(actual, run, own, hidden[-1], tolerance)
    whole = {name: 0 for name, array in own.outputs.items() if search.row_count(array) == search.count}
    pins = {number: indices for number, indices in shown.items() if number < search.number}
    if whole:
        search.starts = whole
        yield shown | pins | search.match(search.pool(pins, _RUNS_FOR_RUNNERS_UP))
    if len(hidden) > 1 or not whole:  # each may have a stretch of the rows to itself
        found = dict(shown)
        for number in hidden:
            part = _RowSearch(actual, run, own, number, tolerance)
            if part.find_rows():
                found |= part.match(part.pool(found, _RUNS_FOR_RUNNERS_UP))
        yield found
    if not whole:
        return
    for earlier in hidden[:-1]:
        if (members := search.members(pins, earlier)) is not None:
            pins[earlier] = members
            yield shown | pins | search.match(search.pool(pins, _RUNS_FOR_RUNNERS_UP))
    yield shown | pins | search.match(search.shifted(pins), same_row=True)


def thresholds_shown(actual: Arrays, own: Result) -> Arrays:
    """The results of the thresholds that are outputs themselves, in any type."""
    return {
        tensor: actual[name].astype(bool).reshape(threshold.decided.shape)
        for tensor, threshold in own.thresholds.items()
        for name, array in own.outputs.items()
        if actual[name].shape == array.shape and np.array_equal(array.squeeze(), threshold.decided.squeeze())
    }


def _choices_shown(actual: Arrays, own: Result, choices: Mapping[int, Choice]) -> dict[int, np.ndarray]:
    """The choices that are outputs themselves."""
    shown = {}
    for number, choice in choices.items():
        for name, array in own.outputs.items():
            if array.dtype.kind in "iu" and np.array_equal(array.squeeze(), choice.indices.squeeze()):
                indices = actual[name].astype(np.int64).reshape(choice.indices.shape)
                if ((indices >= 0) & (indices < choice.scores.shape[-1])).all():
                    shown[number] = indices
    return shown


# A run's choice, and the distances [lists, k, k] from the engine's rows to that run's.
_Candidates = tuple[Choice, np.ndarray]


class _RowSearch:
    """The outputs have a row for each index that TopK `number` chose. This finds the index behind each row."""

    def __init__(self, actual: Arrays, run: Rerun, own: Result, number: int, tolerance: float) -> None:
        self.number, self._run, self._tolerance = number, run, tolerance
        self._shape = own.choices[number].indices.shape
        self.count = self._shape[-1]
        self._own, self._actual = own, actual
        self.starts: dict[str, int] = {}  # the outputs that hold its rows, each with the first of those rows

    def row_count(self, array: np.ndarray) -> int:
        lists, shape = tuple(extent for extent in self._shape[:-1] if extent != 1), array.squeeze().shape
        return shape[len(lists)] if len(shape) > len(lists) and shape[: len(lists)] == lists and array.size else 0

    def _all_rows(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(math.prod(self._shape[:-1]), self.row_count(array), -1)

    def _by_row(self, arrays: Arrays, name: str) -> np.ndarray:
        return self._all_rows(arrays[name])[:, self.starts[name] :][:, : self.count]

    def find_rows(self) -> bool:
        """Set `starts` from the rows that change when each index takes its neighbour's place."""
        moved = self._run({self.number: np.roll(self._own.choices[self.number].indices, 1, -1)}).outputs
        for name, array in self._own.outputs.items():
            if array.dtype.kind == "f" and self.row_count(array) >= self.count and moved[name].shape == array.shape:
                changes = np.nan_to_num(np.abs(self._all_rows(moved[name]) - self._all_rows(array))).max((0, 2))
                if changes.max() > self._tolerance * np.abs(array).mean():
                    is_changed = changes > _UNCHANGED * changes.max()
                    self.starts[name] = int(np.convolve(is_changed, np.ones(self.count), "valid").argmax())
        return bool(self.starts)

    def _distances(self, result: Result) -> np.ndarray:
        total = np.zeros(())
        for name in self.starts:
            theirs, ours = (self._by_row(arrays, name) for arrays in (self._actual, result.outputs))
            if ours.dtype.kind in "biu":  # labels only break ties, since an ArgMax may have flipped too
                total = total + (theirs[:, :, None, 0] != ours[:, None, :, 0]) * self._tolerance**2
                continue
            theirs, ours = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (theirs, ours))
            squares = (theirs**2).sum(-1)[:, :, None] + (ours**2).sum(-1)[:, None] - 2 * theirs @ ours.swapaxes(1, 2)
            total = total + squares / (
                (self._by_row(self._own.outputs, name).astype(np.float64) ** 2).sum(-1).mean() or 1
            )
        return np.sqrt(np.abs(total))

    def _candidates(self, pins: Pins, indices: np.ndarray | None = None) -> _Candidates:
        result = self._run(pins if indices is None else {**pins, self.number: indices})
        return result.choices[self.number], self._distances(result)

    def _runners_up(self, choice: Choice) -> int:
        """How many indices that were not chosen are tied with one that was."""
        last = choice.scores_of(choice.indices).min(-1, keepdims=True)
        return int((choice.scores >= last - choice.margin(self._tolerance)).sum(-1).max()) - choice.indices.shape[-1]

    def pool(self, pins: Pins, runs: int) -> list[_Candidates]:
        """The rows of the best indices, and of the runners-up in the last ones' place."""
        trials = [self._candidates(pins)]
        choice, count = trials[0][0], self.count
        ranking, end = choice.ranking, count + self._runners_up(choice)
        for start in range(count, end, max(count // 4, 1))[:runs]:
            extra = ranking[..., start : min(start + max(count // 4, 1), end)]
            trials.append(self._candidates(pins, np.concatenate([ranking[..., : count - extra.shape[-1]], extra], -1)))
        return trials

    def shifted(self, pins: Pins) -> list[_Candidates]:
        """Each index in the places near its own, for models such as DINO, which add a learned query to each place."""
        trials = [self._candidates(pins)]
        ranking = trials[0][0].ranking[..., : self.count + _LARGEST_SHIFT]
        for shift in range(1, min(_LARGEST_SHIFT, self.count - 1) + 1):
            trials.append(self._candidates(pins, np.roll(ranking[..., : self.count], shift, -1)))
            trials.append(self._candidates(pins, np.roll(ranking, -shift, -1)[..., : self.count]))
        return trials

    def match(self, trials: list[_Candidates], same_row: bool = False) -> dict[int, np.ndarray]:
        """Match the engine's rows to indices greedily, closest pair first. A sorted TopK's must be near ties."""
        choice, count = trials[0][0], self.count
        candidates = np.concatenate([trial.indices for trial, _ in trials], -1)
        distances = np.concatenate([distance for _, distance in trials], -1)
        if same_row:
            distances = np.where(np.tile(np.eye(count, dtype=bool), len(trials)), distances, np.inf)
        if choice.is_sorted:
            gaps = choice.scores_of(choice.indices)[..., None] - choice.scores_of(candidates)[..., None, :]
            is_tied = np.abs(gaps) <= choice.margin(self._tolerance)[..., None]
            distances = np.where(is_tied.reshape(distances.shape), distances, np.inf)
        chosen = np.full((len(distances), count), -1)
        for places, distance, indices in zip(chosen, distances, candidates.reshape(len(chosen), -1), strict=True):
            taken = set()
            for pair in np.argsort(distance, axis=None, kind="stable").tolist():
                place, column = divmod(pair, len(indices))
                if places[place] < 0 and indices[column] not in taken:
                    places[place] = indices[column]
                    taken.add(indices[column])
                    if len(taken) == count:
                        break
        return {self.number: chosen.reshape(self._shape)}

    def members(self, pins: Pins, earlier: int) -> np.ndarray | None:
        """What an earlier TopK chose, from the rows that appear and vanish as its runners-up are swapped in."""

        def nearest(indices: np.ndarray) -> np.ndarray:
            return np.concatenate([d for _, d in self.pool({**pins, earlier: indices}, 1)], -1).min(-1)

        choice = self._run(pins).choices[earlier]
        count = choice.indices.shape[-1]
        swaps = min(_SWAPS_TRIED, count, self._runners_up(choice))
        if swaps < 1 or math.prod(choice.indices.shape[:-1]) != math.prod(self._shape[:-1]):
            return None
        ranking = choice.ranking[..., : count + swaps]
        before = nearest(ranking[..., :count])
        is_needed = np.zeros((len(before), count + swaps), bool)
        for swap in range(swaps):
            indices = ranking[..., :count].copy()
            indices[..., count - 1 - swap] = ranking[..., count + swap]
            after = nearest(indices)
            for rank, far, near in ((count + swap, before, after), (count - 1 - swap, after, before)):
                is_needed[:, rank] = (far > np.maximum(_CLEARLY_NEARER * near, self._tolerance)).any(-1)
        is_needed[:, : count - swaps] = True
        ranks = np.sort(np.argsort(~is_needed, axis=-1, kind="stable")[:, :count])
        return np.take_along_axis(ranking, ranks.reshape(choice.indices.shape), -1)
