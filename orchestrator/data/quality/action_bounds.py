"""Checking a dataset's actions against the action bounds."""

from offsweep.data.dataset import Dataset

RELATIVE_TOLERANCE = 1e-3  # a fraction of high − low; allows for values rounded when saved


def describe_bound_violations(dataset: Dataset) -> str | None:
    """Return a message about the out-of-bounds actions, or None if there are none."""
    if not dataset.action_bounds:
        return None
    low, high = dataset.action_bounds
    tolerance = RELATIVE_TOLERANCE * (high - low)
    is_outside = (dataset.actions < low - tolerance) | (dataset.actions > high + tolerance)
    if not is_outside.any():
        return None
    row, column = divmod(int(is_outside.argmax()), dataset.action_dim)
    name = dataset.action_names[column] if dataset.action_names else f"actions[{column}]"
    return (
        f"{is_outside.any(axis=1).sum():,} of {len(dataset):,} actions lie outside the bounds. The "
        f"first is {name} = {dataset.actions[row, column]:g} in transition {row} (counted from 0), "
        f"where the bounds are {low[column]:g} to {high[column]:g}. Check the bounds and the "
        "units; if the environment clips its actions, set clip_actions: true"
    )
