"""Normalised scores, which map a random policy's return to 0 and an expert's to 100."""

from typing import Literal, NamedTuple

ReferenceSource = Literal["d4rl", "minari", "spec", "table"]
"""The origin of a dataset's reference returns.

- `d4rl`: D4RL_REFERENCE_RETURNS.
- `minari`: the Minari dataset's metadata.
- `spec`: the `reference` key of the dataset's entry in the spec.
- `table`: there are none, because the scores come from an external table, already normalised.
"""


class ReferenceReturns(NamedTuple):
    """The mean episode returns of a random policy and of an expert policy."""

    random: float
    expert: float

    def compute_score(self, episode_return: float) -> float:
        """Return the normalised score, 100 * (episode_return − random) / (expert − random)."""
        return 100 * (episode_return - self.random) / (self.expert - self.random)


# From D4RL (Fu et al., 2020).
D4RL_REFERENCE_RETURNS = {
    "Hopper": ReferenceReturns(-20.272305, 3234.3),
    "Walker2d": ReferenceReturns(1.629008, 4592.3),
    "HalfCheetah": ReferenceReturns(-280.178953, 12135.0),
    "Ant": ReferenceReturns(-325.6, 3879.7),
}
D4RL_MAX_EPISODE_STEPS = 1000
"""The episode time limit with which D4RL_REFERENCE_RETURNS were measured."""
