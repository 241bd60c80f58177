"""Draw Figures 4 and 5 from figures.csv, and test the paper's claims about them.

Only seeds that have runs on every dataset are used. The significance tests pair runs by dataset
and seed.
"""

import argparse
from itertools import product
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from ruamel.yaml import YAML

from offsweep.reporting import summary_text, table_formats
from offsweep.reporting.figures import scores
from offsweep.reporting.figures.rendering import render_figure
from offsweep.reporting.figures.style import RC_PARAMS, Palette
from offsweep.reporting.statistics import bootstrap, significance
from offsweep.reporting.statistics.aggregates import compare_algorithms
from offsweep.spec.datasets import infer_group

SCRIPT_DIRECTORY = Path(__file__).parent
DATASET_GROUPS = ["medium", "expert"]
ALGORITHMS = ["td3_bc", "phased", "bc", "phased_gp"]  # the first two get the paper's colours
LABEL_TEMPLATES = {  # variant → the template of an algorithm's label in figures.csv
    "α = 2.5": "{}(alpha=2.5)",
    "α = 0.25": "{}(alpha=0.25)",
    "literal": "{}_literal",  # the paper's equations as printed; see figures.yaml
}
FIGURE_COMPARISONS = {  # figure → (algorithm, baseline)
    "figure4": ("phased", "td3_bc"),
    "figure5": ("phased_gp", "phased"),
}


def load_complete_seeds(csv_path: Path) -> pd.DataFrame:
    """Return the runs in `csv_path` whose seed has runs on every dataset.

    The datasets are those of the YAML spec with the same file stem.
    """
    spec = YAML(typ="safe").load(csv_path.with_suffix(".yaml"))
    runs = pd.read_csv(csv_path)
    dataset_count = len(spec["environments"]) * len(spec["datasets"])
    is_complete = runs.groupby("seed")["dataset"].transform("nunique") == dataset_count
    runs = runs[is_complete]
    if runs.empty:
        raise SystemExit(
            f"No seed of {csv_path.name} has runs on all {dataset_count} datasets; "
            "use run.py to complete it."
        )
    # The statistics compare the column `value`. They pair runs of any `role` but imported.
    return runs.assign(group=runs["dataset"].map(infer_group), role="run", value=runs["score"])


def select_variant(runs: pd.DataFrame, variant: str) -> pd.DataFrame:
    """Return the runs of `variant` and of `bc`, labelled with their names in `ALGORITHMS`."""
    template = LABEL_TEMPLATES[variant]
    algorithms_by_label = {template.format(algorithm): algorithm for algorithm in ALGORITHMS}
    algorithms_by_label["bc"] = "bc"
    relabelled_runs = runs.assign(algorithm=runs["algorithm"].map(algorithms_by_label))
    return relabelled_runs.dropna(subset="algorithm")


def build_claims_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Test each figure's comparison on each dataset group, with Holm's correction per variant."""
    comparisons = [
        (algorithm, baseline, group)
        for algorithm, baseline in FIGURE_COMPARISONS.values()
        for group in DATASET_GROUPS
    ]
    rows = []
    for variant in LABEL_TEMPLATES:
        variant_runs = select_variant(runs, variant)
        grouped_runs = dict(list(variant_runs.groupby(["algorithm", "group"])))
        tests = [
            significance.compare_runs(
                grouped_runs[algorithm, group], grouped_runs[baseline, group], len(comparisons)
            )
            for algorithm, baseline, group in comparisons
        ]
        corrected_p_values = significance.apply_holm_correction([test.p for test in tests])
        for comparison, test, p_value in zip(comparisons, tests, corrected_p_values, strict=True):
            algorithm, baseline, group = comparison
            rows.append(
                {
                    "variant": variant,
                    "comparison": f"{algorithm} minus {baseline}",
                    "datasets": group,
                    "IQM difference": f"{test.difference:+.1f}",
                    "corrected p": summary_text.format_p_value(p_value),
                    "verdict": significance.get_verdict(test.difference, p_value),
                }
            )
    return pd.DataFrame(rows)


def build_score_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each algorithm's mean score per dataset, and its IQM per dataset group and overall."""
    pivot_options = {"index": "algorithm", "values": "score", "sort": False}
    means = runs.pivot_table(columns="dataset", **pivot_options)
    runs_with_overall_group = pd.concat([runs, runs.assign(group="all")])
    iqms = runs_with_overall_group.pivot_table(
        columns="group",
        aggfunc=lambda values: bootstrap.compute_iqm(values.to_numpy()),
        **pivot_options,
    )
    table = means.join(iqms.add_prefix("IQM, "))
    return table.map("{:.1f}".format).reset_index()


def draw_figures(runs: pd.DataFrame, replications: int) -> dict[str, Figure]:
    """Return the performance profiles and each dataset group's aggregates, by file stem."""
    panel_profiles = []
    for group, variant in product(DATASET_GROUPS, LABEL_TEMPLATES):
        panel_runs = select_variant(runs[runs["group"] == group], variant)
        profile = compare_algorithms(panel_runs, replications).profiles.query("group == 'all'")
        panel_profiles.append(profile.assign(group=f"{variant}, {group}"))
    profiles = pd.concat(panel_profiles)

    palette = Palette(ALGORITHMS)
    figures = {}
    for name, compared_algorithms in FIGURE_COMPARISONS.items():
        is_shown = profiles["algorithm"].isin([*compared_algorithms, "bc"])
        figures[name] = scores.plot_performance_profiles(profiles[is_shown], palette)

    # All variants of an algorithm share its colour.
    for algorithm, colour in dict(palette.colours).items():
        for template in LABEL_TEMPLATES.values():
            palette.colours[template.format(algorithm)] = colour
    summary = compare_algorithms(runs, replications).summary
    for group in DATASET_GROUPS:
        group_summary = summary[summary["group"] == group]
        figures[f"aggregates_{group}"] = scores.plot_aggregates(group_summary, palette)
    return figures


def main(
    output_directory: Path,
    input_directory: Path = SCRIPT_DIRECTORY,
    replications: int = bootstrap.DEFAULT_REPS,
) -> None:
    runs = load_complete_seeds(input_directory / "figures.csv")
    selection_runs = load_complete_seeds(input_directory / "choice.csv")
    output_directory.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(RC_PARAMS):
        for name, figure in draw_figures(runs, replications).items():
            for extension in "png", "pdf":
                (output_directory / f"{name}.{extension}").write_bytes(
                    render_figure(figure, extension)
                )

    seed_count = runs["seed"].nunique()
    diverged_count = (runs["status"] == "diverged").sum()
    print(f"{len(runs)} runs on {seed_count} seeds, of which {diverged_count} diverged.\n")
    for table in (
        build_score_table(selection_runs),
        build_score_table(runs),
        build_claims_table(runs),
    ):
        print(table_formats.to_markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", help="the figures' output directory")
    main(parser.parse_args().out)
