"""Relabelling the algorithms and datasets of several sweeps, so that no label is ambiguous."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offsweep.core.reference_scores import ReferenceReturns
from offsweep.reporting.inputs.environments import (
    HASH_LENGTH,
    Attributes,
    describe_evaluation_environment,
    format_differences,
)
from offsweep.reporting.inputs.varying_settings import find_varying_settings
from offsweep.spec.grid import format_label, format_setting
from offsweep.storage.manifest import DatasetRecord, Manifest, Run
from offsweep.storage.stage_metadata import StageIdentity

ManifestScopedName = tuple[int, str]
"""(manifest index, the name of a dataset or an algorithm in that manifest)."""

NOT_EVALUATED = "not evaluated"


@dataclass(frozen=True)
class DatasetVariant:
    """A dataset in a report: one combination of content, environment and reference returns."""

    original_name: str
    """Its name in the sweep."""
    record: DatasetRecord
    """Its `name` is the unambiguous one that the report displays."""
    attributes: Attributes


def resolve_dataset_variants(
    manifests: Sequence[Manifest], identities: Sequence[Mapping[str, StageIdentity]]
) -> dict[ManifestScopedName, DatasetVariant]:
    """Disambiguate datasets that share a name by their differing attributes: `name [g=1.6]`.

    `identities` has, for each manifest, the identity of each dataset's evaluation stage.
    """
    records_by_name: dict[str, dict[int, DatasetRecord]] = defaultdict(dict)
    for index, manifest in enumerate(manifests):
        for dataset in manifest.datasets:
            records_by_name[dataset.name][index] = dataset

    variants = {}
    for name, records in records_by_name.items():
        attributes = {
            index: _describe_dataset(record, identities[index].get(name))
            for index, record in records.items()
        }
        evaluated_attributes = [
            values for values in attributes.values() if values["env"] != NOT_EVALUATED
        ]
        groups: dict[str, str] = {}  # report name → its `group` in the first sweep with that name
        for index, record in records.items():
            if attributes[index] in evaluated_attributes:
                suffix = format_differences(attributes[index], evaluated_attributes)
            elif len(records) > 1:
                suffix = f"{NOT_EVALUATED} in {_get_sweep_label(manifests, index)}"
            else:
                suffix = ""
            report_name = f"{name} [{suffix}]" if suffix else name
            update = {"name": report_name, "group": groups.setdefault(report_name, record.group)}
            variants[index, name] = DatasetVariant(
                name, record.model_copy(update=update), attributes[index]
            )
    return variants


def describe_reference(reference: ReferenceReturns | None) -> Attributes:
    return {"reference": "{:.10g} to {:.10g}".format(*reference) if reference else "none"}


def reconcile_manifests(
    manifests: Sequence[Manifest],
    variants: Mapping[ManifestScopedName, DatasetVariant],
    committed_keys: Sequence[set[str]],
) -> list[Manifest]:
    """Rename conflicting labels, and deduplicate runs, preferring a completed copy.

    `committed_keys` has the keys of the committed stages in each manifest's store.
    """
    dataset_names = {key: variant.record.name for key, variant in variants.items()}
    labels = _resolve_algorithm_labels(manifests)
    # `Run.recipe` hashes the code and settings of a run's stages, but not its seed.
    recipe_hashes = defaultdict(set)
    for index, manifest in enumerate(manifests):
        for run in manifest.runs:
            label, dataset = labels[index, run.algorithm], dataset_names[index, run.dataset]
            recipe_hashes[label, dataset].add(run.recipe)
    # Runs with equal labels can still differ in code, evaluation or per-dataset settings.
    ambiguous_labels = {label for (label, _), hashes in recipe_hashes.items() if len(hashes) > 1}

    # (label, dataset, seed) → (manifest index, run)
    unique_runs: dict[tuple[str, str, int], tuple[int, Run]] = {}
    for index, manifest in enumerate(manifests):
        sweep_label = _get_sweep_label(manifests, index)
        for run in manifest.runs:
            label, dataset = labels[index, run.algorithm], dataset_names[index, run.dataset]
            if label in ambiguous_labels:
                label += f" [{sweep_label}]"
            is_complete = committed_keys[index].issuperset(run.stages.values())
            if is_complete or (label, dataset, run.seed) not in unique_runs:
                renamed_run = run.model_copy(update={"algorithm": label, "dataset": dataset})
                unique_runs[label, dataset, run.seed] = index, renamed_run

    reconciled_manifests = []
    for index, manifest in enumerate(manifests):
        runs = [run for owner_index, run in unique_runs.values() if owner_index == index]
        datasets = [variants[index, dataset.name].record for dataset in manifest.datasets]
        reconciled_manifests.append(
            manifest.model_copy(update={"runs": runs, "datasets": datasets})
        )
    return reconciled_manifests


def _describe_dataset(record: DatasetRecord, evaluation: StageIdentity | None) -> Attributes:
    attributes = {"data": record.key[:HASH_LENGTH], **describe_reference(record.reference)}
    if evaluation:
        return attributes | describe_evaluation_environment(evaluation)
    if record.environment:
        return attributes | {"env": NOT_EVALUATED}
    return attributes | {"env": "none", "physics": "current"}


def _get_sweep_label(manifests: Sequence[Manifest], index: int) -> str:
    name = manifests[index].name
    is_unique = sum(manifest.name == name for manifest in manifests) == 1
    return name if is_unique else f"{name} {index + 1}"


def _resolve_algorithm_labels(manifests: Sequence[Manifest]) -> dict[ManifestScopedName, str]:
    """Return the report's label for each algorithm label of each manifest.

    If a key under `algorithms` (an entry) occurs in several sweeps, its labels name every setting
    that varies across them, as in `phased(alpha=2.0)`. Other labels are unchanged.
    """
    configurations_by_entry: dict[str, dict[ManifestScopedName, dict[str, str]]] = defaultdict(dict)
    for index, manifest in enumerate(manifests):
        for run in manifest.runs:
            run_settings = {"use": run.use}
            run_settings |= {name: format_setting(value) for name, value in run.settings.items()}
            configurations = configurations_by_entry[run.entry]
            settings = configurations.setdefault((index, run.algorithm), run_settings)
            # A setting that differs between runs with one label must have been set per dataset.
            settings |= {
                name: "per dataset" for name in run_settings if run_settings[name] != settings[name]
            }

    labels: dict[ManifestScopedName, str] = {}
    for entry, configurations in configurations_by_entry.items():
        manifest_indices = {index for index, _ in configurations}
        if len(manifest_indices) == 1:
            labels |= {(index, label): label for index, label in configurations}
            continue
        varying_names = find_varying_settings(configurations.values())
        for key, settings in configurations.items():
            varying = {name: value for name, value in settings.items() if name in varying_names}
            labels[key] = format_label(entry, varying)
    return labels
