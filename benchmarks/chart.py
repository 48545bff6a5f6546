"""Draw the README's chart from the table that gpu_kernels.py prints: the fp16 speed-up over the fastest peer."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
HEADER = ["case", "type", "deformkit", "ratio", "peers", "floor"]
INK, FASTER, SLOWER = "#797f87", "#2f81f7", "#d9730d"  # each can be read on white and on black
STYLE: dict[Any, Any] = {
    "figure.constrained_layout.wspace": 0.06,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "deformkit",
}
COLUMNS = (("DCNv4", "FlashDeformAttn", "MSDeformAttn", "TINShift", "PSAMask"), ("DeformConv2d", "MaskedConv2d"))

Ratios = dict[str, dict[str, float]]  # by operator and case


def read_ratios(path: Path) -> Ratios:
    """Those of the first kernel table. A case that has no fp16 peer is left out."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in path.read_text().splitlines()]
    ratios: Ratios = {}
    for row in rows[rows.index(HEADER) + 2 :] if HEADER in rows else ():
        if not row:
            break
        if row[1] == "float16" and row[3]:
            operator, case = row[0].split(" ", 1)
            ratios.setdefault(operator, {})[case] = float(row[3])
    if not ratios:
        raise SystemExit(f"{path} has no table from gpu_kernels.py with fp16 ratios. Run that with --peers")
    return ratios


def draw(ratios: Ratios) -> Figure:
    columns = [{operator: ratios[operator] for operator in column if operator in ratios} for column in COLUMNS]
    height = max(sum(len(cases) + 1 for cases in column.values()) for column in columns)
    widest = max(2, *(ratio for cases in ratios.values() for ratio in cases.values()))
    figure = Figure((9.5, 0.7 + 0.2 * height), layout="constrained")
    figure.supxlabel("fp16 speed-up over the fastest peer", fontsize=10)
    for axes, column in zip(figure.subplots(1, len(columns)), columns, strict=True):
        labels: list[str] = []
        for operator, cases in column.items():
            labels += [operator, *cases]
            colours = [FASTER if ratio >= 1 else SLOWER for ratio in cases.values()]
            axes.barh(range(len(labels) - len(cases), len(labels)), list(cases.values()), 0.7, color=colours)
            for row, ratio in enumerate(cases.values(), len(labels) - len(cases)):
                axes.text(1.02 * widest, row, f"{ratio:.2f}x", va="center")
        axes.set_yticks(range(len(labels)), labels)
        for label in axes.get_yticklabels():
            label.set_fontweight("bold" if label.get_text() in column else "normal")
        ticks = range(1, int(widest) + 1)
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set(xlim=(0, widest), ylim=(height - 0.4, -0.5))
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.axvline(2, color=INK, linewidth=0.8, linestyle="--")
        axes.tick_params(left=False)
        axes.spines[["left", "top", "right"]].set_visible(False)
    return figure


def save(make_figure: Callable[[], Figure], path: Path) -> None:
    with mpl.rc_context(STYLE):
        make_figure().savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", default=DOCS / "performance.md")
    parser.add_argument("--out", type=Path, default=DOCS / "speed.svg", help="an SVG or PNG file")
    options = parser.parse_args()
    save(lambda: draw(read_ratios(options.table)), options.out)


if __name__ == "__main__":
    main()
