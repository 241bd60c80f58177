"""Serialising a table as CSV, Markdown, LaTeX or HTML, with user-supplied names escaped."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from latex2mathml import converter as mathml
from markupsafe import Markup, escape
from pylatexenc.latexencode import unicode_to_latex

from offsweep.reporting.styled_text import to_styled_text
from offsweep.spec.grid import format_setting

FORMULA_PREFIX = r"^([=+\-@\t\r])"
COLUMN_PADDING = 2  # characters
LATEX_PAGE_WIDTH = 88  # characters of 10-point type in 6.75 inches


class TableLayout(NamedTuple):
    """The structure of a table, beyond its cells."""

    key_column_count: int = 0
    """If not 0, every column but the first holds numbers, and a table that is too wide is split
    into blocks, each of which repeats this many leading columns."""
    has_summary_row: bool = False
    footnotes: Sequence[str] = ()


PLAIN_LAYOUT = TableLayout()


def split_into_blocks(table: pd.DataFrame, layout: TableLayout, width: int) -> list[pd.DataFrame]:
    """Split the columns of `table` into blocks that are at most `width` characters wide."""
    if not layout.key_column_count:
        return [table]
    widths = [max(map(len, [name, *cells])) + COLUMN_PADDING for name, cells in table.items()]
    key_indices = list(range(layout.key_column_count))
    blocks: list[list[int]] = []
    for index in range(layout.key_column_count, len(widths)):
        if not blocks or sum(widths[other] for other in [*blocks[-1], index]) > width:
            blocks.append(key_indices.copy())
        blocks[-1].append(index)
    return [table.iloc[:, indices] for indices in blocks]


def to_csv(table: pd.DataFrame) -> str:
    """Return CSV. A cell that a spreadsheet would evaluate as a formula gets a leading `'`."""
    escaped_table = table.replace(FORMULA_PREFIX, r"'\1", regex=True)
    header = [re.sub(FORMULA_PREFIX, r"'\1", str(name)) for name in table.columns]
    text: str = escaped_table.to_csv(index=False, header=header)
    return text


def to_parquet(table: pd.DataFrame) -> bytes:
    """Return `table` as Parquet. A column of mixed types, such as 1.0 and `auto`, becomes text."""
    text_columns = {}
    for name, column in table.items():
        try:
            pa.array(column, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            text_columns[name] = column.map(format_setting, na_action="ignore")
    content: bytes = table.assign(**text_columns).to_parquet(index=False)
    return content


def to_markdown(table: pd.DataFrame, layout: TableLayout = PLAIN_LAYOUT) -> str:
    """Return a Markdown table. Every cell of `table` must be a string."""
    header = _format_markdown_row(table.columns)
    separator = "".join(f"|---{':' * is_numeric}" for is_numeric in _flag_numeric(table, layout))
    rows = map(_format_markdown_row, table.to_numpy())
    footnotes = (f"\n{_escape_markdown(footnote)}\n" for footnote in layout.footnotes)
    return f"{header}{separator}|\n{''.join(rows)}{''.join(footnotes)}"


def to_latex(table: pd.DataFrame, layout: TableLayout = PLAIN_LAYOUT) -> str:
    """Return a LaTeX `tabular` per block, for booktabs. Every cell of `table` must be a string."""
    blocks = split_into_blocks(table, layout, LATEX_PAGE_WIDTH)
    tabulars = [
        "\n".join(_generate_tabular(block, layout, layout.footnotes if block is blocks[-1] else ()))
        for block in blocks
    ]
    return "\n\\par\\medskip\\noindent\n".join(tabulars) + "\n"


def format_html_cell(cell: str) -> Markup:
    """Return `cell` as HTML, with its mathematics as MathML."""
    return Markup(_typeset_cell(cell, escape, mathml.convert, "<b>{}</b>"))


def _typeset_cell(
    cell: str,
    escape_text: Callable[[str], str],
    format_math: Callable[[str], str],
    bold_template: str,
) -> str:
    styled_cell = to_styled_text(cell)
    markup = "".join(
        format_math(text) if is_math else escape_text(text)
        for text, is_math in styled_cell.segments
    )
    return bold_template.format(markup) if styled_cell.is_bold else markup


def _flag_numeric(table: pd.DataFrame, layout: TableLayout) -> list[bool]:
    return [bool(layout.key_column_count) and index > 0 for index in range(len(table.columns))]


def _format_markdown_row(cells: Iterable[str]) -> str:
    markups = (
        _typeset_cell(cell, _escape_markdown, "${}$".format, "**{}**").strip() for cell in cells
    )
    return f"| {' | '.join(markups)} |\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", _collapse_whitespace(text))


def _generate_tabular(
    table: pd.DataFrame, layout: TableLayout, footnotes: Sequence[str]
) -> Iterator[str]:
    alignments = "".join("r" if is_numeric else "l" for is_numeric in _flag_numeric(table, layout))
    rows = list(map(_format_latex_row, table.to_numpy()))
    if layout.has_summary_row:
        rows.insert(-1, r"\midrule")
    yield rf"\begin{{tabular}}{{{alignments}}}"
    yield from [r"\toprule", _format_latex_row(table.columns), r"\midrule", *rows, r"\bottomrule"]
    for footnote in footnotes:
        text = _escape_latex(footnote)
        yield rf"\multicolumn{{{len(alignments)}}}{{l}}{{\footnotesize {text}}} \\"
    yield r"\end{tabular}"


def _format_latex_row(cells: Iterable[str]) -> str:
    markups = (
        _typeset_cell(cell, _escape_latex, "${}$".format, r"\textbf{{{}}}") for cell in cells
    )
    return " & ".join(markup.strip() for markup in markups) + r" \\"


def _escape_latex(text: str) -> str:
    text = unicode_to_latex(_collapse_whitespace(text), unknown_char_warning=False)
    # The text font's double dagger is a bitmap in a plain LaTeX installation.
    text = text.replace("|", r"\textbar{}").replace(r"{\textdaggerdbl}", r"$^\ddagger$")
    # A hyphen before a digit becomes a minus sign, except within a name such as `run-2`.
    text = re.sub(r"(?<![\w.}-])-(?=\d)", "$-$", text)
    if text.lstrip().startswith(("[", "*")):  # would be an option of the previous row's \\
        text = "{}" + text
    return re.sub(r"-(?=-)", "-{}", text)  # -- would become an en dash


def _collapse_whitespace(text: str) -> str:
    return re.sub(r"\s+", " ", text)
