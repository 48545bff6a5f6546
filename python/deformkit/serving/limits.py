"""The shapes that a served model takes, which Triton's configuration can't express."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from deformkit.core.errors import InputError
from deformkit.core.shapes import Shape, format_shapes, require_multiples
from deformkit.runtimes.base import Arrays


class Limits(NamedTuple):
    maxima: Sequence[Mapping[str, Shape]]  # a request must fit one of them, if there are any
    multiples: Mapping[str, Shape]

    @classmethod
    def from_json(cls, text: str | None) -> Self:
        return cls(**json.loads(text)) if text else cls([], {})

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    def with_batch(self, rows: int) -> Self:
        """These limits, raised if none of them takes a batch of `rows`."""
        if not rows or any(all(shape[0] >= rows for shape in maximum.values()) for maximum in self.maxima):
            return self
        maxima = [{name: (rows, *shape[1:]) for name, shape in maximum.items()} for maximum in self.maxima]
        return self._replace(maxima=maxima)

    def require(self, feed: Arrays) -> None:
        shapes = {name: array.shape for name, array in feed.items()}
        if self.maxima and not any(_fits(shapes, maximum) for maximum in self.maxima):
            raise InputError(
                f"The model takes at most {' or '.join(map(format_shapes, self.maxima))}, but got "
                f"{format_shapes(shapes)}. Send smaller inputs, or serve it with a larger --shape"
            )
        require_multiples(shapes, self.multiples)


def _fits(shapes: Mapping[str, Shape], maximum: Mapping[str, Shape]) -> bool:
    return all(extent <= most for name in shapes for extent, most in zip(shapes[name], maximum[name], strict=False))
