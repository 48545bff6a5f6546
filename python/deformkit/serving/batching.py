"""Decide whether requests may be joined along the first axis, which they may only if no row affects another."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deformkit.errors import InputError, TooLarge
from deformkit.memory import require_room
from deformkit.model_file import values
from deformkit.passes.editing import HALF_TYPES, subgraphs
from deformkit.serving.models import Arrays, Model, Tensor
from deformkit.shapes import Shape

DEFAULT_LIMIT = 32
_ROWS = 3
# Differences allowed in a row's answer, as a share of the difference between the answers to two distinct rows.
_SAME_KERNELS = 1e-3
_ROUNDING, _COARSE_ROUNDING = 1e-2, 0.1  # another batch size or place may mean a kernel that rounds differently
_ATTEMPTS = 3
_QUIET, _LOUD = 0.01, 1000.0
_BRANCHES = ("If", "Loop", "Scan", "NonZero", "Unique", "Compress", "NonMaxSuppression")


class Batching(NamedTuple):
    limit: int  # 0 if requests are never joined
    reason: str


class _NotABatch(Exception):
    """The first axis is no batch, whoever says so."""


class _Unproven(Exception):
    """The trial can't tell."""


def decide(model: Model, given: Arrays, wanted: bool | None, limit: int | None, bounded: bool) -> Batching:
    """With `wanted` None, batch if the rows prove independent. With True, batch unless they prove dependent.

    `given` holds real inputs for the trial. `bounded` says that the model takes no shapes outside its profiles.
    """
    if wanted is False:
        return Batching(0, "--no-batching was given")
    try:
        _require_batch_axes(model)
        limit = _limit(model, limit, bounded)
        try:
            _Trial(model, given, min(limit, _ROWS)).run()
            if model.source:
                _refuse_what_noise_may_miss(model.source.model.graph, list(model.source.inputs.values()))
        except _Unproven as doubt:
            if wanted:
                return Batching(limit, f"on your word that its rows are independent: {doubt}")
            return Batching(0, f"{doubt}. If you know that its rows are independent, pass --batching")
    except _NotABatch as reason:
        if wanted:
            raise InputError(f"This model can't be batched: {reason}. Drop --batching") from None
        return Batching(0, str(reason))
    return Batching(limit, "no row changed another's answer in a trial")


def _require_batch_axes(model: Model) -> None:
    for name, tensor in (model.inputs | model.outputs).items():
        if tensor.shape[:1] != (-1,):
            raise _NotABatch(f"{name!r} has no dynamic first axis")


def _limit(model: Model, asked: int | None, bounded: bool) -> int:
    ranges = [(shapes.minimum[0], shapes.maximum[0]) for profile in model.profiles for shapes in profile.values()]
    largest = {high for low, high in ranges if bounded or low != high}
    if bounded:
        if any(low > 1 for low, _ in ranges):
            raise _NotABatch("one of the engine's profiles takes no batch of 1")
        if len(largest) > 1 and not asked:
            raise _NotABatch("the largest first extents of its profiles differ, and no --max-batch-size chooses one")
        if asked and asked > min(largest):
            raise InputError(f"--max-batch-size is {asked}, but the engine was built for at most {min(largest)}")
    limit = asked or max(largest, default=DEFAULT_LIMIT)
    if limit < 2:
        raise _NotABatch("its largest batch is 1")
    return limit


class _Trial:
    """Runs a batch, and then each of its rows beside other neighbours, in another place, and alone."""

    def __init__(self, model: Model, given: Arrays, count: int) -> None:
        self._model, self._count = model, count
        self._random = np.random.default_rng(0)
        if not model.profiles:
            raise _Unproven("nothing says what shapes to try it at, so give --shape or --inputs")
        shapes = {name: shapes.best[1:] for name, shapes in model.profiles[0].items()}
        shapes |= {name: array.shape[1:] for name, array in given.items()}
        try:
            require_room(model.signature, {name: (count, *shape) for name, shape in shapes.items()})
        except TooLarge as error:
            raise _Unproven(f"there is no room for a trial ({error})") from None
        self._feed = {name: self._draw(tensor, (count, *shapes[name])) for name, tensor in model.inputs.items()}
        for name, array in self._feed.items():
            if name in given:
                # Noise makes up for missing rows of floats. It might be no valid integer.
                rows = min(count, len(given[name])) if _is_float(array) else count
                array[:rows] = np.resize(given[name], array.shape)[:rows]
            elif _is_float(array):
                array[0] *= array.dtype.type(_QUIET)  # stays below any threshold that its neighbours pass
            elif array.dtype == np.uint8:
                array[0] //= 16

    def run(self) -> None:
        try:
            self._expected = self._answers(self._feed)
            self._spreads = {name: _spread(array) for name, array in self._expected.items()}
            for row in range(self._count):
                for feed in self._beside_strangers(row):
                    with suppress(InputError):  # a model may refuse such values
                        self._require_unmoved(row, feed)
            backwards = self._answers({name: array[::-1].copy() for name, array in self._feed.items()})
            alone = [
                self._answers({name: array[row : row + 1] for name, array in self._feed.items()})
                for row in range(self._count)
            ]
        except InputError as error:
            raise _Unproven(f"a trial batch failed ({error}), so give real --inputs") from None
        for name, expected in self._expected.items():
            allowed = self._spreads[name] * (_ROUNDING if _is_all_fp32(self._model) else _COARSE_ROUNDING)
            if not allowed:
                raise _Unproven(f"{name!r} came out alike for all rows of a trial, so give distinct rows in --inputs")
            for row, answers in enumerate(alone):
                if _distance(backwards[name][-1 - row], expected[row]) > allowed:
                    raise _Unproven(f"a row's {name!r} depends on its place in the batch")
                # Sorted, because other kernels may reorder a detector's near-tied results.
                if _distance(np.sort(answers[name][0], axis=None), np.sort(expected[row], axis=None)) > allowed:
                    raise _Unproven(f"a row's {name!r} is not the same alone as in a batch")

    def _draw(self, tensor: Tensor, shape: Shape) -> np.ndarray:
        if tensor.dtype.kind in "biu":  # 0 and 1 are valid as most masks, indices and counts
            return self._random.integers(256 if tensor.dtype == np.uint8 else 2, size=shape).astype(tensor.dtype)
        return self._random.standard_normal(shape, np.float32).astype(tensor.dtype)

    def _beside_strangers(self, row: int) -> Iterator[Arrays]:
        # NaN passes through any arithmetic, however small its weight, and large values through comparisons.
        for scale in (_LOUD, np.nan):
            feed = {name: self._draw(self._model.inputs[name], array.shape) for name, array in self._feed.items()}
            for name, array in feed.items():
                if _is_float(array):
                    array *= array.dtype.type(scale)
                array[row] = self._feed[name][row]
            yield feed

    def _answers(self, feed: Arrays) -> Arrays:
        rows = len(next(iter(feed.values())))
        answers = self._model.run(feed)
        for name, array in answers.items():
            if array.shape[:1] != (rows,):
                raise _NotABatch(f"a batch of {rows} gave {name!r} the shape {list(array.shape)}")
        return answers

    def _require_unmoved(self, row: int, feed: Arrays) -> None:
        for _ in range(_ATTEMPTS):
            if not (name := self._changed_output(row, self._answers(feed))):
                return
            # TensorRT-RTX changes kernels once it has compiled those for a shape, which is no fault of the neighbours.
            again = self._answers(self._feed)
            if not self._changed_output(row, again):
                raise _NotABatch(f"a row's {name!r} changes with the other rows of its batch")
            self._expected = again
        raise _Unproven(f"{name!r} changes from run to run")

    def _changed_output(self, row: int, answers: Arrays) -> str | None:
        for name, array in answers.items():
            if _distance(array[row], self._expected[name][row]) > _SAME_KERNELS * self._spreads[name]:
                return name
        return None


def _is_all_fp32(model: Model) -> bool:
    """An engine does not say what types it computes in."""
    return bool(model.source) and not any(value.dtype in HALF_TYPES for value in values(model.signature.model))


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"


def _differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Zero where both hold the same NaN or infinity, and infinite where only one does."""
    a, b = np.ravel(first).astype(np.float64), np.ravel(second).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(a - b), np.inf, a - b))


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.linalg.norm(_differences(first, second))) if first.shape == second.shape else np.inf


def _spread(rows: np.ndarray) -> float:
    differences = (_differences(rows[0], row) for row in rows[1:])
    return max(float(np.linalg.norm(row[np.isfinite(row)])) for row in differences)


def _refuse_what_noise_may_miss(graph: ir.Graph, inputs: list[ir.Value]) -> None:
    """Steps that look across the batch, or branch on its data, may act only on inputs that no trial draws."""
    data = set(inputs)
    for node in graph:
        steps = [node, *(step for body in subgraphs(node) for step in body.all_nodes())]
        if node.op_type in ("Shape", "Size") or not any(data.intersection(step.inputs) for step in steps):
            continue
        data.update(node.outputs)
        if node.op_type in _BRANCHES and data.intersection(node.inputs):
            raise _Unproven(f"what its {node.op_type} node does depends on the data")
        if node.op_type.startswith("Reduce") and _reduces_batch(node, inputs[0]):
            raise _Unproven(f"its {node.op_type} node {node.name or node.outputs[0].name!r} reads the whole batch")


def _reduces_batch(node: ir.Node, first_input: ir.Value) -> bool:
    axes = node.attributes.get_ints("axes")
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        constant = ir.convenience.get_const_tensor(node.inputs[1])
        if constant is None:
            return False
        axes = constant.numpy().ravel().tolist()
    if not axes:
        return not node.attributes.get_int("noop_with_empty_axes")
    reduced, batch = node.inputs[0], first_input.shape
    if reduced is None or reduced.shape is None or batch is None:
        return 0 in axes
    return any(reduced.shape[axis] == batch[0] for axis in axes)
