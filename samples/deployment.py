"""What the samples that start from torch share: seeded weights, and the way from a model to its engines."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

import deformkit
import deformkit_torch
from deformkit_torch.verification import compare_file

Model = TypeVar("Model", bound=nn.Module)
BATCHES = (1, 3)


class Sample(NamedTuple):
    factory: Callable[[], nn.Module]
    input_name: str
    shape: tuple[int, ...]  # of one item of a batch
    # Makes the model to compare with, if the original takes one image at a time.
    as_reference: Callable[[nn.Module], nn.Module] = lambda model: model


class Results(NamedTuple):
    report: deformkit_torch.Report
    errors: dict[tuple[str, int], float]  # against the original, by precision and batch size
    builds: dict[str, Any]  # by precision


@torch.no_grad()
def seeded(factory: Callable[[], Model], image: tuple[int, ...] | None = None) -> Model:
    """A model whose random weights keep the signal's size. New layers predict no offsets, which would prove little.

    Given the shape of an `image`, its batch normalisations take their statistics from random ones.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = factory()
        model.eval()
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        if image:
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.train().momentum = 1.0
            model(torch.randn(4, *image))
    model.eval()
    return model


def deploy(sample: Sample, stem: Path, say: Callable[[Any], None] = print) -> Results:
    """Exports, checks and builds a sample in fp32 and fp16, and compares each file with the original."""
    model, name = sample.factory(), sample.input_name
    files = {"fp32": Path(f"{stem}.onnx"), "fp16": Path(f"{stem}.fp16.onnx")}
    shapes = {name: ((BATCHES[0], *sample.shape), (2, *sample.shape), (BATCHES[1], *sample.shape))}
    report = deformkit_torch.export_for_shapes(model, files["fp32"], shapes)
    say(report)
    say(deformkit.convert(files["fp32"], files["fp16"], precision="fp16", shapes=shapes))

    results = Results(report, {}, {})
    for precision, path in files.items():
        for batch in BATCHES:
            inputs = torch.randn(batch, *sample.shape, generator=torch.Generator().manual_seed(batch))
            error = max(compare_file(sample.as_reference(model), inputs, path).values())
            results.errors[precision, batch] = error
            say(f"{path} is within {error:.1e} of the original at batch {batch}")
        say(check := deformkit.check(path, shapes=shapes))
        if not check.passed:
            raise SystemExit(f"The check of {path} failed")
        results.builds[precision] = deformkit.build(path, path.with_suffix(".engine"), shapes)
        say(results.builds[precision])
    return results


def main(samples: Mapping[str, Sample], description: str) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--only", choices=list(samples), help="the one model to run (default: each)")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the ONNX files and the engines")
    options = parser.parse_args()
    for name in [options.only] if options.only else samples:
        deploy(samples[name], options.out / name)
