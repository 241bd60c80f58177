"""Proposing the candidates of each selection round."""

import math
from collections.abc import Generator, Sequence
from typing import Any

from offsweep.tuning.search_space import Point, SearchSpace

ProposalGenerator = Generator[Sequence[Point], Sequence[float], None]
"""Yields the points of one round, and receives their scores through `send`."""

MAX_DRAWS_PER_POINT = 200  # limits the attempts to sample a point that is not a duplicate
SIGNIFICANT_DIGITS = 3  # so that the winning values are short enough to type and cite


def propose_points(space: SearchSpace) -> ProposalGenerator:
    """Yield the whole grid as one round if it fits the budget; otherwise, sample with Optuna's TPE.

    The budget is the maximum number of points. A trial here is Optuna's, not Ray Tune's.

    TPE is the tree-structured Parzen estimator. It is seeded and receives scores only for complete
    rounds, in order. Its proposals therefore depend on the scores alone, and a resumed search
    reproduces them from the store.
    """
    options = space.options
    if not options.budget or (not space.ranges and options.budget >= len(space.grid)):
        yield [configuration.point for configuration in space.grid]
        return

    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    tpe_sampler = optuna.samplers.TPESampler(
        seed=options.sampler_seed, n_startup_trials=options.round_size
    )
    random_sampler = optuna.samplers.RandomSampler(seed=options.sampler_seed)
    study = optuna.create_study(direction="maximize", sampler=tpe_sampler)
    proposed_points: list[Point] = []
    while round_size := min(options.round_size, options.budget - len(proposed_points)):
        trials = []
        for _ in range(round_size * MAX_DRAWS_PER_POINT):
            trial = study.ask()
            point = {name: _suggest_value(trial, space, name) for name in space.grid[0].point}
            is_new = point not in proposed_points
            if is_new:
                proposed_points.append(point)
                trials.append(trial)
            else:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            # After a duplicate, draw at random: TPE would propose the same point again.
            study.sampler = tpe_sampler if is_new else random_sampler
            if len(trials) == round_size:
                break
        if not trials:
            return  # the search space is exhausted
        scores = yield proposed_points[-len(trials) :]
        for trial, score in zip(trials, scores, strict=True):
            study.tell(trial, score)


def _suggest_value(trial: Any, space: SearchSpace, setting: str) -> Any:
    values = space.list_values(setting)
    search_range = space.ranges.get(setting)
    if not search_range:
        index = trial.suggest_categorical(setting, range(len(values)))
        return values[index]
    # `values` are the range's two bounds, validated as the setting's type.
    if isinstance(values[0], int):
        return trial.suggest_int(setting, *values, log=search_range.log)
    low, high = search_range.low, search_range.high
    sample = trial.suggest_float(setting, low, high, log=search_range.log)
    # A range that is narrow relative to its magnitude, such as 0.99 to 0.999, needs more digits.
    magnitude = max(map(abs, values))
    extra_digits = max(0, int(math.log10(magnitude / (high - low))))
    rounded = float(f"{sample:.{SIGNIFICANT_DIGITS + extra_digits}g}")
    return min(max(rounded, low), high)
