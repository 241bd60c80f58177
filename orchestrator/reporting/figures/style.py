"""Sizes, colours, legends and plotting helpers that all figures share."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from numpy.typing import ArrayLike

from offsweep.reporting.styled_text import DisplayNames, StyledText

COLUMN_WIDTH = 3.25  # inches: one column of a two-column paper
PAGE_WIDTH = 6.75  # inches: both columns
TEXT_LINE_HEIGHT = 0.15  # inches
CHARACTERS_PER_INCH = 17  # approximate, at the font size in RC_PARAMS
MAX_LABEL_WIDTH = 44  # characters per line
LEGEND_HANDLE_WIDTH = 8  # characters: a legend entry's line sample and padding
MAX_PANELS = 24  # per figure
MAX_ALGORITHMS = 40  # per figure: 10 colours × 4 line styles

RC_PARAMS: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # a $ in a user-supplied name must not start mathtext
    "pdf.fonttype": 42,  # TrueType, since journals reject Type 3 fonts
}


class Palette:
    """Assigns each algorithm one of ten colour-blind-safe colours, and a line style.

    The line style changes each time that the colours repeat.
    """

    def __init__(self, algorithms: Sequence[str], names: DisplayNames | None = None) -> None:
        self._names = names or {}
        base_colours = sns.color_palette("colorblind")
        # Reordered, because colours 1 and 3 are similar oranges.
        colours = [base_colours[index] for index in (0, 1, 2, 4, 3, 9, 7, 5, 6, 8)]
        linestyles = ["solid", "dashed", "dotted", "dashdot"]
        self.colours = dict(zip(algorithms, cycle(colours), strict=False))
        self.linestyles = {
            name: linestyles[index // len(colours) % len(linestyles)]
            for index, name in enumerate(algorithms)
        }

    def get_line_kwargs(self, algorithm: str) -> dict[str, Any]:
        """Return the `color` and `linestyle` keyword arguments for `Axes.plot`."""
        return {"color": self.colours[algorithm], "linestyle": self.linestyles[algorithm]}

    def get_name(self, algorithm: str) -> str:
        return self._names.get(algorithm, algorithm)

    def format_label(self, algorithm: str, width: int = MAX_LABEL_WIDTH) -> str:
        """Return the text that shows `algorithm`. `enable_math` must later see the figure."""
        return format_label(self.get_name(algorithm), width)

    def enable_math(self, figure: Figure) -> None:
        """Typeset the texts that are display names with mathematics. All others stay literal."""
        labels = {format_label(name) for name in self._names.values() if name.has_math}
        if not labels:
            return
        tick_labels = [label for ax in figure.axes for label in ax.get_yticklabels()]  # set lazily
        for text in [*tick_labels, *figure.findobj(Text)]:
            if text.get_text() in labels:
                text.set_parse_math(True)

    def add_legend(
        self,
        figure: Figure,
        algorithms: Sequence[str],
        other_handles: Mapping[str, Artist] | None = None,
    ) -> None:
        """Add a legend with one line for each of `algorithms`, followed by `other_handles`."""
        handles: dict[str, Artist] = {
            self.get_name(name): Line2D([], [], **self.get_line_kwargs(name)) for name in algorithms
        }
        add_legend(figure, handles | dict(other_handles or {}))


def add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend of label → handle below the axes, and increase the figure's height to fit it."""
    labels = list(map(format_label, handles))
    max_line_length = max(len(line) for name in handles for line in wrap_label(name).split("\n"))
    entry_width = max_line_length + LEGEND_HANDLE_WIDTH
    max_column_count = int(figure.get_figwidth() * CHARACTERS_PER_INCH / entry_width)
    column_count = max(1, min(max_column_count, len(labels)))
    line_count = math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
    figure.set_figheight(figure.get_figheight() + TEXT_LINE_HEIGHT * line_count + 0.1)
    options: dict[str, Any] = {"loc": "outside lower center", "frameon": False}
    figure.legend(list(handles.values()), labels, ncols=column_count, **options)


def create_panels(count: int, height: float = 1.9) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` axes, in rows of `height` inches.

    A figure with a single panel has `COLUMN_WIDTH`; any other has `PAGE_WIDTH`.
    """
    column_count = 2 if count == 4 else min(count, 3)  # 2 × 2 rather than 3 + 1
    row_count = math.ceil(count / column_count)
    width = COLUMN_WIDTH if count == 1 else PAGE_WIDTH
    figure = Figure((width, height * row_count), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    return figure, axes


def plot_band(
    ax: Axes,
    x: ArrayLike,
    centre: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    band_alpha: float = 0.2,
    **line_kwargs: Any,
) -> None:
    """Plot the line `centre`, and shade from `low` to `high` in the line's colour."""
    [line] = ax.plot(x, centre, **line_kwargs)
    ax.fill_between(x, low, high, color=line.get_color(), alpha=band_alpha, linewidth=0)


def get_band_alpha(band_count: int) -> float:
    """Return an opacity at which `band_count` overlapping bands stay translucent."""
    return min(0.15, 1 / band_count)


def format_label(name: str, width: int = MAX_LABEL_WIDTH) -> str:
    """Return `name` wrapped or, if it has mathematics, in Matplotlib's syntax for that."""
    if not (isinstance(name, StyledText) and name.has_math):
        return wrap_label(name, width)
    return "".join(
        f"${text}$" if is_math else text.replace("$", r"\$") for text, is_math in name.segments
    )


def wrap_label(label: str, width: int = MAX_LABEL_WIDTH) -> str:
    """Wrap `label` at `width` characters, and truncate it to three lines."""
    return textwrap.fill(label, width, max_lines=3, placeholder="…")
