"""Whether requests can be joined along the first axis, for a user who asks for that."""

import numpy as np

from deformkit.core.errors import InputError
from deformkit.core.shapes import Profile
from deformkit.graph.memory import require_room
from deformkit.runtimes.base import Arrays, Runtime

DEFAULT_LIMIT = 32
_TOLERANCE = 1e-3  # of a row's answer


def batch_limit(runtime: Runtime, profiles: list[Profile], asked: int | None, is_bounded: bool) -> int:
    """The most rows in a batch. `is_bounded` says that the model takes no shapes outside its profiles."""
    inputs = {name: value.shape for name, value in runtime.inputs.items()}
    for name, shape in (inputs | runtime.output_shapes()).items():
        if not shape or (isinstance(shape[0], int) and shape[0] >= 0):
            raise _refusal(f"{name!r} has no dynamic first axis")
    ranges = [(shapes.minimum[0], shapes.maximum[0]) for profile in profiles for shapes in profile.values()]
    largest = {high for low, high in ranges if is_bounded or low != high}
    if is_bounded:
        if any(low > 1 for low, _ in ranges):
            raise _refusal("one of its profiles takes no batch of 1")
        if len(largest) > 1 and not asked:
            raise InputError("The largest batches of the model's profiles differ. Choose one with --max-batch-size")
        if asked and asked > min(largest):
            raise InputError(f"--max-batch-size is {asked}, but the model was built for at most {min(largest)}")
    if (limit := asked or max(largest, default=DEFAULT_LIMIT)) < 2:
        raise _refusal("its largest batch is 1")
    return limit


def refuse_mixed_rows(runtime: Runtime, feed: Arrays, given: Arrays) -> str | None:
    """Run two rows of the shapes in `feed`, and then each beside another. This finds only plain cases.

    Returns the reason if the model did not run.
    """
    try:
        require_room(runtime.signature, {name: (2, *array.shape[1:]) for name, array in feed.items()})
        rows = {name: _three_rows(array, given.get(name)) for name, array in feed.items()}
        pairs = [[0, 1], [0, 2], [2, 1], [0, 1]]
        answers = [runtime.run({name: array[pair] for name, array in rows.items()}) for pair in pairs]
    except InputError as error:
        return str(error)
    for name in runtime.outputs:
        first, *changed, again = (answer[name] for answer in answers)
        if wrong := [array.shape for array in (first, *changed, again) if array.shape[:1] != (2,)]:
            raise _refusal(f"a batch of 2 gave {name!r} the shape {list(wrong[0])}")
        for row, other in enumerate(changed):
            # A model may be random, and TensorRT-RTX changes its kernels once it has compiled those for a shape.
            size = _distance(first[row], np.zeros_like(first[row]))
            allowed = max(4 * _distance(first[row], again[row]), _TOLERANCE * size)
            if _distance(first[row], other[row]) > allowed:
                raise _refusal(f"a row's {name!r} changes with the other rows of its batch")
    return None


def _refusal(reason: str) -> InputError:
    return InputError(f"This model can't be batched: {reason}. Drop --batching")


def _three_rows(like: np.ndarray, given: np.ndarray | None) -> np.ndarray:
    random, shape = np.random.default_rng(0), (3, *like.shape[1:])
    if like.dtype.kind not in "biu":
        rows = random.standard_normal(shape, np.float32).astype(like.dtype)
        rows[2] *= 8  # passes a threshold that the others stay below
    elif given is not None:
        return np.resize(given, shape)  # noise might be no valid index
    else:
        rows = random.integers(256 if like.dtype == np.uint8 else 2, size=shape).astype(like.dtype)
    if given is not None:
        rows[: len(given)] = given[:3]
    return rows


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    if first.shape != second.shape:
        return np.inf
    a, b = (np.nan_to_num(np.ravel(array).astype(np.float64), posinf=0, neginf=0) for array in (first, second))
    return float(np.linalg.norm(a - b))
