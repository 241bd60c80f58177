"""The report renders correctly in a browser, LaTeX and Markdown, with names that need escaping."""

import shutil
import subprocess
import textwrap
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep.spec.display_names import MATH_COMMANDS
from tests.support import tiny

SPECIAL_NAMES = [
    "=1+1",
    "<script>alert(1)</script>",
    "$a_^$ 50% & #1",
    "_x_|y",
    "[β]{~}\\end",
    "*a*--b",
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("store"))
    algorithms = {
        name: {"use": "td3_bc", "alpha": index} for index, name in enumerate(SPECIAL_NAMES)
    }
    algorithms |= {"bc": {}, "phased_gp": {"alpha": [1, 2], "beta": [0, 1]}}
    formula = " ".join(f"{command}{{x}}" for command in MATH_COMMANDS if command != r"\frac")
    for index, line in enumerate(textwrap.wrap(formula, 60)):
        algorithms[f"math{index}"] = {"use": "bc", "steps": 30 + index, "display_name": f"${line}$"}
    algorithms["bc_10"] = {"use": "bc", "steps": 9, "display_name": r"<i> $\frac{1}{2}\beta_1$"}
    datasets = [
        {"ref": "det:hopper-medium", "name": "$<b>_%|", "group": "=$_"},
        "det:hopper-expert",
    ]
    spec = tiny(datasets=datasets, seeds=2, algorithms=algorithms)
    create_synthetic_store(store, spec, lambda run: 3 * len(run.algorithm) - 12 + run.seed)
    return offsweep.report(store, reps=100)


def require_executable(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def test_the_page_is_self_contained_and_opens_with_the_results(report):
    page_file = Path(shutil.copy(f"{report.output_directory}/report.html", "copy.html")).absolute()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_executable("chromium"))
        page = browser.new_page()
        events = []
        for event_type in "request", "dialog", "pageerror":
            page.on(event_type, lambda event: events.append(getattr(event, "url", event)))
        page.goto(page_file.as_uri())
        assert events == [page_file.as_uri()]  # no other request, dialog or script error
        assert set(SPECIAL_NAMES) <= set(page.locator("nav + #results th").all_inner_texts())
        conclusion = page.locator("#results + #conclusion").inner_text()
        assert conclusion.startswith("phased_gp(alpha=1.0, beta=0.0) has the")
        assert page.locator("#results math msub").first.bounding_box()["width"] > 0
        for link in page.locator("nav a").all():
            link.click()
            heading = page.locator(f"{link.get_attribute('href')} > h2")
            assert heading.inner_text() == link.inner_text()
            assert 0 <= heading.bounding_box()["y"] < page.viewport_size["height"]
        assert set(SPECIAL_NAMES) <= set(page.locator("#scores td").all_inner_texts())
        image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(image_widths) == len(report.figures)
        assert min(image_widths) > 500
        for width in 1280, 400:  # pixels: a desktop and a phone
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_every_table_and_figure_compiles_in_latex(report):
    output_directory = Path(report.output_directory)
    latex_commands = [rf"\input{{{path}}}" for path in output_directory.glob("tables/*.tex")]
    latex_commands += [
        rf"\includegraphics{{{path}}}" for path in output_directory.glob("figures/*.pdf")
    ]
    assert len(latex_commands) == len(report.tables) + len(report.figures)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text("\n\n".join([preamble, *latex_commands, r"\end{document}"]))
    result = subprocess.run(
        [require_executable("pdflatex"), "-halt-on-error", "paper.tex"],
        input="",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-2000:]
    assert (
        r"\$a\_{\textasciicircum}\$ 50\% \& \#1 &"
        in (output_directory / "tables/aggregates.tex").read_text()
    )


def test_names_are_escaped_in_markdown_csv_and_figures(report):
    tokens = (
        MarkdownIt()
        .enable("table")
        .parse(Path(report.output_directory, "tables/aggregates.md").read_text())
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert set(SPECIAL_NAMES) <= {cell[0].content for cell in cells}

    name_count = len(SPECIAL_NAMES)
    for name in "summary.csv", "tables/aggregates.csv":
        algorithms = pd.read_csv(Path(report.output_directory, name))["algorithm"].unique()
        # The leading apostrophe stops a spreadsheet from evaluating the name as a formula.
        assert list(algorithms)[:name_count] == ["'=1+1", *SPECIAL_NAMES[1:]]
    legend = report.figures["profiles"].legends[0].get_texts()
    assert [text.get_text() for text in legend][:name_count] == SPECIAL_NAMES
    assert not any(text.get_parse_math() for text in legend[:name_count])


def test_an_algorithm_has_one_colour_in_every_figure(report):
    def get_bc_line_colours(name):
        return {
            line.get_color()
            for line in report.figures[name].axes[0].lines
            if line.get_label() == "bc"
        }

    [bar] = [
        bars for bars in report.figures["aggregates"].axes[0].containers if bars.get_label() == "bc"
    ]
    legend = report.figures["learning_curves"].legends[0]
    bc_index = len(SPECIAL_NAMES)  # bc follows those algorithms in the spec
    assert (
        get_bc_line_colours("profiles")
        == {bar[0].get_facecolor()[:3]}
        == {legend.get_lines()[bc_index].get_color()}
    )
