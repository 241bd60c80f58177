"""A feature adds a report section by listing a builder function in `SECTION_BUILDERS`."""

import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep.api import report as report_api
from offsweep.cli import output
from offsweep.cli.app import app
from offsweep.reporting.figures.rendering import FigureSpec
from offsweep.reporting.section import ReportSection
from offsweep.reporting.tables import ReportTable
from offsweep.storage.record_history import HistoryRecord
from offsweep.storage.store import Store
from tests.support import REPOSITORY_ROOT, tiny

IMPORT_CHECK_SCRIPT = """
import sys
import offsweep
offsweep.report(sys.argv[1], "out", reps=100)
print(sorted({"ray", "torch"} & sys.modules.keys()))
"""


class LatencyRecord(HistoryRecord, frozen=True):
    directory_name: ClassVar[str] = "latencies"
    command: ClassVar[str] = "`latency`"

    milliseconds: int


def build_latency_section(context):
    store, manifest = context.single_sweep
    milliseconds = store.read_latest_record(manifest.name, LatencyRecord).milliseconds
    data = pd.DataFrame({"Milliseconds": [milliseconds]})
    return ReportSection(
        name="latency",
        heading="Inference latency",
        method="Measured on one core.",
        data=data,
        lines=[f"The latency is {milliseconds} ms."],
        # The first two arguments of a table or figure are its section's name and its file's stem.
        tables=[ReportTable("latency", "latency", "Latency by run", data, data.astype(str))],
        figures=[
            FigureSpec("latency", "histogram", "Latency histogram.", lambda palette: Figure((1, 1)))
        ],
        files={"latency.txt": str(milliseconds).encode()},
        failures=["the timer failed"],
        terminal_lines=[f"Latency: {milliseconds} ms"],
    )


@pytest.fixture
def store_with_latency(monkeypatch):
    """Register the latency section, and return the path of a store that has its record."""
    create_synthetic_store("store", tiny(), lambda run: 50, name="sweep")
    Store.open("store").append_record("sweep", LatencyRecord(milliseconds=42))
    builders = [*report_api.SECTION_BUILDERS, build_latency_section]
    monkeypatch.setattr(report_api, "SECTION_BUILDERS", builders)
    return "store"


def test_an_added_section_is_in_the_page_the_files_and_the_result(store_with_latency, capsys):
    report = offsweep.report(store_with_latency, "out", reps=100)

    page = Path("out/report.html").read_text()
    section_html = page.partition('<section id="latency">')[2].partition("</section>")[0]
    for expected in (
        "<h2>Inference latency</h2>",
        '<p class="method">Measured on one core.</p>',
        "<p>The latency is 42 ms.</p>",
        "<td>42</td>",
        "<figcaption>Latency histogram.</figcaption>",
    ):
        assert expected in section_html

    assert Path("out/latency.txt").read_text() == "42"
    assert Path("out/tables/latency.csv").read_text() == "Milliseconds\n42\n"
    assert Path("out/figures/histogram.png").read_bytes().startswith(b"\x89PNG")
    assert report.sections["latency"].data.to_dict("list") == {"Milliseconds": [42]}
    assert report.analysis_failures == ["the timer failed"]

    output.show_sections(report, ["latency"])
    terminal_output = capsys.readouterr().out
    assert "Milliseconds" in terminal_output
    assert "The latency is 42 ms." in terminal_output


def test_the_report_command_prints_an_added_sections_terminal_lines(store_with_latency):
    result = CliRunner().invoke(app, ["report", store_with_latency, "--reps", "100"])
    assert result.exit_code == 0, result.output
    assert "Latency: 42 ms" in result.output.splitlines()


def test_a_section_rejects_a_table_of_another_section():
    table = ReportTable("scores", "latency", "Latency", pd.DataFrame(), pd.DataFrame())
    with pytest.raises(ValueError, match=r"'latency' has tables or figures of \['scores'\]"):
        ReportSection(name="latency", heading="Latency", tables=[table])


def test_report_imports_neither_ray_nor_torch():
    command = [sys.executable, "-c", IMPORT_CHECK_SCRIPT, REPOSITORY_ROOT / "tests/formats/store-1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
