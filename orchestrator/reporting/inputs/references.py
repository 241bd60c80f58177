"""Where each dataset's reference returns come from, and which scores share a scale.

The reference returns are those of a random and an expert policy:
score = 100 × (return − random) / (expert − random).
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from offsweep.core.reference_scores import D4RL_REFERENCE_RETURNS, ReferenceReturns, ReferenceSource
from offsweep.reporting.inputs.spec_paths import expand_datasets
from offsweep.spec.minari_ids import MINARI_ID_PATTERN
from offsweep.storage.manifest import DatasetRecord, Manifest

SOURCE_TITLES: dict[ReferenceSource, str] = {
    "d4rl": "D4RL",
    "minari": "Minari's metadata",
    "spec": "the spec",  # the dataset's `reference` key
    "table": "the table",  # an imported score table, whose scores are already normalised
}


class Normalisation(NamedTuple):
    """How a dataset's scores were normalised, in one sweep or score table."""

    dataset: str
    source: ReferenceSource
    reference: ReferenceReturns | None
    """None if a score table supplies normalised scores."""
    table_name: str = ""
    """The score table's name, or "" for a sweep's dataset."""


def list_normalisations(datasets: Iterable[DatasetRecord]) -> list[Normalisation]:
    """Return the normalisation of each dataset that has reference returns."""
    return [
        Normalisation(dataset.name, dataset.reference_source, dataset.reference)
        for dataset in datasets
        if dataset.reference_source
    ]


def find_minari_scale_datasets(normalisations: Iterable[Normalisation]) -> list[str]:
    """Return the datasets on Minari's score scale, which must be aggregated separately.

    Minari and D4RL use different reference policies, so their scores are not comparable. The list
    is empty unless another dataset is on D4RL's scale or has scores from a score table.
    References from a spec are the user's own choice of scale, and are pooled with either.
    """
    minari_datasets: dict[str, None] = {}
    other_datasets = set()
    for dataset, source, *_ in normalisations:
        if source == "minari" or (source == "table" and _is_minari_id(dataset)):
            minari_datasets[dataset] = None
        elif source != "spec":
            other_datasets.add(dataset)
    return list(minari_datasets) if other_datasets - minari_datasets.keys() else []


def infer_reference_sources(manifest: Manifest) -> Manifest:
    """Complete a manifest from offsweep 0.3.1, which recorded references without their source."""
    datasets = [
        _infer_source(dataset, manifest)
        if dataset.reference and not dataset.reference_source
        else dataset
        for dataset in manifest.datasets
    ]
    return manifest.model_copy(update={"datasets": datasets})


def _infer_source(dataset: DatasetRecord, manifest: Manifest) -> DatasetRecord:
    entry = _find_entry(dataset, expand_datasets(manifest.spec))
    is_minari = str(entry.get("ref")).startswith("minari:")
    update: dict[str, Any]
    if entry.get("reference"):
        update = {"reference_source": "spec"}
    elif dataset.reference not in D4RL_REFERENCE_RETURNS.values():
        update = {"reference_source": "minari" if is_minari else "spec"}
    elif is_minari and not manifest.search:
        # 0.3.1 gave a Minari dataset D4RL's reference returns, by the environment's name. Those
        # are removed, except from a `tune` search, which used them to select its winner.
        update = {"reference": None}
    else:
        update = {"reference_source": "d4rl"}
    return dataset.model_copy(update=update)


def _find_entry(dataset: DatasetRecord, entries: Iterable[Any]) -> Mapping[str, Any]:
    """Return the spec entry whose `name`, or else `ref`, is `dataset.name`; empty if none is."""
    for entry in entries:
        mapping = entry if isinstance(entry, Mapping) else {"ref": entry}
        if (mapping.get("name") or mapping.get("ref")) == dataset.name:
            return mapping
    return {}


def _is_minari_id(name: str) -> bool:
    return bool(re.fullmatch(f"minari:.+|{MINARI_ID_PATTERN}", name))
