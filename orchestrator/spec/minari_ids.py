"""Recognising Minari's dataset ids, and the D4RL ids whose datasets Minari republishes."""

import re
from itertools import product

MINARI_ID_PATTERN = r"(mujoco|D4RL)/[\w/-]+-v\d+"
"""The ids of Minari's two published suites, which need no `minari:` scheme."""

_ANT_MAZES = (
    "umaze",
    "umaze-diverse",
    "medium-play",
    "medium-diverse",
    "large-play",
    "large-diverse",
)
_POINT_MAZES = map("".join, product(["open", "umaze", "medium", "large"], ["", "-dense"]))
_ADROIT_DATASETS = product(["pen", "door", "hammer", "relocate"], ["human", "cloned", "expert"])

MINARI_IDS_BY_D4RL_NAME = {
    **{f"antmaze-{name}": f"D4RL/antmaze/{name}-v1" for name in _ANT_MAZES},
    **{f"maze2d-{name}": f"D4RL/pointmaze/{name}-v2" for name in _POINT_MAZES},
    **{f"{task}-{name}": f"D4RL/{task}/{name}-v2" for task, name in _ADROIT_DATASETS},
    **{f"kitchen-{name}": f"D4RL/kitchen/{name}-v2" for name in ("complete", "partial", "mixed")},
}
"""A D4RL name is an id without its version."""


def resolve_minari_id(dataset_id: str) -> str:
    """Return `minari:ID` for a Minari id or its D4RL counterpart, and any other id unchanged."""
    if re.fullmatch(MINARI_ID_PATTERN, dataset_id):
        return f"minari:{dataset_id}"
    match = re.fullmatch(r"(?:d4rl:)?(.+)-v[012]", dataset_id)
    counterpart = match and MINARI_IDS_BY_D4RL_NAME.get(match[1])
    return f"minari:{counterpart}" if counterpart else dataset_id
