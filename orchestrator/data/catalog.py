"""The catalogue of datasets that have an id."""

import json
from importlib.util import find_spec

import pandas as pd

from offsweep.data.collection import policy_loader
from offsweep.data.readers import d4rl


def available() -> pd.DataFrame:
    """List the `det:` datasets, the D4RL datasets and the local Minari datasets.

    Returns:
        One row per dataset, with the columns `id`, `environment` and `state`. `state` says whether
        the dataset is cached, is collected on use, or must be downloaded.
    """
    rows = []
    for name, path in policy_loader.list_builtin_policies().items():
        rows.append(
            (f"det:{name}", policy_loader.read_policy_metadata(path)["env"], "collected on use")
        )
    published_files = d4rl.read_published_checksums()
    for file in d4rl.FILES_BY_ID.values():
        if file.path.exists():
            rows.append((f"d4rl:{file.id}", file.environment.id, "cached"))
        elif file.path.name in published_files:
            size_bytes, _ = published_files[file.path.name]
            state = f"{size_bytes / 1e6:.0f} MB download"
            rows.append((f"d4rl:{file.id}", file.environment.id, state))
    if find_spec("minari"):
        import minari

        for name, metadata in minari.list_local_datasets().items():
            env_spec = json.loads(str(metadata.get("env_spec") or "{}"))
            rows.append((f"minari:{name}", env_spec.get("id", ""), "cached"))
    return pd.DataFrame(rows, columns=["id", "environment", "state"])
