"""Table cells and labels with mathematics or bold type, and the algorithms' display names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pandas as pd
from pylatexenc.latex2text import LatexNodes2Text

from offsweep.core.errors import InputError
from offsweep.spec.display_names import Segment, split_math
from offsweep.spec.grid import format_setting
from offsweep.storage.manifest import Manifest

ALGORITHM_COLUMNS = ("Algorithm", "Versus")


class StyledText(str):
    """As a string, it is plain Unicode text. HTML, Markdown, LaTeX and figures also typeset it."""

    segments: Sequence[Segment]
    is_bold: bool

    def __new__(cls, segments: Sequence[Segment], is_bold: bool = False) -> Self:
        plain_parts = [
            LatexNodes2Text().latex_to_text(f"${text}$") if is_math else text
            for text, is_math in segments
        ]
        instance = super().__new__(cls, "".join(plain_parts))
        instance.segments, instance.is_bold = segments, is_bold
        return instance

    def __getnewargs__(self) -> Any:  # for copy and pickle
        return self.segments, self.is_bold

    @property
    def has_math(self) -> bool:
        return any(segment.is_math for segment in self.segments)


def to_styled_text(text: str, is_bold: bool = False) -> StyledText:
    return text if isinstance(text, StyledText) else StyledText([Segment(text, False)], is_bold)


DisplayNames = Mapping[str, StyledText]
"""An algorithm's label → the name that tables and figures show, if its entry has one."""


def resolve_display_names(manifests: Sequence[Manifest]) -> DisplayNames:
    """Fill in each entry's `display_name`. Names that collide get their labels' settings."""
    templates: dict[str, tuple[str, str]] = {}  # label → (the name, the rest of the label)
    labels = set()
    for manifest in manifests:
        for run in manifest.runs:
            labels.add(run.algorithm)
            if run.entry in manifest.display_names and run.algorithm not in templates:
                name = _fill_in_settings(manifest.display_names[run.entry], run.settings)
                templates[run.algorithm] = name, run.algorithm.removeprefix(run.entry).strip()
    counts = Counter([*(name for name, _ in templates.values()), *(labels - templates.keys())])
    suffix_counts = Counter(templates.values())
    names = {}
    for label, (name, suffix) in templates.items():
        try:
            segments = split_math(name)
        except InputError:  # a setting's value made it invalid, or the manifest was edited
            segments = [Segment(name, False)]
        if counts[name] > 1:
            is_sufficient = suffix and suffix_counts[name, suffix] == 1
            segments.append(Segment(f" {suffix}" if is_sufficient else f" [{label}]", False))
        names[label] = StyledText(segments)
    return names


def _fill_in_settings(template: str, settings: Mapping[str, Any]) -> str:
    """Replace `{alpha}` by that setting's value, unless it is a command's argument or a script."""

    def format_placeholder(match: re.Match[str]) -> str:
        command, name = match.groups()
        return match[0] if command or name not in settings else format_setting(settings[name])

    return re.sub(r"(\\[A-Za-z]+|[_^])?\{(\w+)\}", format_placeholder, template)


def apply_display_names(table: pd.DataFrame, names: DisplayNames) -> pd.DataFrame:
    """Return a table's formatted text with the display names in its `ALGORITHM_COLUMNS`."""
    renamed_table = table.copy()
    for column in ALGORITHM_COLUMNS:
        if names and list(table.columns).count(column) == 1:
            cells = [names.get(label, label) for label in table[column]]
            renamed_table[column] = pd.Series(cells, table.index, dtype=object)
    return renamed_table
