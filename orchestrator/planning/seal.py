"""Writes `registry.json` and `fingerprint_cache.json` for the current source, for `make seal`.

Sealing declares that the edits since the last seal change no result, except in stages whose version
was incremented. All other stages then keep the keys that they had at the last seal.
"""

import json
from pathlib import Path

from offsweep.algorithms.registry import BUILT_IN_ALGORITHMS
from offsweep.planning.code_versions import LIBRARY, get_built_in_import_paths
from offsweep.planning.fingerprint import SourceFingerprinter
from offsweep.planning.registry import RegistryEntry, get_entry_point, get_stage_id
from offsweep.planning.stage_ids import STAGES
from offsweep.planning.stage_node import StageKind


def build_registry(fingerprinter: SourceFingerprinter) -> dict[str, RegistryEntry]:
    stages = [
        stage
        for algorithm in BUILT_IN_ALGORITHMS.values()
        for stage in algorithm().stages().get_lineage()
    ]
    learner_ids = [get_stage_id(stage.learner) for stage in stages]
    kinds_by_id: dict[str, StageKind] = dict.fromkeys([LIBRARY, *learner_ids], "train")
    kinds_by_id |= {stage_id: kind for stage_id, (kind, _) in STAGES.items()}
    return {
        stage_id: RegistryEntry(
            get_entry_point(stage_id),
            fingerprinter.compute_fingerprint(get_built_in_import_paths(stage_id, kind)),
        )
        for stage_id, kind in sorted(kinds_by_id.items())
    }


def main() -> None:
    fingerprinter = SourceFingerprinter(use_cache=False)
    registry = build_registry(fingerprinter)
    contents = {
        "registry.json": {stage_id: entry._asdict() for stage_id, entry in registry.items()},
        "fingerprint_cache.json": fingerprinter.build_cache()._asdict(),
    }
    for filename, content in contents.items():
        Path(__file__).resolve().with_name(filename).write_text(
            json.dumps(content, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
