"""The report section that ranks each dataset's policies, and says which one to try first."""

import pandas as pd

from offsweep.policy_evaluation.results import load_ope_results
from offsweep.policy_evaluation.rollout_reliability import UNCALIBRATED, UNIDENTIFIED
from offsweep.reporting.analysis_results import create_number_formatter, format_significant
from offsweep.reporting.inputs.run_roles import drop_selection_runs
from offsweep.reporting.section import ReportSection, SectionContext
from offsweep.reporting.tables import ReportTable

SECTION_NAME = "recommendation"
HEADING = "Which policy to try first"
METHOD = (
    "Returns are undiscounted estimates from whole episodes in a dynamics ensemble that no policy "
    "was trained in. Brackets are approximate 95% intervals. A policy is recommended only if its "
    "estimate is accepted and its whole interval lies above the dataset's return. The model "
    "assumes that the observation holds everything that the controller acted on."
)
# The values of the column `status`, from best to worst.
TRY_FIRST, BETTER, NOT_SHOWN_BETTER = "try first", "better", "not shown to be better"
CANNOT_TELL, UNSAFE = "cannot tell", "unsafe"
STATUS_ORDER = [TRY_FIRST, BETTER, NOT_SHOWN_BETTER, CANNOT_TELL, UNSAFE]
COLUMNS = [
    *("dataset", "rank", "run", "algorithm", "seed", "status", "reason"),
    *("value", "low", "high", "logged_value", "outside_fraction", "truth"),
]
NOT_EVALUATED = (
    "Keep your controller for now: no policy has been evaluated. Run `offsweep ope` on this "
    "store, which recommends a policy from the dataset alone."
)


def build_report_section(context: SectionContext) -> ReportSection:
    """Build the section. It opens the report if none of the sweep's datasets has a simulator."""
    ranking = pd.DataFrame(columns=COLUMNS)
    if not context.single_sweep:
        return ReportSection(name=SECTION_NAME, heading=HEADING, data=ranking)
    store, manifest = context.single_sweep
    if results := load_ope_results(store, manifest):
        ranking = rank_policies(results.estimates)
    rows_by_dataset = {str(name): rows for name, rows in ranking.groupby("dataset", sort=False)}
    lines = [format_recommendation(name, rows) for name, rows in rows_by_dataset.items()]
    is_leading = not any(dataset.environment for dataset in manifest.datasets)
    return ReportSection(
        name=SECTION_NAME,
        heading=HEADING,
        method=METHOD,
        data=ranking,
        lines=lines,
        tables=[_build_table(name, rows) for name, rows in rows_by_dataset.items()],
        conclusion=(lines or [NOT_EVALUATED]) if is_leading else [],
    )


def rank_policies(estimates: pd.DataFrame) -> pd.DataFrame:
    """Return one row of COLUMNS per run, from the best to the worst of each dataset.

    Within a status, accepted estimates are ordered by the lower end of their interval.
    """
    rows = drop_selection_runs(estimates[estimates["estimator"] == "model_rollout"])
    status = pd.Series(NOT_SHOWN_BETTER, rows.index)
    status = status.mask(rows["low"] > rows["logged_value"], BETTER)
    status = status.mask(rows["doubt"] != "", CANNOT_TELL).mask(rows["hazards"] != "", UNSAFE)
    ranking = rows.assign(
        status=status,
        reason=rows["hazards"].where(status == UNSAFE, rows["doubt"]),
        dataset_order=rows["dataset"].factorize()[0],
        status_order=status.map(STATUS_ORDER.index),
    ).sort_values(
        ["dataset_order", "status_order", "low", "raw"], ascending=[True, True, False, False]
    )
    ranking["rank"] = ranking.groupby("dataset").cumcount() + 1
    ranking.loc[(ranking["rank"] == 1) & (ranking["status"] == BETTER), "status"] = TRY_FIRST
    return ranking[COLUMNS].reset_index(drop=True)


def format_recommendation(dataset: str, ranking: pd.DataFrame) -> str:
    """Return the recommendation for one dataset, whose rows of `rank_policies` are `ranking`."""
    best = ranking.iloc[0]
    if best["status"] == TRY_FIRST:
        value, low, high, logged_value = (
            format_significant(best[name], 4) for name in ("value", "low", "high", "logged_value")
        )
        advice = (
            f"try {best['algorithm']}, seed {best['seed']} (run {best['run']}) first. Its "
            f"estimated return is {value} ({low} to {high}), against your controller's "
            f"{logged_value}. Its actions stay near the dataset's, and "
            f"{best['outside_fraction']:.0%} of its steps in the model leave the dataset."
        )
    elif best["reason"] in (UNIDENTIFIED, UNCALIBRATED):
        advice = f"keep your controller, since {best['reason']}."
    else:
        advice = "keep your controller, since no policy is shown to be better."
    unsafe_count = (ranking["status"] == UNSAFE).sum()
    warning = f" {unsafe_count} of {len(ranking)} policies are unsafe." if unsafe_count else ""
    return f"{dataset}: {advice}{warning}"


def _build_table(dataset: str, ranking: pd.DataFrame) -> ReportTable:
    value, low, high, truth = (
        ranking[name].map(lambda number: format_significant(number, 4))
        for name in ("value", "low", "high", "truth")
    )
    cells = {
        "Rank": ranking["rank"].astype(str),
        "Algorithm": ranking["algorithm"],
        "Seed": ranking["seed"].astype(str),
        "Run": ranking["run"],
        "Status": ranking["status"],
        "Estimated return": (value + " [" + low + ", " + high + "]").where(value != "", ""),
        "True return": truth,
        "Steps outside": ranking["outside_fraction"].map(create_number_formatter(".0%")),
        "Reason": ranking["reason"],
    }
    title = f"Policies for {dataset}"
    return ReportTable.from_cells(SECTION_NAME, f"recommendation {dataset}", title, ranking, cells)
