"""The output of `--dry-run`: the stages to compute, listed if few, and otherwise grouped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offsweep.planning.dry_run import DryRunResult, MissingStage

MAX_LISTED_STAGES = 40
LABELS_BY_KIND = {
    "collect": "dataset",
    "import": "dataset",
    "train": "training",
    "evaluate": "evaluation",
}


def show_dry_run(result: "DryRunResult") -> None:
    missing, manifest, nodes = result.missing, result.plan.manifest, result.plan.nodes.values()
    is_short = len(missing) <= MAX_LISTED_STAGES
    for line in map(_format_stage, missing) if is_short else _format_groups(missing):
        print(line)
    print(f"{len(manifest.runs):,} runs share {len(nodes):,} stages.")
    total_counts = Counter(LABELS_BY_KIND[node.kind] for node in nodes)
    missing_counts = Counter(LABELS_BY_KIND[stage.node.kind] for stage in missing)
    update_count = sum(stage.update_count for stage in missing)
    for label, total_count in total_counts.items():
        missing_count = missing_counts[label]
        suffix = f", in {update_count:,} updates" if label == "training" and missing_count else ""
        print(
            f"{total_count:,} {label} stage(s): {total_count - missing_count:,} stored, "
            f"{missing_count:,} to compute{suffix}"
        )
    if manifest.auto_precision:
        print(f"precision: auto is {manifest.auto_precision} in this sweep.")


def _format_stage(stage: "MissingStage") -> str:
    reason = stage.corruption_message or _format_reason(stage.differences, stage.start_description)
    return f"{stage.node.key[:8]}  {stage.node.title}: {reason}"


def _format_reason(differences: Sequence[str], start_description: str | None) -> str:
    text = ", ".join(differences) or "no similar stage is stored"
    return f"{text}; {start_description}" if start_description else text


def _format_groups(missing: Sequence["MissingStage"]) -> Iterator[str]:
    """Yield a line for each corrupt stage, and one for the stages of equal name and reason."""
    corrupt_stages = [stage for stage in missing if stage.corruption_message]
    yield from map(_format_stage, corrupt_stages[:MAX_LISTED_STAGES])
    if unlisted_stages := corrupt_stages[MAX_LISTED_STAGES:]:
        yield f"{len(unlisted_stages):,} more stages are corrupt"
    groups = defaultdict(list)
    for stage in missing:
        if not stage.corruption_message:
            groups[stage.node.name, tuple(stage.changes), stage.start_description].append(stage)
    for (name, changed_fields, start_description), stages in groups.items():
        all_differences = zip(*(stage.differences for stage in stages), strict=True)
        differences = [
            texts[0] if len(set(texts)) == 1 else f"other {field}"
            for field, texts in zip(changed_fields, all_differences, strict=True)
        ]
        yield f"{len(stages):>7,} × {name}: {_format_reason(differences, start_description)}"
