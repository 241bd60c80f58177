"""Finding the header among the first rows of a CSV file or a worksheet."""

from collections.abc import Callable, Sequence

MAX_HEADER_SEARCH_ROWS = 100

NamePredicate = Callable[[str], bool]
"""Returns whether a cell's text is a column name that the caller expects."""


def score_header(cells: Sequence[str], is_known_name: NamePredicate) -> tuple[int, int]:
    """Return the number of known names and, to break ties, of words. The header scores highest."""
    return sum(map(is_known_name, set(cells))), sum(cell[:1].isalpha() for cell in cells)
