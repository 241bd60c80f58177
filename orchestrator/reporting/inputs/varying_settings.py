"""Finding the settings whose values differ between configurations."""

from collections import defaultdict
from collections.abc import Iterable, Mapping


def find_varying_settings(configurations: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the setting names that have more than one value, in order of first appearance.

    Values are compared by `repr`, since they may be unhashable. A configuration that lacks a
    setting contributes no value for it.
    """
    values_by_name: dict[str, set[str]] = defaultdict(set)
    for settings in configurations:
        for name, value in settings.items():
            values_by_name[name].add(repr(value))
    return [name for name, values in values_by_name.items() if len(values) > 1]
