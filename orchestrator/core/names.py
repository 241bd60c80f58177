"""Comparing, ordering and listing the names that users give to files, columns and algorithms."""

import re
import unicodedata
from collections.abc import Sequence

MAX_LISTED_NAMES = 6


def normalize_unicode(name: str) -> str:
    """Return `name` in Unicode's NFC, where é is one code point however it was typed."""
    return unicodedata.normalize("NFC", name)


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts numbers by value: `day9` comes before `day10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Join `names` as `a, b and c`. A list longer than MAX_LISTED_NAMES ends in `and N others`."""
    if len(names) > MAX_LISTED_NAMES:
        kept_count = MAX_LISTED_NAMES - 1
        names = [*names[:kept_count], f"{len(names) - kept_count} others"]
    if len(names) <= 1:
        return names[0]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
