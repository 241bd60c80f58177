"""Detecting whether a learner reads the setting `steps`.

If it never does, its first n updates are the same in every stage of at least n steps, so a longer
stage can continue from its final state.
"""

from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class TrackedValue:
    value: Any
    was_read: bool = False


class TrackedSettings(UserDict[str, Any]):
    """Settings whose `TrackedValue`s are unwrapped, and marked as read, on access.

    The result of `|` is tracked too. Any other copy reads every value.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.data = dict(settings)

    def __getitem__(self, name: str) -> Any:
        setting = self.data[name]
        if not isinstance(setting, TrackedValue):
            return setting
        setting.was_read = True
        return setting.value
