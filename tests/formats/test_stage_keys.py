"""Stage keys are part of the store's format: a changed key orphans results and changes seeds.

`stage-keys.json` holds each stage's keys as first released. Replace an entry only when its stage's
version is raised, or when Gymnasium or MuJoCo is upgraded in constraints.txt.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import offsweep
from tests.support import run_analyses, tiny

EXPECTED = json.loads(Path(__file__).with_name("stage-keys.json").read_text())
NOISY_HOPPER = {"ref": "det:hopper-medium", "transitions": 3000, "noise": 0.1}
ALGORITHMS = {
    **{name: {"clone_loss": "norm"} for name in ["bc", "phased", "phased_gp"]},
    **{name: {} for name in ["td3_bc", "divergence", "awr", "abm", "bear"]},
    "ensemble": {"alpha": None},
    "iql": {"reward_scale": 1, "lr_schedule": "constant"},
    **{name: {"kl_weight": 0} for name in ["pg_weighted", "pg_approximate"]},
}


def group_keys(identities):
    keys = defaultdict(list)
    for key, identity in sorted(identities.items()):
        keys[identity["stage"]].append(key)
    return dict(keys)


def plan_keys(spec):
    missing = offsweep.dry_run(spec, "empty-store").missing
    return group_keys({stage.node.key: stage.node.identity for stage in missing})


def test_built_in_algorithms_keep_their_keys():
    spec = {"datasets": [NOISY_HOPPER], "seeds": 1, "algorithms": ALGORITHMS}
    assert plan_keys(spec) == EXPECTED["algorithms"]


def test_model_based_keeps_its_keys():
    spec = {"datasets": [NOISY_HOPPER], "seeds": 1, "algorithms": {"model_based": {}}}
    assert plan_keys(spec) == EXPECTED["model_based"]


def test_datasets_and_evaluations_keep_their_keys():
    ramp = np.arange(40) / 64
    np.savez("log.npz", obs=np.stack([ramp, -ramp, 2 * ramp], 1), action=ramp, reward=ramp)
    datasets = [
        *(f"det:{env}-expert" for env in ["hopper", "walker2d", "halfcheetah"]),
        {"ref": "det:hopper-medium", "physics": "d4rl"},
        {"path": "log.npz", "name": "bounds", "action_bounds": [-1, 1]},
        {"path": "log.npz", "name": "moon", "env": {"id": "Pendulum-v1", "kwargs": {"g": 1.6}}},
    ]
    spec = {"datasets": datasets, "seeds": 1, "algorithms": {"td3_bc": {"precision": "bf16"}}}
    assert plan_keys(spec) == EXPECTED["datasets"]


def test_diagnose_and_ope_keep_their_keys():
    spec = tiny(datasets=[NOISY_HOPPER], algorithms=ALGORITHMS, gamma=0.5, steps=2, snapshots=0)
    records = run_analyses(spec | {"evaluation": {"episodes": 1}})
    identities = {key: record["identity"] for key, record in records.items()}
    assert group_keys(identities) == EXPECTED["analyses"]
