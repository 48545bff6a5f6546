"""Draw the README's chart of whole-model speed-ups from the benchmarks' results, and print them as a Markdown table."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from chart import DOCS, FASTER, INK, SLOWER, save
from model_timing import ONNXRUNTIME, OURS, PEER, PLAIN, RESULTS, STOCK, TENSORRT, Row, read_rows
from model_zoo import MODELS

HEADINGS = {
    ONNXRUNTIME: "onnxruntime-gpu\nagainst the fastest stock file",
    TENSORRT: "TensorRT-RTX, engines cut at our nodes\nwith the plugin called between them,\n"
    "against the fastest plugin-free engine",
}
COLUMNS = ("model", "runtime", "fastest stock", "fastest peer", "deformkit", "speed-up", "error, stock", "error, ours")

Fastest = dict[tuple[str, str, str], Row]  # by model, runtime and side


def fastest_of(rows: list[Row]) -> Fastest:
    """Of those that ran and gave the right outputs."""
    rows = sorted((row for row in rows if row.counts), key=lambda row: -row.ms)
    return {(row.model, row.runtime, row.side): row for row in rows}


def speed_ups(fastest: Fastest, runtime: str) -> dict[str, float]:
    pairs = {model: [fastest.get((model, runtime, side)) for side in (STOCK, OURS)] for model in MODELS}
    return {model: stock.ms / ours.ms for model, (stock, ours) in pairs.items() if stock and ours}


def table(fastest: Fastest) -> Iterator[str]:
    yield f"| {' | '.join(COLUMNS)} |"
    yield "| --- " * len(COLUMNS) + "|"
    for runtime, label in ((ONNXRUNTIME, ONNXRUNTIME), (TENSORRT, f"{TENSORRT}, cut"), (PLAIN, PLAIN)):
        for model, ratio in speed_ups(fastest, runtime).items():
            stock, ours = (fastest[model, runtime, side] for side in (STOCK, OURS))
            peer = fastest.get((model, runtime, PEER))
            times = f"{stock.ms:.2f}, {stock.variant}", f"{peer.ms:.2f}" if peer else "", f"{ours.ms:.2f}"
            cells = MODELS[model].title, label, *times, f"{ratio:.2f}", f"{stock.error:.0e}", f"{ours.error:.0e}"
            yield f"| {' | '.join(cells)} |"


def draw(fastest: Fastest) -> Figure:
    columns = {runtime: speed_ups(fastest, runtime) for runtime in HEADINGS}
    best = {model: max(column.get(model, 0) for column in columns.values()) for model in MODELS}
    models = sorted(filter(best.get, best), key=best.__getitem__, reverse=True)
    if not models:
        raise SystemExit("No model has a time for both deformkit and a stock file")
    figure = Figure((9.5, 1.3 + 0.28 * len(models)), layout="constrained")
    figure.supxlabel(f"fp16 speed-up, {', '.join(sorted({row.card for row in fastest.values()}))}", fontsize=10)
    for axes, (runtime, ratios) in zip(figure.subplots(1, len(columns), sharey=True), columns.items(), strict=True):
        colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios.values()]
        bars = axes.barh([models.index(model) for model in ratios], list(ratios.values()), 0.7, color=colours)
        axes.bar_label(bars, fmt="{:.2f}x", padding=3)
        axes.set_yticks(range(len(models)), [MODELS[model].title for model in models])
        axes.set(xlim=(0, 1.18 * best[models[0]]), ylim=(len(models) - 0.4, -0.6))
        axes.set_title(HEADINGS[runtime], fontsize=9)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.tick_params(left=False)
        axes.spines[["left", "top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, nargs="?", default=RESULTS)
    parser.add_argument("--out", type=Path, default=DOCS / "whole_models.svg", help="an SVG or PNG file")
    options = parser.parse_args()
    rows = read_rows(options.csv)
    fastest = fastest_of(rows)
    print(*table(fastest), "", *(f"- {row}" for row in rows if not row.counts), sep="\n")
    save(lambda: draw(fastest), options.out)


if __name__ == "__main__":
    main()
