"""One self-contained HTML page of a check: the verdict, a heat map, and the error by layer. It holds no script."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np
from PIL import Image

from deformkit.checking.locating import Evidence
from deformkit.checking.report import HEADINGS, CheckReport, Comparison
from deformkit.comparing.compare import LOCAL_FACTOR, Status
from deformkit.comparing.reference import NodeRun
from deformkit.core.shapes import format_shape

_DECADES = (-8, 1)  # that the bars span
_LARGEST_SIDE, _MOST_IMAGES = 256, 8
# From no error, through the error allowed, to ten times that. What is allowed stays blue.
_SHADES = {0: (247, 250, 253), 127: (120, 165, 210), 128: (253, 190, 90), 255: (165, 15, 30)}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 76em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em } h2 { font-size: 1.15em; margin-top: 1.8em } h3 { font-size: 1em; margin-bottom: .3em }
h1.failed, tr.failed td { color: #a50f1e } .note { color: #566070 }
h1, p, pre, td, th { overflow-wrap: anywhere } pre { white-space: pre-wrap; background: #f3f5f8; padding: .8em }
table { border-collapse: collapse; width: 100%; table-layout: fixed; font-size: .9em }
td, th { text-align: left; vertical-align: top; padding: .2em .5em; border-bottom: 1px solid #e3e7ec }
tr.first { background: #fdeee0; font-weight: 600 }
.bar { position: relative; height: 1.1em; background: #f3f5f8 } .bar * { position: absolute; height: 100% }
.bar b { background: #78a5d2 } .failed .bar b { background: #c9404c } .bar i { border-left: 2px solid #1c2430 }
figure { display: inline-block; margin: 0 1em 1em 0 }
figure img { width: 260px; image-rendering: pixelated; border: 1px solid #8a94a3; padding: 3px }
"""


def page(report: CheckReport, evidence: Evidence | None) -> str:
    return "\n".join(_parts(report, evidence))


def _parts(report: CheckReport, evidence: Evidence | None) -> Iterator[str]:
    yield '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    yield f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    yield f"<title>deformkit check {escape(report.model)}</title><style>{_STYLE}</style>"
    yield f'<h1 class="{"passed" if report.passed else "failed"}">{escape(report.verdict)}</h1>'
    yield f"<p>{escape(' and '.join(filter(None, [report.model, report.engine])))}</p>"
    yield from (f'<p class="note">For this check: {escape(line)}</p>' for line in report.conversion)
    if report.mismatch:
        yield f"<pre>{escape(str(report.mismatch))}</pre>"
    if evidence and evidence.outcome.errors is not None:
        yield from _heat_maps(evidence, evidence.outcome.errors)
    yield "<h2>Error by layer</h2>"
    yield '<p class="note">Bars are relative L2 errors, on a log scale from 1e-8 to 10. A line is the tolerance.</p>'
    first = report.mismatch.comparison if report.mismatch else None
    if report.layers:
        yield f"<h3>The tensors inside the model, at {escape(report.layers[0].run)}</h3>"
        yield from _table(report.layers, first, is_brief=True)
    for stage, status in report.stages.items():
        yield f"<h3>{HEADINGS[stage]}: {status}</h3>"
        yield from _table(report.of(stage), first)
    yield "</html>\n"


def _table(rows: Sequence[Comparison], first: Comparison | None, is_brief: bool = False) -> Iterator[str]:
    yield '<table><col style="width:30%"><col style="width:6em"><col style="width:22%"><col>'
    run = rows[0].run if len({row.run for row in rows}) == 1 else ""
    for row in rows:
        if row.run not in (run, ""):
            yield f'<tr><th colspan="4" class="note">at {escape(run := row.run)}</th></tr>'
        bar = ""
        if row.status != Status.NOT_RUN:
            error = math.inf if row.relative_error is None else row.relative_error
            bar = f'<b style="width:{_share(error)}"></b><i style="left:{_share(row.tolerance or 0)}"></i>'
            bar = f'<div class="bar">{bar}</div>'
        classes = "failed" * (row.status == Status.FAILED) + " first" * (row == first)
        detail = row.detail.partition(" (allowed")[0] if is_brief else row.detail
        cells = escape(row.subject), row.status, bar, escape(detail)
        yield f'<tr class="{classes}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
    yield "</table>"


def _share(error: float) -> str:
    low, high = _DECADES
    return f"{np.interp(math.log10(max(error, 10.0**low)), (low, high), (0, 100)):.1f}%"


def _heat_maps(evidence: Evidence, errors: np.ndarray) -> Iterator[str]:
    row, rank = evidence.comparison, errors.ndim
    axes = list(range(max(rank - 2, 0), rank))
    if isinstance(evidence.subject, NodeRun) and evidence.subject.node.kernel.operator.inputs[0].axes[1] == "H":
        axes = [1, 2]  # channels last
    images = errors if rank > 2 else errors.reshape(1, -1, errors.shape[-1])
    images = images.max(tuple(axis for axis in range(1, rank) if axis not in axes)) if rank > 3 else images
    shown = np.sort(np.argsort(-images.max((1, 2)), kind="stable")[:_MOST_IMAGES])
    allowed = max(LOCAL_FACTOR * (row.tolerance or 0), 1e-30)
    yield f"<h2>Heat map of {escape(row.subject)}</h2>"
    yield (
        f'<p class="note">Stage {row.stage}, at {escape(row.run)}. The tensor is {format_shape(errors.shape)}. Each '
        f"cell is the largest error at its place on ax{'es' if rank > 1 else 'is'} {' and '.join(map(str, axes))}. "
        "White to blue is within what one element is allowed, and orange to red is up to ten times that, or more.</p>"
    )
    for index in shown:
        image = _pooled(images[index]).astype(np.float64) / allowed
        shades = np.where(image <= 1, 127 * np.sqrt(image), 128 + 127 * np.log10(image.clip(1, 10)))
        height = 260 * min(max(images.shape[1] / images.shape[2], 0.15), 1.5)
        yield (
            f'<figure><img alt="heat map" style="height:{height:.0f}px" src="{_png(shades.astype(np.uint8))}">'
            f"<figcaption>{f'[{index}]: ' * (rank > 2)}worst {images[index].max():.1e}</figcaption></figure>"
        )


def _pooled(image: np.ndarray) -> np.ndarray:
    """By the maximum, so that one wrong pixel stays."""
    for axis, extent in enumerate(image.shape):
        image = np.maximum.reduceat(image, np.arange(0, extent, math.ceil(extent / _LARGEST_SIDE)), axis)
    return image


def _png(shades: np.ndarray) -> str:
    palette = np.transpose([np.interp(range(256), list(_SHADES), part) for part in zip(*_SHADES.values(), strict=True)])
    image, png = Image.fromarray(shades), io.BytesIO()
    image.putpalette(palette.astype(np.uint8).tobytes())
    image.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
