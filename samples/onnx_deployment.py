"""What the samples that start from an ONNX file share: the way from that file to its engines. It needs no torch."""

from collections.abc import Iterator
from pathlib import Path

import deformkit

BATCHES = (1, 3)


def deploy(plain: Path, input_name: str, item_shape: tuple[int, ...]) -> Iterator[Path]:
    """Converts, checks and builds a file in fp32 and fp16, and yields each converted file."""
    shapes = {input_name: [(batch, *item_shape) for batch in (*BATCHES, BATCHES[-1])]}
    print(deformkit.inspect(plain))
    for precision in ("fp32", "fp16"):
        converted = plain.with_suffix(f".{precision}.onnx")
        print(deformkit.convert(plain, converted, precision))
        # Given the plain file, check and build convert it themselves, and check compares the result with it.
        print(check := deformkit.check(plain, shapes=shapes, precision=precision))
        if not check.passed:
            raise SystemExit(f"The check of {plain} in {precision} failed")
        print(deformkit.build(plain, converted.with_suffix(".engine"), shapes, precision=precision))
        yield converted
