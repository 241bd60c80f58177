"""The `Dataset` type, which every reader builds with `transitions.assemble_dataset`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offsweep.core.observations import ObservationLayout
from offsweep.policy import Array

BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]

NOISE_FRACTION_THRESHOLD = 0.01
"""The fraction of the action variance due to noise at which a behaviour policy is stochastic."""


@dataclass(frozen=True)
class Dataset:
    """N transitions, ordered by episode and then by step. All values are finite.

    `observations` and `next_observations` have shape (N, obs_dim). `actions` has shape
    (N, action_dim). `rewards`, `terminals`, `timeouts` and `log_probs` have shape (N,).
    """

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminals: BoolArray
    timeouts: BoolArray
    """True on the last transition of each episode that did not end in a terminal."""
    log_probs: Array | None
    """Each action's log-probability under the behaviour policy, if the data records it."""
    returns: NDArray[np.float64]
    """One undiscounted return per episode. It includes the reward of a last row that was dropped
    from the transitions because its next observation is not stored."""
    unfinished: bool = False
    """Whether the data ends in the middle of its last episode."""
    action_bounds: tuple[Array, Array] | None = None
    """(low, high), each of shape (action_dim,)."""
    observation_names: Sequence[str] = ()
    action_names: Sequence[str] = ()
    observation_layout: ObservationLayout = ()
    """The fields of the Dict from which each observation was flattened, if it was."""
    success_rate: float | None = None
    """The fraction of the episodes that reached their goal, if the data records it."""
    notes: Sequence[str] = ()
    """Messages about the rows that the reader dropped and the assumptions that it made."""

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def obs_dim(self) -> int:
        return int(self.observations.shape[1])

    @property
    def action_dim(self) -> int:
        return int(self.actions.shape[1])

    @property
    def ends(self) -> BoolArray:
        """True on the last transition of each episode, whether terminal or timeout."""
        return self.terminals | self.timeouts

    @property
    def has_ordered_episodes(self) -> bool:
        """False for a sample of unrelated transitions, which has more `ends` than episodes."""
        return bool(self.ends.sum() <= len(self.returns))

    @property
    def mean_return(self) -> float:
        """The mean episode return, excluding an unfinished episode unless it is the only one."""
        excludes_last_episode = self.unfinished and len(self.returns) > 1
        return float((self.returns[:-1] if excludes_last_episode else self.returns).mean())

    def content_hash(self) -> str:
        """Return a hash of the transitions and action bounds, independent of the file format."""
        arrays = [self.observations, self.actions, self.rewards, self.next_observations]
        return hash_arrays(
            [*arrays, self.terminals, self.timeouts, self.log_probs, *(self.action_bounds or ())]
        )


def hash_arrays(arrays: Sequence[NDArray[np.generic] | None]) -> str:
    """Return 24 hex digits of the SHA-256 of the arrays' shapes and float32 values."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(None if array is None else array.shape).encode())
        values = np.ravel([] if array is None else array)
        for start in range(0, len(values), 2**16):
            chunk = values[start : start + 2**16].astype("<f4")
            # Adding zero turns −0 into 0, because a CSV export may drop the sign.
            hasher.update((chunk + np.float32(0)).tobytes())
    return hasher.hexdigest()[:24]
