"""A search's verdict and winning spec, as a section of its report."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from offsweep.core.names import join_names
from offsweep.reporting.inputs.run_roles import get_selection_mask
from offsweep.reporting.section import ReportSection, SectionContext, SpecListing
from offsweep.reporting.summary_text import format_p_value
from offsweep.reporting.tables import ReportTable
from offsweep.storage.manifest import SearchRecord
from offsweep.tuning import confirmation
from offsweep.tuning.best_spec_file import resolve_winning_spec

SECTION = "confirmation"
HEADING = "The winner on the confirmation seeds"
METHOD = (
    "Two-sided permutation tests of the difference in IQM, at the 5% level, on seeds that were not "
    "used for selection. The verdict “better” requires the winner to beat every competitor "
    "significantly. The scores below also use only these seeds, except for those on "
    "hyperparameter sensitivity."
)
SPEC_HEADING = "The winning settings, with the confirmation seeds"
BEST_SPEC_FILENAME = "best.yaml"
FQE_CAVEAT = (
    "That is weak evidence. FQE trains another critic on the same dataset, has no confidence "
    "interval, and can favour a policy that exploits that critic's errors. For actions outside the "
    "dataset, it extrapolates. Test the winner cautiously, alongside the behaviour policy, "
    "or select with `tune.by: model_rollout`."
)


@dataclass(frozen=True, kw_only=True)
class SearchSection(ReportSection):
    winning_spec: dict[str, Any] | None = None
    """The content of best.yaml, with absolute paths."""


def build_report_section(context: SectionContext) -> SearchSection:
    """Build the section, which has a verdict only in a report on a single search."""
    section = SearchSection(
        name=SECTION,
        heading=HEADING,
        method=METHOD,
        data=pd.DataFrame(columns=confirmation.VERDICT_COLUMNS),
        spec_listings=[
            SpecListing(manifest, SPEC_HEADING, manifest.search.winning_spec)
            for manifest in context.manifests
            if manifest.search
        ],
    )
    if not context.single_sweep:
        return section

    store, manifest = context.single_sweep
    is_selection = get_selection_mask(context.runs)
    if search := manifest.search:
        confirmation_runs = context.runs[~is_selection]
        verdicts = confirmation.compute_verdicts(
            confirmation_runs, search.winner, search.rivals, search.per_dataset
        )
        winning_spec, best_yaml = resolve_winning_spec(store, manifest, context.output_directory)
        assert best_yaml is not None  # the manifest has a search
        section = replace(
            section,
            data=verdicts,
            tables=list(tabulate_verdicts(verdicts)),
            files={BEST_SPEC_FILENAME: best_yaml.encode()},
            terminal_lines=[
                f"The winning spec: {context.output_directory.uri}/{BEST_SPEC_FILENAME}"
            ],
            per_dataset=search.per_dataset,
            winning_spec=winning_spec,
        )
    if is_selection.any():
        return replace(section, conclusion=format_search_conclusion(search, section.data))
    # This is a plain sweep. If it reuses the name of an earlier search, the report's directory has
    # that search's best.yaml, which may be this sweep's spec and so must not be deleted.
    return replace(
        section, retained_paths=[BEST_SPEC_FILENAME] if context.is_default_directory else []
    )


def format_search_conclusion(search: SearchRecord | None, verdicts: pd.DataFrame) -> list[str]:
    """Return the lines that open the report: each verdict, and the simulator episodes used."""
    if search and search.by_fqe and verdicts.empty:
        winners = join_names(search.choices)
        return [f"Verdict: cannot tell. Fitted Q evaluation selected {winners}.", FQE_CAVEAT]
    if search and search.by_model_rollout and verdicts.empty:
        winners = join_names(search.choices)
        return [f"Verdict: cannot tell without a simulator. Model rollouts selected {winners}."]
    if not search or verdicts.empty:
        return ["There is no verdict yet: the search has not been confirmed on all of its seeds."]
    lines = []
    for dataset, rows in verdicts.groupby("datasets", sort=False):
        winner_description = search.get_choice(dataset)
        comparisons = [
            f"{row['difference']:+.1f} against {row['rival']} "
            f"({row['against_rival']}, p {format_p_value(row['p'], '= ')})"
            for row in rows.to_dict("records")
        ]
        first_row = rows.iloc[0]
        lines.append(
            f"Verdict: {first_row['verdict']}. Selected {winner_description}. "
            f"On the confirmation seeds its IQM is {first_row['winner_iqm']:.1f}, "
            f"which is {join_names(comparisons)}."
        )
    return [
        *lines,
        f"Selection used {search.selection_episodes:,} simulator episodes, "
        f"and confirmation used {search.confirmation_episodes:,} more.",
    ]


def tabulate_verdicts(verdicts: pd.DataFrame) -> Iterator[ReportTable]:
    """Yield one table with a row per dataset group and competitor, unless `verdicts` is empty."""
    cells = [
        {
            "Datasets": row["datasets"],
            "Competitor": row["rival"],
            "Verdict": row["against_rival"],
            "Winner's IQM": f"{row['winner_iqm']:.1f}",
            "Competitor's IQM": f"{row['rival_iqm']:.1f}",
            "Difference": f"{row['difference']:+.1f}",
            "p": format_p_value(row["p"]),
        }
        for row in verdicts.to_dict("records")
    ]
    if cells:
        yield ReportTable(SECTION, "confirmation", HEADING, verdicts, pd.DataFrame(cells))
