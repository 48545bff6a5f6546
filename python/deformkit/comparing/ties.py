"""Work out, from an engine's outputs alone, how it settled its near ties.

A detector's outputs have a row for each candidate that a TopK or an NMS chose. So the reference is run on other
candidates, and each of the engine's rows is matched with the nearest row that the reference has given.

These are guesses, and no verdict rests on them: the caller runs the reference on the guessed choices, checks that
each is a near tie, and then compares every element as strictly as ever.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from deformkit.comparing.choices import Choice, Pins, Rerun, Result
from deformkit.comparing.suppression import Suppression, padded
from deformkit.runtimes.base import Arrays

# Each of these costs a run of the model.
_RUNS_FOR_RUNNERS_UP = 4
_RUNS_FOR_BOXES = 8
_SWAPS_TRIED = 12
_LARGEST_SHIFT = 12
_CLEARLY_NEARER = 4
_UNCHANGED = 1e-3  # of the largest change
_NARROW = 8  # columns, each of which may have a unit of its own
_FAR = 1e9  # as a distance between rows


def guess_choices(actual: Arrays, run: Rerun, own: Result, tolerance: float) -> Iterator[Pins]:
    """Pins that might give `actual`, the cheapest guess first. `own` is the reference's run without pins."""
    yield from own.pins_for(actual, tolerance)
    shown = own.choice_pins(own.decisions_in(actual), tolerance)
    kept = {name: pin for name, pin in shown.items() if isinstance(own.choices.get(name), Suppression)}
    if not kept and (kept := _kept_boxes(actual, run, own, tolerance)):
        yield kept
    if kept:

        def rerun(pins: Pins) -> Result:
            return run({**kept, **pins})

        later = list(own.choices)[max(map(list(own.choices).index, kept)) + 1 :]
        for pins in _guess_rankings(actual, rerun, rerun({}), later, tolerance) if later else ():
            yield {**kept, **pins}
    yield from _guess_rankings(actual, run, own, list(own.choices), tolerance)


class _Pool:
    """The engine's rows, and those that the reference has given. Each output is [lists, rows, columns]."""

    def __init__(self, theirs: Arrays, tolerance: float) -> None:
        self._theirs, self._tolerance = theirs, tolerance
        lists, rows = next(iter(theirs.values())).shape[:2]
        self.candidates = np.empty((lists, 0), np.int64)  # behind each of the reference's rows, or -1 for padding
        self.distances = np.empty((lists, rows, 0))

    def add(self, candidates: np.ndarray, rows: Arrays) -> None:
        total = np.zeros(())
        for name, theirs in self._theirs.items():
            ours = rows[name]
            if ours.dtype.kind in "biu":  # labels only break ties, since an ArgMax may have flipped too
                total = total + (theirs[:, :, None, 0] != ours[:, None, :, 0]) * self._tolerance**2
                continue
            theirs, ours = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (theirs, ours))
            units = np.sqrt((theirs**2).mean((0, 1) if theirs.shape[-1] <= _NARROW else None) * theirs.shape[-1])
            theirs, ours = (array / np.where(units, units, 1) for array in (theirs, ours))
            total = (
                total + (theirs**2).sum(-1)[:, :, None] + (ours**2).sum(-1)[:, None] - 2 * theirs @ ours.swapaxes(1, 2)
            )
        self.candidates = np.concatenate([self.candidates, candidates.reshape(len(total), -1)], -1)
        self.distances = np.concatenate([self.distances, np.sqrt(np.abs(total))], -1)

    def match(self, is_allowed: Any = True) -> tuple[np.ndarray, np.ndarray]:
        """The candidate behind each of the engine's rows, and how far off it is. The closest rows choose first."""
        distances = np.where(is_allowed, self.distances, _FAR)
        chosen, errors = np.full(distances.shape[:2], -1), np.full(distances.shape[:2], np.inf)
        for number, (options, candidates) in enumerate(zip(distances, self.candidates, strict=True)):
            taken = np.zeros(len(candidates))
            for row in np.argsort(options.min(1), kind="stable"):
                if not taken[nearest := (options[row] + taken).argmin()]:
                    chosen[number, row], errors[number, row] = candidates[nearest], options[row, nearest]
                    taken[(candidates == candidates[nearest]) & (candidates >= 0)] = np.inf
        return chosen, errors


def _kept_boxes(actual: Arrays, run: Rerun, own: Result, tolerance: float) -> dict[str, np.ndarray]:
    """For the NMS nodes whose scores reach the outputs, where they tell the box behind each of the reference's rows."""
    nodes = {name: choice for name, choice in own.choices.items() if isinstance(choice, Suppression)}

    def hits(column: tuple[str, Any], node: Suppression) -> int:
        scores = node.scores_of(node.indices)[node.indices >= 0]
        return int(np.isin(own.outputs[column[0]][column[1]], scores[scores != 0]).sum())

    column = max(_columns(own.outputs), key=lambda c: sum(hits(c, node) for node in nodes.values()), default=None)
    if not (column and (nodes := {name: node for name, node in nodes.items() if hits(column, node)})):
        return {}
    (output, place), wanted = column, own.outputs[column[0]][column[1]].shape
    names = [name for name, array in own.outputs.items() if array.shape[: len(wanted)] == wanted and array.size]

    def rows_of(outputs: Arrays) -> Arrays:
        """Empty if they are not laid out as the reference's own. Their number may differ."""
        shape = outputs[output].shape[: len(wanted)]
        fits = all(outputs[name].shape == shape + own.outputs[name].shape[len(wanted) :] for name in names)
        fits = fits and len(shape) == len(wanted) and shape[:-1] == wanted[:-1] and shape[-1] > 0
        return {name: outputs[name].reshape(math.prod(shape[:-1]), shape[-1], -1) for name in names if fits}

    if not (theirs := rows_of(actual)):
        return {}
    # A candidate is a place in the scores of all these nodes and images, put end to end.
    lists = [(name, image) for name, node in nodes.items() for image in range(len(node.scores))]
    starts = np.cumsum([0, *(nodes[name].scores.shape[1] for name, _ in lists)])

    def pins(choose: Any, candidates: np.ndarray) -> dict[str, np.ndarray]:
        chosen = defaultdict(list)
        for (name, image), start, end in zip(lists, starts, starts[1:], strict=False):
            chosen[name].append(
                choose(nodes[name], image, candidates[(candidates >= start) & (candidates < end)] - start)
            )
        return {name: nodes[name].pin(padded(indices)) for name, indices in chosen.items()}

    def untried(node: Suppression, image: int, tried: np.ndarray) -> np.ndarray:
        """The boxes whose scores are nearest to that of an unmatched row."""
        boxes = np.setdiff1d(np.flatnonzero(node.scores[image] > node.floor - node.margin(tolerance)[image]), tried)
        after = np.searchsorted(unmatched, node.scores[image, boxes])
        gaps = np.abs(unmatched.take([after - 1, after], mode="clip") - node.scores[image, boxes]).min(0)
        return boxes[np.argsort(gaps, kind="stable")[: wanted[-1]]]  # what follows may let no more through

    pool, result = _Pool(theirs, tolerance), own
    for runs in range(_RUNS_FOR_BOXES + 1):
        by_score = defaultdict(list)  # identical images have the same scores, in the order of the images
        for (name, image), start in zip(lists, starts, strict=False):
            for index in (indices := result.choices[name].indices[image])[indices >= 0]:
                by_score[float(nodes[name].scores[image, index])].append(start + index)
        if rows := rows_of(result.outputs):
            scores = result.outputs[output][place].ravel().tolist()
            pool.add(np.array([by_score[score].pop(0) if by_score[score] else -1 for score in scores]), rows)
        chosen, errors = pool.match()
        unmatched = np.sort(actual[output][place].ravel()[errors.ravel() > tolerance / 2].astype(np.float64))
        if not len(unmatched) or runs == _RUNS_FOR_BOXES:
            break
        result = run(pins(untried, pool.candidates))
    return pins(lambda node, image, indices: node.completed(image, indices, tolerance), chosen)


def _columns(outputs: Arrays) -> Iterator[tuple[str, Any]]:
    """Each output and index that might hold the scores. Columns come first, so that one wins over its output."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f" and array.ndim}
    for name, array in floats.items():
        yield from ((name, np.s_[..., place]) for place in range(array.shape[-1] if array.ndim > 1 else 0))
    yield from ((name, ...) for name in floats)


def _guess_rankings(actual: Arrays, run: Rerun, own: Result, names: list[str], tolerance: float) -> Iterator[Pins]:
    """For the TopK and ArgMax nodes among `names`."""
    if any(actual[name].shape != array.shape for name, array in own.outputs.items()):
        return
    names = [name for name in names if not isinstance(own.choices[name], Suppression)]
    shown = {name: indices for name, indices in own.decisions_in(actual).items() if name in names}
    hidden = [name for name in names if name not in shown and own.choices[name].indices.shape[-1] > 1]
    if shown and len(names) < len(own.choices):
        yield shown
    if not hidden:
        return
    search = _RowSearch(actual, run, own, hidden[-1], tolerance)
    whole = {name: 0 for name, array in own.outputs.items() if search.row_count(array) == search.count}
    pins = {name: shown[name] for name in names[: names.index(search.name)] if name in shown}
    if whole:
        search.starts = whole
        yield shown | pins | search.among_runners_up(pins)
    if len(hidden) > 1 or not whole:  # each may have a stretch of the rows to itself
        found = dict(shown)
        for name in hidden:
            part = _RowSearch(actual, run, own, name, tolerance)
            found |= part.among_runners_up(found) if part.find_rows() else {}
        yield found
    if not whole:
        return
    for earlier in hidden[:-1]:
        if members := search.members(pins, earlier):
            pins |= members
            yield shown | pins | search.among_runners_up(pins)
    yield shown | pins | search.among_neighbours(pins)


class _RowSearch:
    """The outputs have a row for each index that the TopK `name` chose, in its order."""

    def __init__(self, actual: Arrays, run: Rerun, own: Result, name: str, tolerance: float) -> None:
        self.name, self._run, self._tolerance, self._own, self._actual = name, run, tolerance, own, actual
        self._choice = own.choices[name]
        *self._lists, self.count = self._choice.indices.shape
        self.starts: dict[str, int] = {}  # the outputs that hold its rows, each with the first of those rows

    def row_count(self, array: np.ndarray) -> int:
        lists, shape = tuple(extent for extent in self._lists if extent != 1), array.squeeze().shape
        return shape[len(lists)] if len(shape) > len(lists) and shape[: len(lists)] == lists and array.size else 0

    def _all_rows(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(math.prod(self._lists), self.row_count(array), -1)

    def _rows(self, outputs: Arrays) -> Arrays:
        return {name: self._all_rows(outputs[name])[:, i : i + self.count] for name, i in self.starts.items()}

    def find_rows(self) -> bool:
        """Set `starts` from the rows that change when each index takes its neighbour's place."""
        moved = self._run({self.name: self._choice.pin(np.roll(self._choice.indices, 1, -1))}).outputs
        for name, array in self._own.outputs.items():
            if array.dtype.kind == "f" and self.row_count(array) >= self.count and moved[name].shape == array.shape:
                changes = np.nan_to_num(np.abs(self._all_rows(moved[name]) - self._all_rows(array))).max((0, 2))
                if changes.max() > self._tolerance * np.abs(array).mean():
                    is_changed = changes > _UNCHANGED * changes.max()
                    self.starts[name] = int(np.convolve(is_changed, np.ones(self.count), "valid").argmax())
        return bool(self.starts)

    def _pool(self, pins: Pins, others: Any) -> tuple[Choice, _Pool]:
        """The reference's choice on `pins`, its rows, and those of each list of indices that `others` makes from it."""
        result, pool = self._run(pins), _Pool(self._rows(self._actual), self._tolerance)
        pool.add((choice := result.choices[self.name]).indices, self._rows(result.outputs))
        for indices in others(choice):
            pool.add(indices, self._rows(self._run({**pins, self.name: choice.pin(indices)}).outputs))
        return choice, pool

    def _match(self, choice: Choice, pool: _Pool, is_allowed: Any = True) -> dict[str, np.ndarray]:
        if choice.is_sorted:  # then a row's index must be a near tie of the one in that place
            candidates = choice.scores_of(pool.candidates.reshape(*self._lists, -1))
            gaps = np.abs(choice.scores_of(choice.indices)[..., None] - candidates[..., None, :])
            is_allowed = is_allowed & (gaps <= choice.margin(self._tolerance)[..., None]).reshape(pool.distances.shape)
        return {self.name: choice.pin(pool.match(is_allowed)[0].reshape(choice.indices.shape))}

    def _tied(self, choice: Choice) -> int:
        """How many indices that were not chosen are tied with one that was."""
        last = choice.scores_of(choice.indices).min(-1, keepdims=True)
        return int((choice.scores >= last - choice.margin(self._tolerance)).sum(-1).max()) - choice.indices.shape[-1]

    def _runners_up(self, choice: Choice, runs: int = _RUNS_FOR_RUNNERS_UP) -> Iterator[np.ndarray]:
        """The best indices, with runners-up in the last ones' place."""
        ranking, end, step = choice.ranking, self.count + self._tied(choice), max(self.count // 4, 1)
        for start in range(self.count, end, step)[:runs]:
            extra = ranking[..., start : min(start + step, end)]
            yield np.concatenate([ranking[..., : self.count - extra.shape[-1]], extra], -1)

    def among_runners_up(self, pins: Pins) -> dict[str, np.ndarray]:
        return self._match(*self._pool(pins, self._runners_up))

    def among_neighbours(self, pins: Pins) -> dict[str, np.ndarray]:
        """Tries each index in the places near its own, for models such as DINO, which add a query to each place."""

        def shifted(choice: Choice) -> Iterator[np.ndarray]:
            ranking = choice.ranking[..., : self.count + _LARGEST_SHIFT]
            for shift in range(1, min(_LARGEST_SHIFT, self.count - 1) + 1):
                yield np.roll(ranking[..., : self.count], shift, -1)
                yield np.roll(ranking, -shift, -1)[..., : self.count]

        choice, pool = self._pool(pins, shifted)
        return self._match(
            choice, pool, np.tile(np.eye(self.count, dtype=bool), pool.candidates.shape[1] // self.count)
        )

    def members(self, pins: Pins, earlier: str) -> dict[str, np.ndarray]:
        """What an earlier TopK chose, from the rows that appear and vanish as its runners-up are swapped in."""

        def nearest(indices: np.ndarray) -> np.ndarray:
            _, pool = self._pool({**pins, earlier: choice.pin(indices)}, lambda last: self._runners_up(last, 1))
            return pool.distances.min(-1)

        choice = self._run(pins).choices[earlier]
        count = choice.indices.shape[-1]
        swaps = min(_SWAPS_TRIED, count, self._tied(choice))
        if swaps < 1 or math.prod(choice.indices.shape[:-1]) != math.prod(self._lists):
            return {}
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
        return {earlier: choice.pin(np.take_along_axis(ranking, ranks.reshape(choice.indices.shape), -1))}
