"""The table of real packages: one quick row is run, and the page must be what the script writes."""

import shutil

import real_packages
from model_files import import_tensorrt
from real_packages import DOCS, ROWS, Row, read_results, record, run_row, write_table


def test_mask2former_still_gives_its_row(tmp_path):
    import_tensorrt()
    result, kept = run_row("mask2former", tmp_path), read_results(DOCS / "models.csv")["mask2former"]
    assert not result["failure"] and float(result["error"]) < 1e-4
    assert (result["exporter"], result["plugin_layers"]) == (kept["exporter"], kept["plugin_layers"])


def test_a_row_that_fails_is_listed_as_failing(tmp_path, monkeypatch):
    monkeypatch.setattr(real_packages, "ROWS", {"absent": Row("torch", "None", "no_such_module:net --shape x:1")})
    record(run_row("absent", tmp_path), tmp_path / "models.csv")
    write_table(tmp_path / "models.csv", shutil.copy(DOCS / "models.md", tmp_path / "models.md"))
    assert "**export fails: Can't find the model" in (tmp_path / "models.md").read_text()


def test_the_page_has_each_rows_command_and_result(tmp_path):
    results = read_results(DOCS / "models.csv")
    assert {name: line["command"] for name, line in results.items()} == {name: ROWS[name].arguments for name in results}
    write_table(DOCS / "models.csv", page := shutil.copy(DOCS / "models.md", tmp_path / "models.md"))
    assert page.read_text() == (DOCS / "models.md").read_text()
