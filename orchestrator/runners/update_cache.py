"""Reusing compiled updates between the stages that one worker trains in turn.

Even with Inductor's cache on disk, tracing and loading an update takes about a second.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache

from offsweep.algorithms.population import get_population_signature
from offsweep.algorithms.tracked_settings import TrackedValue
from offsweep.algorithms.trainer import InPlaceUpdate, Trainer

MAX_CACHED_STAGE_KINDS = 32


class UpdateCache:
    """The compiled updates of the latest stage with some `population_key`."""

    def __init__(self, step_count: int) -> None:
        self.tracked_steps = TrackedValue(step_count)
        """Shared with the updates, since an update reads `steps` only while it is traced."""
        self._signature: Hashable = None
        self._schedule: Sequence[tuple[int, InPlaceUpdate]] = []

    def share_updates(self, trainer: Trainer) -> None:
        """Give `trainer` the cached updates if they compute the same; otherwise, cache its own."""
        signature = get_population_signature(trainer)
        if signature != self._signature:
            self._signature, self._schedule = signature, trainer.in_place_schedule
        trainer.in_place_schedule = self._schedule


@lru_cache(MAX_CACHED_STAGE_KINDS)
def get_update_cache(population_key: str, step_count: int) -> UpdateCache:
    return UpdateCache(step_count)
