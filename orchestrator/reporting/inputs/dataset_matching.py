"""Matching the dataset names in a score table with published datasets and those of sweeps."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from offsweep.core.errors import InputError
from offsweep.core.reference_scores import ReferenceReturns, ReferenceSource
from offsweep.data.collection import policy_loader
from offsweep.data.readers import d4rl
from offsweep.reporting.inputs.environments import (
    Attributes,
    describe_environment,
    format_differences,
)
from offsweep.reporting.inputs.label_resolution import DatasetVariant, describe_reference
from offsweep.simulation.environment import Environment
from offsweep.storage.manifest import DatasetRecord


@dataclass(frozen=True)
class DatasetMatch:
    """The name and reference returns that a score table's dataset has in the report."""

    name: str
    reference: ReferenceReturns | None
    reference_source: ReferenceSource | None
    record: DatasetRecord | None = None
    """The sweep's dataset that it is pooled with, if any."""
    note: str = ""
    """Why it is not pooled with a sweep's dataset of the same name, if there is one."""


def match_dataset(
    name: str, variants: Mapping[str, DatasetVariant], has_returns: bool
) -> DatasetMatch:
    """Match `name` with one of `variants`, the sweeps' datasets by their names in the report.

    If `name` is a D4RL id, it matches only a variant that was evaluated in D4RL's environment. If
    also `has_returns` is false, the table's scores cannot be renormalised, so the variant must have
    D4RL's reference returns. Raises InputError if several variants match.
    """
    candidates = [
        variant
        for variant in variants.values()
        if {_remove_scheme(variant.original_name), variant.record.name}
        & {_remove_scheme(name), name}
    ]
    reference = _find_published_reference(name)
    source: ReferenceSource | None = "d4rl" if reference else None
    d4rl_file = _find_d4rl_file(name)
    if candidates and d4rl_file:
        expected = describe_environment(asdict(d4rl_file.environment), files={})
        if not has_returns:
            expected |= describe_reference(reference)
        actual = [_get_comparable_attributes(variant, expected) for variant in candidates]
        if expected not in actual:
            renamed = f"{name} [{format_differences(expected, [expected, *actual])}]"
            note = (
                f"{renamed} is not pooled with {candidates[0].record.name}, which has "
                f"{format_differences(actual[0], [expected, actual[0]])}."
            )
            return DatasetMatch(renamed, reference, source, note=note)
        candidates = [
            variant
            for variant in candidates
            if _get_comparable_attributes(variant, expected) == expected
        ]
    exact_matches = [variant for variant in candidates if variant.record.name == name]
    candidates = exact_matches or candidates
    if len(candidates) > 1:
        names = " or ".join(variant.record.name for variant in candidates)
        raise InputError(
            f"the dataset {name} could be {names}; write one of those names in the dataset column"
        )
    if not candidates:
        return DatasetMatch(name, reference, source)
    record = candidates[0].record
    return DatasetMatch(record.name, record.reference, record.reference_source, record)


def _get_comparable_attributes(variant: DatasetVariant, expected: Attributes) -> Attributes:
    """Return the variant's attributes without `data` and `code`, to compare with `expected`.

    `reference` is also omitted unless `expected` has it.
    """
    # `data` is a stage key, which an imported dataset lacks. `code`, the hash of user code, is
    # redundant, since a user-defined environment already differs in `env`.
    ignored = {"data", "code"} | ({"reference"} - expected.keys())
    return {name: value for name, value in variant.attributes.items() if name not in ignored}


def _remove_scheme(name: str) -> str:
    return name.removeprefix("d4rl:").removeprefix("minari:")


def _find_d4rl_file(name: str) -> d4rl.D4RLFile | None:
    """Look up a full D4RL id, ignoring case and treating underscores as hyphens."""
    return d4rl.FILES_BY_ID.get(name.lower().removeprefix("d4rl:").replace("_", "-"))


def _find_published_reference(name: str) -> ReferenceReturns | None:
    """Return D4RL's reference returns for a full D4RL id, `det:` id or environment id, if any."""
    if file := _find_d4rl_file(name.removeprefix("det:")):
        return file.environment.reference_returns
    policy_paths = {
        f"det:{policy}": path for policy, path in policy_loader.list_builtin_policies().items()
    }
    environment_id = (
        policy_loader.read_policy_metadata(policy_paths[name])["env"]
        if name in policy_paths
        else name
    )
    return Environment(environment_id).reference_returns
