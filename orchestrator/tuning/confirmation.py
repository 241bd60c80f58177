"""The verdict of a search, computed from its confirmation runs only."""

from collections.abc import Sequence

import pandas as pd

from offsweep.reporting.statistics import bootstrap, significance
from offsweep.reporting.statistics.aggregates import add_comparison_values

# `rival` is a competitor's label, `against_rival` the winner's verdict against that competitor, and
# `verdict` the combination over all competitors. `datasets` is a dataset's name, or `all`.
VERDICT_COLUMNS = [
    "datasets",
    "verdict",
    "rival",
    "against_rival",
    "winner_iqm",
    "rival_iqm",
    "difference",
    "p",
]


def compute_verdicts(
    runs: pd.DataFrame, winner: str, competitors: Sequence[str], per_dataset: bool
) -> pd.DataFrame:
    """Return one row per dataset group and competitor, or no rows until every run has a result.

    `winner` is the label of the selected candidate. `competitors` are the labels of its baseline,
    of BC and of the spec's other entries.

    There is one group of all datasets or, with `per_dataset`, one group per dataset. Each group
    could give a false positive, so p-values get Holm's correction across groups. They need none
    across competitors, since the verdict "better" requires every comparison to be significant.
    """
    scored_runs = add_comparison_values(runs)  # omits the runs that have no result
    if len(scored_runs) < len(runs):
        return pd.DataFrame(columns=VERDICT_COLUMNS)
    groups = scored_runs.groupby("dataset", sort=False) if per_dataset else [("all", scored_runs)]
    runs_by_group = {
        group_name: dict(list(group_runs.groupby("algorithm"))) for group_name, group_runs in groups
    }
    test_results = {
        competitor: [
            significance.compare_runs(
                runs_by_label[winner],
                runs_by_label[competitor],
                comparison_count=len(runs_by_group),  # sets the number of permutations
            )
            for runs_by_label in runs_by_group.values()
        ]
        for competitor in competitors
    }
    adjusted_p_values = {
        competitor: significance.apply_holm_correction(
            [test.p for test in test_results[competitor]]
        )
        for competitor in competitors
    }

    rows = []
    for group_index, (group_name, runs_by_label) in enumerate(runs_by_group.items()):
        iqms = {
            label: float(bootstrap.compute_iqm(algorithm_runs["value"].to_numpy()))
            for label, algorithm_runs in runs_by_label.items()
        }
        differences = {label: test_results[label][group_index].difference for label in competitors}
        p_values = {label: adjusted_p_values[label][group_index] for label in competitors}
        pairwise_verdicts = {
            label: significance.get_verdict(differences[label], p_values[label])
            for label in competitors
        }
        overall_verdict = _combine_verdicts(set(pairwise_verdicts.values()))
        rows += [
            {
                "datasets": group_name,
                "verdict": overall_verdict,
                "rival": competitor,
                "against_rival": pairwise_verdicts[competitor],
                "winner_iqm": iqms[winner],
                "rival_iqm": iqms[competitor],
                "difference": differences[competitor],
                "p": p_values[competitor],
            }
            for competitor in competitors
        ]
    return pd.DataFrame(rows, columns=VERDICT_COLUMNS)


def _combine_verdicts(pairwise_verdicts: set[str]) -> str:
    if pairwise_verdicts == {"better"}:
        return "better"
    return "worse" if "worse" in pairwise_verdicts else "cannot tell"
