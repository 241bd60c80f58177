"""The report section of `ope`: its tables and figures."""

from collections.abc import Iterator

import pandas as pd

from offsweep.policy_evaluation.figures import list_figures
from offsweep.policy_evaluation.reliability import CANNOT_TELL, WEIGHT_KINDS
from offsweep.policy_evaluation.results import COLUMNS, ESTIMATOR_TITLES, load_ope_results
from offsweep.reporting.analysis_results import (
    create_number_formatter,
    format_significant,
)
from offsweep.reporting.inputs.run_roles import drop_selection_runs
from offsweep.reporting.section import ReportSection, SectionContext
from offsweep.reporting.tables import ReportTable

SECTION_NAME = "estimates"
HEADING = "Off-policy evaluation"
METHOD = (
    "FQE is fitted Q evaluation, IS importance sampling, SN self-normalised, PD per-decision, "
    "and DR doubly robust. ESS is the importance weights’ effective sample size, in episodes. "
    "The improvement bound is a 95% lower confidence bound on the policy’s value minus the "
    "behaviour policy’s. The number after ± is a standard error. “Cannot tell” replaces an "
    "estimate that was rejected as unreliable."
)
MIN_RUNS_FOR_RANKING = 4  # per dataset, for a rank correlation with the true values


def build_report_section(context: SectionContext) -> ReportSection:
    """Build the section, which is empty except in a report on one sweep after `ope`."""
    results = load_ope_results(*context.single_sweep) if context.single_sweep else None
    if not results:
        return ReportSection(name=SECTION_NAME, heading=HEADING, data=pd.DataFrame(columns=COLUMNS))
    estimates = results.estimates
    return ReportSection(
        name=SECTION_NAME,
        heading=HEADING,
        method=METHOD,
        data=estimates,
        lines=results.lines,
        tables=list(_build_tables(estimates)),
        figures=list(list_figures(SECTION_NAME, estimates)),
        files={"estimates.parquet": estimates.to_parquet(index=False)} if results.lines else {},
        failures=results.failures,
    )


def _build_tables(estimates: pd.DataFrame) -> Iterator[ReportTable]:
    estimates = drop_selection_runs(estimates)
    for dataset, dataset_rows in estimates.groupby("dataset", sort=False):
        yield from _build_dataset_tables(str(dataset), dataset_rows)
    accuracy = _compute_estimator_accuracy(estimates)
    if len(accuracy):
        cells = {
            "Dataset": accuracy["dataset"],
            "Estimator": accuracy["estimator"].map(ESTIMATOR_TITLES),
            "Rank correlation": accuracy["correlation"].map(create_number_formatter(".2f")),
            "Median absolute error": accuracy["median_error"].map(create_number_formatter(".3g")),
            "Accepted": accuracy["given"].astype(str) + " of " + accuracy["runs"].astype(str),
            "Median absolute error (accepted)": accuracy["given_error"].map(
                create_number_formatter(".3g")
            ),
        }
        title = "Accuracy of each estimator against the simulator, including rejected estimates"
        yield ReportTable.from_cells(SECTION_NAME, "estimator ranking", title, accuracy, cells)


def _build_dataset_tables(dataset: str, estimates: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield the dataset's FQE table, and its importance sampling table if it has such estimates."""
    rows_by_estimator = {
        estimator: rows.set_index("run") for estimator, rows in estimates.groupby("estimator")
    }
    fqe_rows = rows_by_estimator["fqe"]
    run_cells = {"Algorithm": fqe_rows["algorithm"], "Seed": fqe_rows["seed"].astype(str)}
    cells = run_cells | {
        "Run": fqe_rows.index.to_series(),
        "FQE": _format_estimates(fqe_rows),
        "True value": _format_with_errors(fqe_rows["truth"], fqe_rows["truth_error"]),
        "≥ behaviour policy?": fqe_rows["verdict"],
    }
    yield ReportTable.from_cells(
        SECTION_NAME, f"values {dataset}", f"Discounted values on {dataset}", estimates, cells
    )

    ordinary_is_rows = rows_by_estimator["is"]
    if ordinary_is_rows["raw"].isna().all():
        return
    cells = run_cells | {
        ESTIMATOR_TITLES[estimator]: _format_estimates(rows_by_estimator[estimator])
        for estimator in WEIGHT_KINDS
    }
    # All per-decision estimators have the same weights, so DR's ESS is that of each of them.
    cells |= {
        "ESS": ordinary_is_rows["ess"].map(create_number_formatter(".1f")),
        "PD-ESS": rows_by_estimator["dr"]["ess"].map(create_number_formatter(".1f")),
        "True value": _format_with_errors(
            ordinary_is_rows["truth"], ordinary_is_rows["truth_error"]
        ),
    }
    title = f"Importance sampling on {dataset}, for each policy with action noise"
    data = estimates[estimates["estimator"].isin(WEIGHT_KINDS)]
    yield ReportTable.from_cells(SECTION_NAME, f"weighted {dataset}", title, data, cells)


def _compute_estimator_accuracy(estimates: pd.DataFrame) -> pd.DataFrame:
    """Compare each estimator with the true values, per dataset.

    In the output columns, `given` is the number of accepted estimates, and `given_error` is their
    median absolute error. `correlation` and `median_error` also cover the rejected estimates.
    """
    comparable_rows = estimates.dropna(subset=["raw", "truth"])
    groups = comparable_rows.groupby(["dataset", "estimator"], sort=False)
    return pd.DataFrame(
        {
            "dataset": dataset,
            "estimator": estimator,
            "runs": len(rows),
            "correlation": rows[["raw", "truth"]].corr("spearman").iloc[0, 1],
            "median_error": (rows["raw"] - rows["truth"]).abs().median(),
            "given": rows["value"].count(),
            "given_error": (rows["value"] - rows["truth"]).abs().dropna().median(),
        }
        for (dataset, estimator), rows in groups
        if len(rows) >= MIN_RUNS_FOR_RANKING
    )


def _format_estimates(rows: pd.DataFrame) -> pd.Series:
    return _format_with_errors(rows["value"], rows["error"]).replace("", CANNOT_TELL)


def _format_with_errors(values: pd.Series, standard_errors: pd.Series) -> pd.Series:
    """Format each pair as "value ± error", omitting any part that is NaN."""
    value_text = values.map(lambda value: format_significant(value, 4))
    error_text = standard_errors.map(lambda error: format_significant(error, 2))
    return value_text + (" ± " + error_text).where(error_text != "", "")
