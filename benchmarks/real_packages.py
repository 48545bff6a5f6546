"""Take other projects' models through one `deformkit export` command and `build`, and write the table in the docs.

    python benchmarks/real_packages.py [NAME ...] [--aliked aliked-n16.pth] [--out FOLDER]
    python benchmarks/real_packages.py --table-only

Each row that is run replaces its line in docs/models.csv, from which the table in docs/models.md is written. A row
whose package is not installed keeps its line. docs/models.md says what to install.
"""

import argparse
import csv
import io
import json
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any, NamedTuple

from typer.main import get_command

import deformkit
import package_models
from deformkit.cli import app
from deformkit.core.shapes import shapes_at
from deformkit.data.feeds import stored_arrays
from deformkit.graph.model_file import load_model
from deformkit.graph.profiles import noted_profiles
from deformkit_torch.exporting import loading
from deformkit_torch.exporting.examples import Examples
from deformkit_torch.exporting.outputs import parse_outputs, select_outputs
from deformkit_torch.verification import compare_file
from jobs import run_jobs

DOCS = Path(__file__).resolve().parents[1] / "docs"
FIELDS = ("name", "package", "model", "command", "exporter", "plugin_layers", "error", "failure")
ALIKED_WEIGHTS = "aliked-n16.pth"


class Row(NamedTuple):
    package: str  # as pip names it
    model: str  # and how it differs from the published one
    arguments: str  # of `deformkit export`, which runs in a folder of the row's own
    prepare: Callable[[], None] | None = None  # writes the files that the arguments name into that folder


def _mmdet(model: str, config: str) -> Row:
    arguments = f"mmdet:{config} --checkpoint weights.pth --shape input:1x3x256x320"
    return Row("onedl-mmdetection", model, arguments, partial(package_models.save_mmdet_weights, config))


ROWS = {
    "dino": _mmdet("DINO, ResNet-50", package_models.DINO),
    "vfnet": _mmdet("VFNet, ResNet-50 with DCNv2", package_models.VFNET),
    "dyhead": _mmdet("ATSS with DyHead, ResNet-50", package_models.DYHEAD),
    "mask_rcnn": _mmdet("Mask R-CNN, ResNet-50 with DCNv2", package_models.MASK_RCNN),
    "rf_detr": Row(
        "rfdetr",
        "RF-DETR Nano, 20 queries",
        "package_models:rf_detr --shape samples:1x3x128x128 --outputs pred_logits,pred_boxes",
    ),
    "rt_detr": Row(
        "ultralytics",
        "RT-DETR-L",
        "package_models:ultralytics_rt_detr --shape x:1x3x160x160 --outputs output_0=detections",
    ),
    "d_fine": Row("libreyolo", "D-FINE-N", "package_models:d_fine --shape x:1x3x256x320"),
    "deim": Row("libreyolo", "DEIM-N", "package_models:deim --shape x:1x3x256x320"),
    "mask2former": Row(
        "transformers",
        "Mask2Former, a narrow Swin, 1 + 2 layers",
        "hf:mask2former --shape pixel_values:1x3x96x128",
        package_models.save_mask2former,
    ),
    "grounding_dino": Row(
        "transformers",
        "Grounding DINO, a narrow Swin, 1 + 2 layers",
        "hf:grounding-dino --shape pixel_values:1x3x96x128 --inputs prompt.npz",
        package_models.save_grounding_dino,
    ),
    "edvr": Row("basicsr", "EDVR-M", "package_models:edvr --shape x:1x5x3x32x48"),
    "basicvsr": Row(
        "basicsr", "BasicVSR++, 32 channels, 1 block", "package_models:basicvsr_plus_plus --shape lqs:1x3x3x64x64"
    ),
    "birefnet": Row("libreyolo", "BiRefNet lite", "package_models:birefnet --shape x:1x3x64x64"),
    "aliked": Row(
        "kornia",
        "ALIKED-n16, trained, 100 keypoints",
        f"package_models:aliked --checkpoint {ALIKED_WEIGHTS} --shape images:1x3x192x256 --inputs photo.png",
        package_models.save_photograph,
    ),
}


def _error(options: dict[str, Any], path: str) -> float:
    """Of the worst output, against the package's own code, on the mirror image of the export's example."""
    model = loading.load_model(*(options[name] for name in ("source", "checkpoint", "checkpoint_key")))
    (profile,), inputs = noted_profiles(load_model(path)), list(options["inputs"] or ())
    example = Examples(model, profile, inputs, stored_arrays(inputs)).at(shapes_at(profile, "best"))
    mirrored = {name: x.flip(-1) if x.is_floating_point() else x for name, x in example.items()}
    kept = parse_outputs(options["outputs"], profile)
    with model.register_forward_hook(lambda _model, _args, result: select_outputs(result, kept)):
        return max(compare_file(model, (mirrored,), path).values())


def run_row(name: str, folder: Path) -> dict[str, str]:
    """The row's line. Its `failure` is empty if all went well."""
    row, export = ROWS[name], get_command(app).commands["export"]
    result = dict.fromkeys(FIELDS, "") | {"name": name, "model": row.model}
    result |= {"package": f"{row.package} {metadata.version(row.package)}", "command": row.arguments}
    arguments, stage = [*shlex.split(row.arguments), "-o", "m.onnx"], "export"
    with chdir(folder):
        try:
            if row.prepare:
                row.prepare()
            result["exporter"] = _export(arguments)
            stage = "the comparison"
            deformkit.convert("m.onnx", "converted.onnx")  # the graph that the engine is built from
            result["error"] = f"{_error(export.make_context('export', arguments).params, 'converted.onnx'):.0e}"
            stage = "build"
            print(built := deformkit.build("m.onnx", "m.engine"))
            result["plugin_layers"] = str(built.plugin_layers)
            result["failure"] = "" if built.plugin_layers else "no operator was recognised"
        except Exception as error:  # A row that fails is listed as failing.
            print(error, file=sys.stderr)
            result["failure"] = f"{stage} fails: {shorten(str(error).replace(f'{Path.cwd()}/', ''), 200)}"
    return result


def _export(arguments: list[str]) -> str:
    """Runs the command, and returns the exporter that it used."""
    with redirect_stdout(io.StringIO()) as printed:
        status = app(["export", *arguments, "--json"], standalone_mode=False)
    print(report := json.loads(printed.getvalue()))
    if status:
        raise RuntimeError(report["error"])
    return report["adoption"]["exporter"]


def read_results(path: Path) -> dict[str, dict[str, str]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {line["name"]: line for line in csv.DictReader(lines)}


def record(result: dict[str, str], path: Path) -> None:
    results = read_results(path) | {result["name"]: result}
    with path.open("w") as file:
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(results[name] for name in ROWS if name in results)


def write_table(results: Path, page: Path) -> None:
    """In the place of the page's first table."""
    lines = [
        "| package | model | `deformkit export -o m.onnx` | exporter | plugin layers | error |",
        "| --- " * 6 + "|",
    ]
    for line in read_results(results).values():
        layers = f"**{line['failure']}**".replace("|", r"\|") if line["failure"] else line["plugin_layers"]
        cells = line["package"], line["model"], f"`{line['command']}`", line["exporter"], layers, line["error"]
        lines.append(f"| {' | '.join(cells)} |")
    page.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: "\n".join(lines) + "\n", page.read_text(), count=1))


def _run_and_record(name: str, folder: Path) -> None:
    record(result := run_row(name, folder), DOCS / "models.csv")
    if result["failure"]:
        raise RuntimeError(result["failure"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--aliked", type=Path, metavar="FILE", help="ALIKED's trained weights")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the files and the engines")
    parser.add_argument("--table-only", action="store_true", help="run nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"There is no row {min(unknown)!r}")
    with TemporaryDirectory() as scratch:
        jobs = {}
        for name in () if options.table_only else options.names or ROWS:
            if not any(metadata.distributions(name=ROWS[name].package)):
                print(f"{name}: skipped, since {ROWS[name].package} is not installed")
            elif ALIKED_WEIGHTS in ROWS[name].arguments and not options.aliked:
                print(f"{name}: skipped, since it needs --aliked")
            else:
                (folder := Path(options.out or scratch, name).absolute()).mkdir(parents=True, exist_ok=True)
                if ALIKED_WEIGHTS in ROWS[name].arguments:
                    (folder / ALIKED_WEIGHTS).write_bytes(options.aliked.read_bytes())
                jobs[name] = partial(_run_and_record, name, folder)
        passed = run_jobs(jobs, workers=1)
    write_table(DOCS / "models.csv", DOCS / "models.md")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
