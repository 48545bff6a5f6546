"""`--inputs` and the options that say how to read images, which several commands share."""

import inspect
from collections.abc import Callable
from fractions import Fraction
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer


def _numbers(text: str) -> Any:
    try:
        return tuple(float(Fraction(part)) for part in text.strip("[]() ").replace(",", " ").split())
    except (ValueError, ZeroDivisionError, OverflowError):
        raise typer.BadParameter(f"{text!r} must be numbers like 0.485,0.456,0.406 or 1/255") from None


def _option(metavar: str, text: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False, **settings)


_INPUTS_HELP = "An .npz file of arrays by input name, an image file, or a folder of images. It may be repeated."


def _gather(
    inputs: Annotated[list[Path] | None, _option("FILE|DIR", _INPUTS_HELP)] = None,
    scale: Annotated[Any, _option("X", "Multiplies pixels of 0 to 255. The default is 1/255.", parser=_numbers)] = None,
    mean: Annotated[Any, _option("A,B,C", "Is subtracted from the scaled pixels.", parser=_numbers)] = None,
    std: Annotated[Any, _option("A,B,C", "Divides them after that.", parser=_numbers)] = None,
    channel_order: Annotated[str | None, _option("rgb|bgr", "The model's. The default is rgb.")] = None,
    image_input: Annotated[str | None, _option("NAME", "The input for the images, if several take them.")] = None,
) -> Any:
    options = {"scale": scale, "mean": mean, "std": std, "channel_order": channel_order, "name": image_input}
    if not (options := {name: value for name, value in options.items() if value is not None}):
        return inputs or None
    from deformkit.data.images import Images, is_image_path

    if not (paths := list(filter(is_image_path, inputs or ()))):
        raise typer.BadParameter("the options for images need an image file or a folder in --inputs")
    return [Images(paths, **options), *(path for path in inputs or () if path not in paths)]


def with_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """Put these options in the place of the command's `inputs` parameter, which then gets what they describe."""
    own, added = inspect.signature(command).parameters, inspect.signature(_gather).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        inputs = _gather(**{name: arguments.pop(name) for name in added})
        command(inputs=inputs, **arguments)

    parameters = [new for name, old in own.items() for new in (added.values() if name == "inputs" else [old])]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
